//! Answers what the kernel would, from the same tables and the same decision code.

use std::{
    net::IpAddr,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use agent_common::{
    files::{Access, HARMLESS_DEVICES, KERNEL_FILE_SYSTEMS},
    network::{Address, Endpoint},
    rule::{Fixed, Verdict},
    violation::Kind,
};

use super::{Compiled, Protocol, Refused};
use crate::model::Mode;

pub enum Question {
    /// The path is absolute, without symlinks or `..`.
    File(PathBuf, Access),
    Connect {
        address: IpAddr,
        port: u16,
        protocol: Protocol,
    },
}

#[derive(Debug)]
pub struct Explanation {
    /// `None` if it is allowed.
    pub refusal: Option<Kind>,
    pub mode: Mode,
    pub rule: String,
    pub remedy: Option<String>,
}

impl Compiled {
    pub fn explain(&self, question: &Question, node_addresses: &[IpAddr]) -> Explanation {
        let (verdict, mode, remedy) = match *question {
            Question::File(ref path, access) => {
                let verdict = self.file_verdict(path, access);
                let remedy =
                    Refused::File(path.as_os_str().as_encoded_bytes(), access).remedy(Some(self), verdict);
                (verdict, self.policy.modes.files, remedy)
            }
            Question::Connect { address, port, protocol } => {
                let to = Endpoint {
                    address: Address::from(address).routed(),
                    port,
                    protocol: protocol.numbers()[0].into(),
                };
                let verdict = self.routes.verdict(&to, node_addresses);
                (verdict, self.policy.modes.network, Refused::Network(to).remedy(Some(self), verdict))
            }
        };
        Explanation {
            refusal: verdict.kind(),
            mode,
            rule: Self::rule_text(Some(self), verdict.rule()),
            remedy,
        }
    }

    /// The kernel knows devices and file systems by number. Here they are known by their usual
    /// names, and `/dev/shm` is taken for the host's.
    pub(super) fn file_verdict(&self, path: &Path, access: Access) -> Verdict {
        let streams = ["/dev/stdout", "/dev/stderr", "/dev/pts/ptmx"];
        let is_terminal =
            path.strip_prefix("/dev/pts").is_ok_and(|rest| rest.to_string_lossy().parse::<u32>().is_ok());
        if is_terminal
            || HARMLESS_DEVICES
                .iter()
                .map(|device| device.0)
                .chain(streams)
                .any(|name| path == Path::new(name))
        {
            return Verdict::allow(Fixed::HarmlessDevice.id());
        }
        let access = match path.metadata().map(|file| file.file_type()) {
            Ok(kind) if kind.is_block_device() => {
                return Verdict::refuse(Kind::FileOther, Fixed::DeviceNode.id());
            }
            Ok(kind) if kind.is_char_device() => Access::Write,
            _ => access,
        };
        let by_name = self.names.verdict(path, access);
        if access == Access::Read {
            by_name
        } else if KERNEL_FILE_SYSTEMS.iter().any(|(place, _)| path.starts_with(place)) {
            Verdict::refuse(Kind::FileOther, Fixed::KernelFileSystem.id())
        } else if by_name.rule() == Fixed::OwnSharedMemory.id() {
            Verdict::refuse(Kind::OutsideRoots, Fixed::HostSharedMemory.id())
        } else if by_name.rule() == Fixed::TerminationLog.id() && !path.is_file() {
            Verdict::refuse(Kind::OutsideRoots, Fixed::OutsideRoots.id())
        } else {
            by_name
        }
    }
}
