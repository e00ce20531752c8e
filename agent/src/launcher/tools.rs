//! The user's own files that a run may read: toolchains, programs on the `PATH`, and the files that git's settings
//! refer to.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use agent_policy::{TOOLCHAINS, component_matches};

use super::{
    broad_directories::{is_below, is_unwritable_by_runs},
    symlinks::ResolvedPath,
    user::Home,
};

#[derive(Clone)]
pub struct Toolchain {
    /// The path relative to the home directory.
    pub name: PathBuf,
    pub real: PathBuf,
    /// Whether the run may read it. If not, the run gets only a symlink to it.
    pub is_granted: bool,
}

pub fn toolchains(home: &Home) -> Vec<Toolchain> {
    let names = |name: &&str| match name.rsplit_once('/').filter(|(_, last)| last.contains('*')) {
        Some((parent, glob)) => fs::read_dir(home.path.join(parent))
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| component_matches(glob, &entry.file_name().to_string_lossy()))
            .map(|entry| Path::new(parent).join(entry.file_name()))
            .collect(),
        None => vec![PathBuf::from(name)],
    };
    let found = |name: PathBuf| {
        let path = home.path.join(&name);
        Some(Toolchain {
            real: path.canonicalize().ok()?,
            is_granted: trusted_user_path(home, &path).is_some(),
            name,
        })
    };
    TOOLCHAINS.iter().flat_map(names).filter_map(found).collect()
}

/// The directories of `PATH` that lie in the home, with the libraries and a virtualenv's settings beside them.
pub fn programs(home: &Home, search_path: &[PathBuf]) -> Vec<PathBuf> {
    let with_siblings = |programs: &PathBuf| {
        let prefix = programs.parent().filter(|&prefix| prefix != home.path && programs.ends_with("bin"));
        let siblings =
            prefix.into_iter().flat_map(|prefix| ["lib", "pyvenv.cfg"].map(|name| prefix.join(name)));
        Vec::from_iter(siblings.chain([programs.clone()]))
    };
    let paths = search_path.iter().flat_map(with_siblings).filter(|path| is_below(path, &home.path));
    paths.filter_map(|path| trusted_user_path(home, &path)).collect()
}

/// Returns the canonical path, if the user owns it and no sandbox can have redirected it. The user's own symlinks are
/// those directly in the home directory or below `.config` or `.local`; a later one in the chain may lie in a
/// workspace.
pub fn trusted_user_path(home: &Home, path: &Path) -> Option<PathBuf> {
    let ResolvedPath { real, links } =
        ResolvedPath { real: "/".into(), links: Vec::new() }.join(path).ok()?;
    let is_safe = |link: &PathBuf| {
        link.parent().is_some_and(|parent| {
            let is_setting =
                [".config", ".local"].iter().any(|name| parent.starts_with(home.path.join(name)));
            (path.starts_with(link) && (parent == home.path || is_setting)) || is_unwritable_by_runs(parent)
        })
    };
    let is_users = fs::metadata(&real).ok()?.uid() == home.uid && !home.path.starts_with(&real);
    (is_users && links.iter().all(is_safe)).then_some(real)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_the_users_own_symlink_to_the_users_own_files_grants_anything() {
        let directory = tempfile::tempdir().unwrap();
        let (path, uid) = (directory.path().canonicalize().unwrap(), rustix::process::geteuid().as_raw());
        for name in ["dotfiles/nvm", "Documents", "sdk/go1", "sdk/checkout", "venv/bin", "venv/pyvenv.cfg"] {
            fs::create_dir_all(path.join(name)).unwrap();
        }
        for (link, target) in
            [(".nvm", "dotfiles/nvm"), (".pyenv", "dotfiles/pyenv"), ("dotfiles/pyenv", "../Documents")]
        {
            symlink(target, path.join(link)).unwrap();
        }
        let home = Home { path: path.clone(), uid, gid: 0 };
        let granted = |home: &Home| {
            Vec::from_iter(toolchains(home).into_iter().filter(|it| it.is_granted).map(|it| it.real))
        };
        assert_eq!(granted(&home), ["dotfiles/nvm", "sdk/go1"].map(|name| path.join(name)));
        assert_eq!(trusted_user_path(&home, &path.join("dotfiles/pyenv")), None);
        assert_eq!(
            programs(&home, &[path.join("venv/bin")]),
            ["venv/pyvenv.cfg", "venv/bin"].map(|name| path.join(name))
        );
        assert_eq!(granted(&Home { uid: uid + 1, ..home }), [] as [PathBuf; 0]);
    }
}
