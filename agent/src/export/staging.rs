//! Builds the export in a private folder beside its destination, and moves it there in one step.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    mem,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
};

use rustix::{
    fs::{Mode, OFlags, ResolveFlags, mkdirat, openat2, renameat},
    io::Errno,
};
use tempfile::TempDir;

use super::{
    Error, Source,
    error::{Unfit, text_of},
    handle::{Handle, NO_LINKS},
};

const FILE_MODE: u32 = 0o644;
const FOLDER_MODE: u32 = 0o755;
const PRIVATE_MODE: u32 = 0o700;
/// The folder, inside the private one, that becomes the destination.
const TREE: &str = "tree";

/// One thread may discard it while another, stuck in a read, still holds it.
pub struct Staging {
    destination: PathBuf,
    state: Mutex<State>,
}

enum State {
    New,
    Open(Box<Area>),
    Published,
    Discarded,
}

struct Area {
    /// Removes the private folder when dropped. Its path leads through `parent`, so it goes first.
    _removal: TempDir,
    private: Handle,
    tree: Handle,
    parent: Handle,
    name: OsString,
}

impl Staging {
    pub fn new(destination: PathBuf) -> Self {
        Self { destination, state: Mutex::new(State::New) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        agent_sys::lock(&self.state)
    }

    fn unfit(&self, why: Unfit) -> Error {
        Error::Destination { path: text_of(&self.destination), why }
    }

    pub(super) fn begin(&self, source: &Source) -> Result<(), Error> {
        let mut state = self.state();
        let State::New = *state else { return Err(self.unfit(Unfit::Discarded)) };
        let area = Area::make(&self.destination, &source.folder).map_err(|why| self.unfit(why))?;
        *state = State::Open(Box::new(area));
        Ok(())
    }

    pub(super) fn create(&self, path: &str) -> Result<File, Error> {
        let State::Open(area) = &*self.state() else { return Err(self.unfit(Unfit::Discarded)) };
        area.create(path).map_err(Error::writing(path))
    }

    pub(super) fn publish(&self) -> Result<(), Error> {
        let mut state = self.state();
        let State::Open(area) = &*state else { return Err(self.unfit(Unfit::Discarded)) };
        // The kernel lets a folder replace only an empty folder, whatever has appeared since the check.
        renameat(&area.private, TREE, &area.parent, &area.name).map_err(|errno| match errno {
            Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR => self.unfit(Unfit::Taken),
            _ => self.unfit(Unfit::Io(errno.into())),
        })?;
        *state = State::Published;
        Ok(())
    }

    /// Returns false if it is too late, because the export is whole and in place.
    pub fn discard(&self) -> bool {
        !matches!(mem::replace(&mut *self.state(), State::Discarded), State::Published)
    }
}

impl Area {
    fn make(destination: &Path, source: &Handle) -> Result<Self, Unfit> {
        let name = destination.file_name().ok_or(Unfit::Nameless)?;
        let parent = Handle::trusted_folder(destination.with_file_name("."))?;
        if is_within(&parent, source)? {
            return Err(Unfit::InsideSource);
        }
        let replaced = empty_folder(&parent, name)?;

        let removal = tempfile::Builder::new()
            .prefix(".paddock-export-")
            .permissions(Permissions::from_mode(PRIVATE_MODE))
            .tempdir_in(parent.path())?;
        let private = folder_in(&parent, removal.path().file_name().unwrap_or_default())?;
        // Clears an inherited setgid bit, which every folder below would get too.
        fs::set_permissions(private.path(), Permissions::from_mode(PRIVATE_MODE))?;
        let tree = make_folder(&private, TREE)?;
        if let Some(Handle { metadata, .. }) = replaced {
            // What `mktemp -d` made stays private. Only root can also keep another's ownership.
            fs::set_permissions(tree.path(), Permissions::from_mode(metadata.mode() & FOLDER_MODE))?;
            if rustix::process::geteuid().is_root() {
                chown(tree.path(), Some(metadata.uid()), Some(metadata.gid()))?;
            }
        }
        Ok(Self { _removal: removal, private, tree, parent, name: name.to_owned() })
    }

    fn create(&self, path: &str) -> io::Result<File> {
        let mut names = path.split('/');
        let name = names.next_back().unwrap_or_default();
        let folder =
            names.try_fold(self.tree.step(".".as_ref())?, |above, name| make_folder(&above, name))?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(openat2(&folder, name, flags, Mode::from(FILE_MODE), NO_LINKS | ResolveFlags::BENEATH)?.into())
    }
}

fn make_folder(parent: &Handle, name: &str) -> io::Result<Handle> {
    match mkdirat(parent, name, Mode::from(FOLDER_MODE)) {
        Ok(()) | Err(Errno::EXIST) => folder_in(parent, name.as_ref()),
        Err(errno) => Err(errno.into()),
    }
}

fn folder_in(parent: &Handle, name: &OsStr) -> io::Result<Handle> {
    Some(parent.entry(name)?).filter(|found| found.metadata.is_dir()).ok_or(ErrorKind::NotADirectory.into())
}

/// `None` if the name is free.
fn empty_folder(parent: &Handle, name: &OsStr) -> Result<Option<Handle>, Unfit> {
    match parent.entry(name) {
        Ok(found) if found.metadata.is_dir() && found.list()?.next().is_none() => Ok(Some(found)),
        Ok(_) => Err(Unfit::Taken),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) if error.kind() == ErrorKind::CrossesDevices => Err(Unfit::MountPoint),
        Err(error) => Err(error.into()),
    }
}

/// By inode, as a sandbox and the host have different names for one folder.
fn is_within(folder: &Handle, top: &Handle) -> io::Result<bool> {
    let mut folder = folder.step(".".as_ref())?;
    while !folder.is_same_as(top) {
        match folder.step("..".as_ref()) {
            Ok(above) if !above.is_same_as(&folder) => folder = above,
            // The search could not come down through a folder that is closed to this user.
            Err(error) if error.kind() != ErrorKind::PermissionDenied => return Err(error),
            _ => return Ok(false),
        }
    }
    Ok(true)
}
