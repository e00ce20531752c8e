//! Decides which files in a directory are policies, and which of the others deserve a warning.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
/// Suffixes that editors, `patch` and package managers give to backup files.
const BACKUP_SUFFIXES: [&str; 7] = ["~", ".bak", ".old", ".orig", ".dpkg-old", ".rpmsave", ".ucf-old"];

#[derive(Default)]
pub struct Listing {
    pub files: Vec<PathBuf>,
    /// Files that may have been meant as policies, each with the reason why it is not read.
    pub skipped: Vec<(PathBuf, &'static str)>,
}

impl Listing {
    pub fn of(path: &Path) -> io::Result<Self> {
        if !path.is_dir() {
            return Ok(Self { files: vec![path.to_owned()], skipped: Vec::new() });
        }
        let mut entries =
            fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        entries.sort();
        let mut listing = Self::default();
        for entry in entries {
            let name = entry.file_name().unwrap_or_default().to_string_lossy();
            // A backup without its original gets a warning, as it is a policy that is no longer in force.
            let is_backup_of = |original: &str| is_policy(original) && path.join(original).is_file();
            if is_policy(&name) {
                listing.files.push(entry);
            } else if is_working_file(&name)
                || BACKUP_SUFFIXES.iter().filter_map(|suffix| name.strip_suffix(suffix)).any(is_backup_of)
            {
                continue;
            } else if name.starts_with('.') {
                listing.skipped.push((entry, "a policy file's name must not start with a dot"));
            } else {
                listing.skipped.push((entry, "a policy file's name must end in .yaml, .yml or .json"));
            }
        }
        Ok(listing)
    }
}

/// Whether it is a directory with no file that is a policy, or may have been meant as one.
pub fn is_empty_directory(path: &Path) -> bool {
    Listing::of(path).is_ok_and(|listing| listing.files.is_empty() && listing.skipped.is_empty())
}

fn is_policy(name: &str) -> bool {
    let is_known = |end: &str| EXTENSIONS.iter().any(|known| end.eq_ignore_ascii_case(known));
    !name.starts_with('.') && name.rsplit_once('.').is_some_and(|(_, end)| is_known(end))
}

fn is_working_file(name: &str) -> bool {
    let of_kubelet = name.starts_with("..");
    let of_emacs = name.starts_with(".#") || (name.starts_with('#') && name.ends_with('#'));
    let of_vim =
        name.starts_with('.') && [".swp", ".swo", ".swx", ".un~"].iter().any(|end| name.ends_with(end));
    let of_macos = name.starts_with("._") || name == ".DS_Store";
    let of_git = [".git", ".gitattributes", ".gitignore", ".gitkeep"].contains(&name);
    of_kubelet || of_emacs || of_vim || of_macos || of_git
}
