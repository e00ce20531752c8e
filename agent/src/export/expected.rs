//! Globs, matched a component at a time, so that the search knows which folders it need not enter.

use std::{collections::BTreeSet, ffi::OsStr, str::FromStr};

use super::name_glob::NameGlob;

#[derive(Debug, thiserror::Error)]
pub enum GlobError {
    #[error("it must name files below the source, with no `..` and no `/` at either end")]
    NotBelow,
    #[error("{0}")]
    Syntax(&'static str),
}

#[derive(Clone)]
pub struct Glob {
    pub text: String,
    parts: Vec<Part>,
}

#[derive(Clone)]
enum Part {
    /// `**`: any number of folders, or none.
    AnyFolders,
    Name {
        matcher: NameGlob,
        is_literal: bool,
        takes_hidden: bool,
    },
}

impl Part {
    fn parse(text: &str) -> Result<Self, GlobError> {
        match text {
            "" | ".." => Err(GlobError::NotBelow),
            "**" => Ok(Self::AnyFolders),
            _ => Ok(Self::Name {
                matcher: NameGlob::parse(text).map_err(GlobError::Syntax)?,
                is_literal: !text.contains(['*', '?', '[']),
                takes_hidden: text.starts_with('.')
                    || text.starts_with('{') && (text.contains("{.") || text.contains(",.")),
            }),
        }
    }
}

impl FromStr for Glob {
    type Err = GlobError;

    fn from_str(text: &str) -> Result<Self, GlobError> {
        let parts = text.split('/').filter(|&part| part != ".").map(Part::parse);
        let mut parts = parts.collect::<Result<Vec<_>, _>>()?;
        if matches!(parts.last().ok_or(GlobError::NotBelow)?, Part::AnyFolders) {
            parts.push(Part::parse("*")?);
        }
        Ok(Self { text: text.to_owned(), parts })
    }
}

/// How far the globs have got on reaching some folder.
pub struct Progress<'a> {
    globs: &'a [Glob],
    /// Each is the index of a glob, and of a part that the folder's entries may match.
    next_parts: BTreeSet<(usize, usize)>,
}

/// What the globs make of one entry.
pub struct Prospect<'a> {
    /// The globs that match it, by index.
    pub matches: Vec<usize>,
    /// Whether a glob names it, without a wildcard, as a folder on the way.
    pub is_on_the_way: bool,
    pub below: Progress<'a>,
}

impl<'a> Progress<'a> {
    pub fn at_top(globs: &'a [Glob]) -> Self {
        let mut progress = Self { globs, next_parts: BTreeSet::new() };
        (0..globs.len()).for_each(|glob| progress.reach(glob, 0));
        progress
    }

    fn reach(&mut self, glob: usize, part: usize) {
        self.next_parts.insert((glob, part));
        if matches!(self.globs[glob].parts[part], Part::AnyFolders) {
            self.reach(glob, part + 1);
        }
    }

    pub fn can_match(&self) -> bool {
        !self.next_parts.is_empty()
    }

    pub fn consider(&self, name: &OsStr) -> Prospect<'a> {
        // As in a shell, a wildcard passes over hidden names: `.env` leaves only if it is asked for.
        let is_hidden = name.as_encoded_bytes().starts_with(b".");
        let below = Self { globs: self.globs, next_parts: BTreeSet::new() };
        let mut prospect = Prospect { matches: Vec::new(), is_on_the_way: false, below };
        for &(glob, part) in &self.next_parts {
            let parts = &self.globs[glob].parts;
            match &parts[part] {
                Part::AnyFolders if !is_hidden => prospect.below.reach(glob, part),
                Part::Name { matcher, is_literal, takes_hidden }
                    if (*takes_hidden || !is_hidden) && matcher.matches(name) =>
                {
                    if part + 1 == parts.len() {
                        prospect.matches.push(glob);
                    } else {
                        prospect.is_on_the_way |= is_literal;
                        prospect.below.reach(glob, part + 1);
                    }
                }
                _ => {}
            }
        }
        prospect
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the path matches, and whether something below it could.
    fn judge(glob: &str, path: &str) -> (bool, bool) {
        let globs = [glob.parse().unwrap()];
        let (mut progress, mut matches) = (Progress::at_top(&globs), false);
        for name in path.split('/') {
            let prospect = progress.consider(name.as_ref());
            (progress, matches) = (prospect.below, !prospect.matches.is_empty());
        }
        (matches, progress.can_match())
    }

    #[test]
    fn globs_match_by_component_and_say_where_to_descend() {
        for (glob, path, verdict) in [
            ("*.txt", "a.txt", (true, false)),
            ("*.txt", "d/a.txt", (false, false)),
            ("./d/*.{txt,md}", "d/a.md", (true, false)),
            ("d/*", "d", (false, true)),
            ("d/*", "e", (false, false)),
            ("d/**", "d", (false, true)),
            ("d/**", "d/e/f", (true, true)),
            ("**/a", "a", (true, true)),
            ("**/**/a/b", "a/a/b", (true, true)),
            ("**", ".env", (false, false)),
            ("**/*.xml", ".git/a.xml", (false, false)),
            ("**/.cover*", "d/.coverage", (true, false)),
            ("{a,.b}", ".b", (true, false)),
        ] {
            assert_eq!(judge(glob, path), verdict, "{glob} on {path}");
        }
    }

    #[test]
    fn a_glob_cannot_leave_the_source() {
        for wrong in ["", ".", "/etc/*", "../*", "a/../b", "a/", "a[", "{a/b,c}"] {
            assert!(wrong.parse::<Glob>().is_err(), "{wrong}");
        }
    }
}
