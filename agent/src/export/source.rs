//! Opens the folder to export from, through no link: the workload may own any part of its path.

use std::path::{Component, Path, PathBuf};

use agent_api::SandboxRef;

use super::{
    Error,
    error::{Refusal, text_of},
    handle::Handle,
};

pub struct Source {
    pub(super) folder: Handle,
    /// As the host sees it, or as `sandbox` does.
    pub(super) path: PathBuf,
    pub(super) sandbox: Option<SandboxRef>,
    /// The absolute path at which a sandbox sees it, or saw it.
    pub(super) seen_at: Option<PathBuf>,
}

/// Makes the path relative. Only without `..` is it sure to stay below where it starts.
pub fn parse_from(text: &str) -> Result<PathBuf, &'static str> {
    let names = Path::new(text).components().filter_map(|component| match component {
        Component::Normal(name) => Some(Ok(name)),
        Component::ParentDir => Some(Err("write it without `..`")),
        _ => None,
    });
    names.collect()
}

impl Source {
    pub fn on_host(path: &Path) -> Result<Self, Error> {
        let start = if path.is_absolute() { "/" } else { "." };
        let start =
            Handle::trusted_folder(start).map_err(|cause| Error::Source { path: start.to_owned(), cause })?;
        Self::below(start, path)
    }

    /// For a volume. The path starts at the root of the sandbox that had it.
    pub fn mounted_at(self, path: &Path) -> Self {
        Self { seen_at: Some(Path::new("/").join(path)), ..self }
    }

    pub(super) fn below(mut folder: Handle, path: &Path) -> Result<Self, Error> {
        let failure = |cause| Error::Source { path: text_of(path), cause };
        let mut reached = PathBuf::new();
        for component in path.components() {
            reached.push(component);
            if component != Component::RootDir {
                folder = folder.step(component.as_os_str()).map_err(failure)?;
            }
            if folder.metadata.is_symlink() {
                return Err(Refusal::Symlink.of(reached));
            }
        }
        if !folder.metadata.is_dir() {
            return Err(failure(std::io::ErrorKind::NotADirectory.into()));
        }
        // The search enters no mount, so this holds for every file.
        if folder.is_on_kernel_file_system().map_err(failure)? {
            return Err(Refusal::KernelFileSystem.of(reached));
        }
        Ok(Self { folder, path: reached, sandbox: None, seen_at: None })
    }
}
