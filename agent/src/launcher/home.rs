//! The sandbox's own home directory. It holds only git's settings, and symlinks to the user's toolchains and to what
//! profiles keep.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, lchown, symlink},
    path::{Path, PathBuf},
};

use agent_sys::{FileError, OnFile};

use super::{tools::Toolchain, user::User};

/// Appended to `PATH` if they exist. A shell's start-up files usually add them, but sudo resets `PATH`.
const PROGRAM_DIRECTORIES: [&str; 11] = [
    ".local/bin",
    ".cargo/bin",
    ".pyenv/shims",
    ".pyenv/bin",
    ".rbenv/shims",
    ".asdf/shims",
    ".local/share/mise/shims",
    ".volta/bin",
    ".bun/bin",
    ".deno/bin",
    "go/bin",
];

pub struct OwnHome {
    pub path: PathBuf,
    pub git_config: String,
    pub toolchains: Vec<Toolchain>,
}

pub fn program_directories(home: &Path) -> impl Iterator<Item = PathBuf> {
    PROGRAM_DIRECTORIES.iter().map(|name| home.join(name)).filter(|directory| directory.is_dir())
}

impl OwnHome {
    pub fn git_config_file(&self) -> PathBuf {
        self.path.join(".gitconfig")
    }

    /// Creates the directory. Call it in the sandbox's mount namespace, while the real home is still visible.
    pub fn create(&self, user: &User) -> Result<(), FileError> {
        let filled = || {
            self.create_directory(&self.path, user)?;
            if !self.git_config.is_empty() {
                fs::write(self.git_config_file(), &self.git_config)
                    .and_then(|()| chown_to(&self.git_config_file(), user))?;
            }
            self.toolchains.iter().try_for_each(|Toolchain { name, real, is_granted }| {
                // Root must create nothing through an earlier symlink, whose target a sandbox may control.
                let own = self.path.join(name);
                if own.exists() || own.ancestors().take_while(|step| *step != self.path).any(Path::is_symlink)
                {
                    return Ok(());
                }
                // Three levels reach `lib/python3.N/site-packages`, which `pip install --user` adds to.
                let depth = if name.ends_with(".local/lib") { 3 } else { 1 };
                self.mirror(real, &own, if *is_granted { depth } else { 0 }, user)
            })
        };
        filled().on_file("create", &self.path)
    }

    /// Mirrors `real` at `own` with symlinks. The top `depth` levels are real directories, so that the run can install
    /// something beside what is there.
    fn mirror(&self, real: &Path, own: &Path, depth: u32, user: &User) -> io::Result<()> {
        let entries = fs::read_dir(real).ok().filter(|_| depth > 0 && !real.is_symlink());
        let Some(entries) = entries else {
            return self
                .create_directory(own.parent().unwrap_or(own), user)
                .and_then(|()| symlink(real, own));
        };
        self.create_directory(own, user)?;
        entries
            .flatten()
            // uv must write these even to run what is installed.
            .filter(|entry| entry.file_name() != ".lock" && entry.file_name() != ".temp")
            .try_for_each(|entry| self.mirror(&entry.path(), &own.join(entry.file_name()), depth - 1, user))
    }

    fn create_directory(&self, directory: &Path, user: &User) -> io::Result<()> {
        if directory.exists() {
            return Ok(());
        }
        if directory != self.path {
            self.create_directory(directory.parent().unwrap_or(&self.path), user)?;
        }
        DirBuilder::new().mode(0o700).create(directory).and_then(|()| chown_to(directory, user))
    }
}

fn chown_to(path: &Path, user: &User) -> io::Result<()> {
    lchown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))
}
