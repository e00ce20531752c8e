//! The standard error of a command's latest failed run. It may quote a secret, so it is never logged or written to disk.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
};

use rustix::fs::{MemfdFlags, memfd_create};

/// A file in memory. Only those who may trace this process can open it, and no mount can expose it to a sandbox.
#[derive(Default)]
pub struct ErrorOutput(Option<File>);

impl ErrorOutput {
    /// Replaces the text, and returns the path at which root can read it until this is dropped.
    pub fn keep(&mut self, text: &[u8]) -> io::Result<String> {
        let file = match &mut self.0 {
            Some(file) => file,
            none => none.insert(memfd_create("stderr", MemfdFlags::CLOEXEC)?.into()),
        };
        file.set_len(0)?;
        file.write_all_at(text, 0)?;
        Ok(format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()))
    }
}
