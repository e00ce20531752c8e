//! Only one process at a time may change the daemon's programs.

use std::{
    fs::{File, TryLockError},
    path::Path,
};

use agent_sys::{self, FileError, OnFile};

/// The kernel releases it when its holder ends, in whatever way.
pub struct Lock {
    _file: File,
}

impl Lock {
    /// `None` if another process has it.
    pub fn take() -> Result<Option<Self>, FileError> {
        agent_sys::make_private_folder(agent_sys::RUNTIME_DIR)?;
        let path = Path::new(agent_sys::RUNTIME_DIR).join("daemon.lock");
        let file = File::create(&path).on_file("open", &path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { _file: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).on_file("lock", path),
        }
    }
}
