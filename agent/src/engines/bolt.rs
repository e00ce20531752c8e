//! Looks up one value in a BoltDB file. Podman used that format before 4.8, and keeps using an existing file.

const MAGIC: u64 = 0xED0C_DAED;
const PAGE_HEADER: usize = 16;
const BUCKET_HEADER: usize = 16;
const ELEMENT: usize = 16;
const BRANCH: u64 = 1;
const LEAF: u64 = 2;
/// Only a damaged file has a deeper tree.
const MAX_DEPTH: usize = 32;

/// Both supported architectures are little-endian.
fn number(bytes: &[u8], offset: usize, length: usize) -> Option<u64> {
    Some(bytes.get(offset..)?.get(..length)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

fn size(bytes: &[u8], offset: usize, length: usize) -> Option<usize> {
    number(bytes, offset, length)?.try_into().ok()
}

struct Database<'a> {
    file: &'a [u8],
    page_size: usize,
}

/// The value at `path`, which names the nested buckets and then the key. `None` if it is absent or the file is damaged.
pub fn get<'a>(file: &'a [u8], path: &[&str]) -> Option<&'a [u8]> {
    let database = Database { file, page_size: size(file, PAGE_HEADER + 8, 4)? };
    // Transactions write the two meta pages in turn.
    let metas = (0..2).filter_map(|id| database.page(id)?.get(PAGE_HEADER..));
    let meta =
        metas.filter(|meta| number(meta, 0, 4) == Some(MAGIC)).max_by_key(|meta| number(meta, 48, 8))?;
    path.iter().try_fold(meta.get(16..)?, |bucket, key| database.find(bucket, key.as_bytes()))
}

impl<'a> Database<'a> {
    /// A page may overflow into the next ones.
    fn page(&self, id: usize) -> Option<&'a [u8]> {
        self.file.get(id.checked_mul(self.page_size)?..)
    }

    fn find(&self, bucket: &'a [u8], wanted: &[u8]) -> Option<&'a [u8]> {
        let mut page = match size(bucket, 0, 8)? {
            // A small bucket has its page inline.
            0 => bucket.get(BUCKET_HEADER..)?,
            root => self.page(root)?,
        };
        for _ in 0..MAX_DEPTH {
            let mut elements =
                (0..size(page, 10, 2)?).filter_map(move |index| page.get(PAGE_HEADER + index * ELEMENT..));
            match number(page, 8, 2)? {
                BRANCH => {
                    let key =
                        |element: &'a [u8]| element.get(size(element, 0, 4)?..)?.get(..size(element, 4, 4)?);
                    let child =
                        elements.rfind(|element| key(element).is_some_and(|first| first <= wanted))?;
                    page = self.page(size(child, 8, 8)?)?;
                }
                LEAF => {
                    return elements.find_map(|element| {
                        let entry = element.get(size(element, 4, 4)?..)?;
                        let (key, value) = entry.split_at_checked(size(element, 8, 4)?)?;
                        value.get(..size(element, 12, 4)?).filter(|_| key == wanted)
                    });
                }
                _ => return None,
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 512;

    /// A page whose elements have these first 16 bytes, given the offset of their data, and this data.
    fn page(kind: u16, entries: &[(&str, &[u8])], element: impl Fn(u32, u32, &[u8]) -> Vec<u8>) -> Vec<u8> {
        let mut head =
            [&[0; 8][..], &kind.to_le_bytes(), &(entries.len() as u16).to_le_bytes(), &[0; 4]].concat();
        let mut data = Vec::new();
        for (index, (key, value)) in entries.iter().enumerate() {
            head.extend(element(
                ((entries.len() - index) * ELEMENT + data.len()) as u32,
                key.len() as u32,
                value,
            ));
            data.extend([key.as_bytes(), value].concat());
        }
        [head, data].concat()
    }

    fn leaf(entries: &[(&str, &[u8])]) -> Vec<u8> {
        page(2, entries, |at, key, value| [0, at, key, value.len() as u32].map(u32::to_le_bytes).concat())
    }

    fn file() -> Vec<u8> {
        let meta = |root: u64, transaction: u64| {
            [0, 0, MAGIC, PAGE as u64, root, 0, 0, 0, transaction].map(u64::to_le_bytes).concat()
        };
        let inline = [vec![0; BUCKET_HEADER], leaf(&[("config", b"new")])].concat();
        let branch = page(1, &[("a", &[4]), ("m", &[5]), ("x", &[3])], |at, key, child| {
            [at, key, child[0].into(), 0].map(u32::to_le_bytes).concat()
        });
        let pages = [
            meta(2, 8),
            meta(3, 9),
            leaf(&[("a", b"old")]),
            branch,
            leaf(&[("a", b"1")]),
            leaf(&[("n", &inline)]),
        ];
        pages.into_iter().flat_map(|page| page.into_iter().chain([0; PAGE]).take(PAGE)).collect()
    }

    #[test]
    fn the_latest_transaction_is_read_through_branches_and_inline_buckets() {
        let file = file();
        assert_eq!([get(&file, &["a"]), get(&file, &["n", "config"])], [Some(&b"1"[..]), Some(b"new")]);
        // The last leads to its own page.
        assert_eq!(["b", "0", "z"].map(|key| get(&file, &[key])), [None; 3]);
    }

    #[test]
    fn a_truncated_file_gives_the_right_value_or_none() {
        let file = file();
        assert!(
            (0..file.len())
                .filter_map(|length| get(&file[..length], &["n", "config"]))
                .all(|it| it == b"new")
        );
    }
}
