//! Generalises the names of temporary files, since a rule for one such name would not match the next.

const TEMPORARY_DIRECTORIES: [&str; 3] = ["/dev/shm", "/tmp", "/var/tmp"];

/// The path up to its first generated name, with `*` for the part of that name which changes.
pub fn generalised(path: &str) -> Option<String> {
    path.match_indices('/').find_map(|(slash, _)| {
        let (directory, name) = (&path[..slash], path[slash + 1..].split('/').next()?);
        let is_temporary = TEMPORARY_DIRECTORIES.contains(&directory);
        // Elsewhere, a directory that exists was not generated just now.
        let is_last = slash + 1 + name.len() == path.len();
        let stable = stable_prefix(name, is_temporary).filter(|_| is_temporary || is_last)?;
        Some(if stable.is_empty() { directory.to_owned() } else { format!("{directory}/{stable}*") })
    })
}

/// The start of a generated name. `None` if the name does not look generated.
fn stable_prefix(name: &str, is_in_temporary_directory: bool) -> Option<&str> {
    // The kernel calls a file from `O_TMPFILE` by its inode number.
    if name.strip_prefix('#').is_some_and(|inode| inode.parse::<u64>().is_ok()) {
        return Some("#");
    }
    let is_random =
        |text: &str| text.len() >= 3 && text.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase());
    if let Some(end) = name.find("tmp").map(|start| start + "tmp".len()) {
        // Python's eight random characters are often all in lower case.
        let is_pythons = end == "tmp".len() && name[end..].split('.').next()?.len() == 8;
        if is_pythons || is_random(&name[end..]) {
            return Some(&name[..end + usize::from(name[end..].starts_with(['.', '-']))]);
        }
    }
    let mut words = name.split(|c: char| !c.is_ascii_alphanumeric());
    let is_generated = |word: &&str| {
        let is_number = word.len() >= 3 && word.bytes().all(|byte| byte.is_ascii_digit());
        is_number || (word.len() >= 6 && is_random(&word[1..]))
    };
    let word = words.find(is_generated).filter(|_| is_in_temporary_directory)?;
    Some(&name[..name.find(word)?])
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_generated_name_is_generalised() {
        for (path, expected) in [
            ("/var/tmp/#30852", Some("/var/tmp/#*")),
            ("/var/tmp/tmp.Xq3k9ZpLwa/out", Some("/var/tmp/tmp.*")),
            ("/srv/tmpqwhzjkab.py", Some("/srv/tmp*")),
            ("/srv/data.json.tmp.412.17", Some("/srv/data.json.tmp.*")),
            ("/tmp/go-build-291834/a", Some("/tmp/go-build-*")),
            ("/var/tmp/ccZ4k1Qx.s", Some("/var/tmp")),
            ("/home/tmpuser1/out.txt", None),
            ("/var/tmp/note", None),
            ("/var/tmp/Makefile", None),
            ("/srv/tmp/report-2026.txt", None),
            ("/etc/tmpfiles.d/a", None),
            ("/home/a/MyProject42", None),
        ] {
            assert_eq!(super::generalised(path).as_deref(), expected, "{path}");
        }
    }
}
