//! The copy of the gate in the runtime's directory of NRI plugins.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    time::Duration,
};

use agent_dataplane::host;
use agent_kubernetes::GATE_FILE_NAME;
use agent_sys::{FileError, OnFile, unless_missing};
use anyhow::{Result, ensure};

/// The directory of plugins, as this process reaches it.
#[derive(Clone)]
pub struct Installation(PathBuf);

impl Installation {
    /// `directory` is a path on the node, and need not exist.
    pub fn on_node(directory: &Path) -> Result<Self, FileError> {
        let (root, mut real) = (host::accessible_path(Path::new("/")), PathBuf::from("/"));
        agent_sys::follow_links_below(&root, &mut real, directory, &mut Vec::new())
            .on_file("resolve", directory)?;
        Ok(Self(host::accessible_path(&real)))
    }

    /// Like `on_node`, but only if the gate is installed there, even in part.
    pub fn find(directory: &Path) -> Option<Self> {
        Self::on_node(directory)
            .ok()
            .filter(|found| found.program().exists() || found.own_directory().exists())
    }

    pub fn of_program(program: &Path) -> Option<Self> {
        program.parent().filter(|_| program.ends_with(GATE_FILE_NAME)).map(|parent| Self(parent.to_owned()))
    }

    fn program(&self) -> PathBuf {
        self.0.join(GATE_FILE_NAME)
    }

    /// The runtime ignores a directory, but fails to start if an executable beside its plugins has an invalid name.
    fn own_directory(&self) -> PathBuf {
        self.0.join("paddock")
    }

    /// A symlink to the daemon's state directory. Once that is removed, a copy that still runs holds no pod.
    pub fn state_dir(&self) -> PathBuf {
        self.own_directory().join("state")
    }

    pub fn is_complete(&self) -> bool {
        self.program().exists() && self.state_dir().is_symlink()
    }

    /// Installs a copy of `program`. `state_dir` is a path on the node.
    ///
    /// Older runtimes fail to start if a plugin does, so the copy gets its name only once it has run and is on the
    /// disk.
    pub fn install(&self, program: &Path, state_dir: &Path) -> Result<()> {
        let (directory, link) = (self.own_directory(), self.state_dir());
        fs::create_dir_all(&directory).on_file("create", &directory)?;
        let staged = directory.join("new");
        let put_in_place = |path: &Path, make: &dyn Fn() -> Result<()>| {
            unless_missing(fs::remove_file(&staged)).on_file("remove", &staged)?;
            let outcome = make().and_then(|()| Ok(fs::rename(&staged, path).on_file("write", path)?));
            outcome.inspect_err(|_| drop(fs::remove_file(&staged)))
        };
        put_in_place(&link, &|| Ok(symlink(state_dir, &staged).on_file("create", &staged)?))?;
        put_in_place(&self.program(), &|| {
            fs::copy(program, &staged).and_then(|_| sync(&staged)).on_file("write", &staged)?;
            let status = try_out(&staged).on_file("run", &staged)?;
            ensure!(status.success(), "{staged:?} failed with {status}");
            Ok(())
        })?;
        Ok([&directory, &self.0].into_iter().try_for_each(|path| sync(path).on_file("write", path))?)
    }

    pub fn remove(&self) -> Result<(), FileError> {
        let (program, directory) = (self.program(), self.own_directory());
        unless_missing(fs::remove_file(&program)).on_file("remove", program)?;
        unless_missing(fs::remove_dir_all(&directory)).on_file("remove", directory)
    }
}

fn try_out(program: &Path) -> io::Result<ExitStatus> {
    let mut outcome = Err(io::ErrorKind::ExecutableFileBusy.into());
    // A child that another thread forked during the copy keeps the file open for writing until its exec.
    agent_sys::wait_until(Duration::from_secs(10), || {
        outcome = Command::new(program).arg("--version").stdout(Stdio::null()).status();
        !outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ExecutableFileBusy)
    });
    outcome
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
