//! Evaluates an operation in user space, with the same tables and decision code as the kernel.

use std::{
    net::{IpAddr, Ipv4Addr},
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use agent_api::{Mode, Operation, Rule};
use agent_common::{
    files::{Access, HARMLESS_DEVICES, KERNEL_FILE_SYSTEMS},
    hosts,
    network::{Address, Endpoint, TCP},
    rule::{Fixed, Verdict},
    violation::Kind,
};

use super::{Compiled, Lookups, NodeAddress, Protocol, Refused, layer};

/// A placeholder for the address that a DNS name resolves to. It is public, and no policy is likely to mention it.
pub const SOME_PUBLIC_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 175, 48, 255);
/// These paths resolve to files that a process already has open, and may open again.
pub const STANDARD_STREAMS: [&str; 3] = ["/dev/stdin", "/dev/stdout", "/dev/stderr"];

/// An operation on one path that a policy decides. Each is a subcommand of `explain`, and `replay` evaluates it for events.
pub struct PathQuestion {
    pub operation: Operation,
    pub access: Access,
    pub help: &'static str,
}

pub const PATH_QUESTIONS: &[PathQuestion] = &[
    PathQuestion {
        operation: Operation::Write,
        access: Access::Write,
        help: "May a sandbox write, create or remove this path?",
    },
    PathQuestion { operation: Operation::Read, access: Access::Read, help: "May a sandbox read this path?" },
    PathQuestion {
        operation: Operation::Exec,
        access: Access::Execute,
        help: "May a sandbox run this program, or load this library?",
    },
];

pub enum Question {
    /// The path is absolute, without symlinks or `..`.
    File(PathBuf, Access),
    /// Like `File`, in a container that has no volume at the path.
    LayerFile(PathBuf, Access),
    Connect {
        address: IpAddr,
        port: u16,
        protocol: Protocol,
    },
    /// Like `Connect`, after a DNS lookup of the name returned the address.
    ConnectByName {
        name: String,
        address: IpAddr,
        port: u16,
        protocol: Protocol,
    },
    Lookup(String),
    /// A Unix listener outside the sandbox: a path, or `@` and an abstract name.
    Socket(String),
    /// An HTTP request through the proxy, whatever address the name resolves to.
    Request {
        host: String,
        port: u16,
        method: String,
        path: String,
    },
}

#[derive(Debug)]
pub struct Explanation {
    /// The kind of violation, or `None` if the operation is allowed.
    pub refusal: Option<Kind>,
    /// The mode of the control that refuses it.
    pub mode: Mode,
    pub rule: Rule,
    pub remedy: Option<String>,
}

impl Compiled {
    pub fn explain(&self, question: &Question, node_addresses: &[NodeAddress]) -> Explanation {
        let endpoint = |address: IpAddr, port, protocol: Protocol| Endpoint {
            address: Address::from(address).routed(),
            port,
            protocol: protocol.numbers()[0].into(),
        };
        let (verdict, refused) = match *question {
            // The paths of a sandbox's own terminals are not known in advance, so this one is another session's.
            Question::File(ref path, access) | Question::LayerFile(ref path, access) if is_terminal(path) => {
                (Verdict::refuse(Kind::FileOther, Fixed::ForeignTerminal.id()), Refused::File(&[], access))
            }
            Question::File(ref path, access) => {
                (self.file_verdict(path, access), Refused::File(path.as_os_str().as_encoded_bytes(), access))
            }
            Question::LayerFile(ref path, access) => {
                (self.layer_verdict(path, access), Refused::File(path.as_os_str().as_encoded_bytes(), access))
            }
            Question::Connect { address, port, protocol } => {
                let to = endpoint(address, port, protocol);
                (self.routes.verdict(&to, node_addresses), Refused::Network(to, None))
            }
            Question::ConnectByName { ref name, address, port, protocol } => {
                match self.lookup_verdict(name) {
                    verdict if verdict.allows() => {
                        let to = endpoint(address, port, protocol);
                        (self.verdict_by_name(name, &to, node_addresses), Refused::Network(to, Some(name)))
                    }
                    verdict => (verdict, Refused::Host(name, Some(port))),
                }
            }
            Question::Lookup(ref name) => (self.lookup_verdict(name), Refused::Host(name, None)),
            Question::Socket(ref name) => {
                (self.path_trie.socket_verdict(name), Refused::Socket(name.as_bytes()))
            }
            Question::Request { ref host, port, ref method, ref path } => {
                match self.proxy_lookup_verdict(host, port) {
                    verdict if verdict.allows() => (
                        self.request_verdict(host, port, method, path),
                        Refused::Request { host, port, method, path },
                    ),
                    verdict => (verdict, Refused::Host(host, Some(port))),
                }
            }
        };
        self.explanation(verdict, refused)
    }

    pub fn explanation(&self, verdict: Verdict, refused: Refused<'_>) -> Explanation {
        let verdict = self.blame_programs(verdict, refused);
        Explanation {
            refusal: verdict.kind(),
            mode: verdict
                .kind()
                .filter(|_| verdict.rule() != Fixed::UnseenLookup.id())
                .map_or(Mode::Enforce, |kind| self.policy.modes.of(kind.labels().0)),
            rule: Self::rule_of(Some(self), verdict.rule()),
            remedy: refused.remedy(Some(self), verdict),
        }
    }

    fn lookup_verdict(&self, name: &str) -> Verdict {
        match self.policy.lookups {
            Lookups::Listed => self.hosts.route(name).verdict,
            Lookups::Any => Verdict::allow(Fixed::AnyLookup.id()),
        }
    }

    pub(super) fn verdict_by_name(
        &self,
        name: &str,
        to: &Endpoint,
        node_addresses: &[NodeAddress],
    ) -> Verdict {
        let by_address = self.routes.verdict(to, node_addresses);
        let verdict_in_table = |table| self.routes.verdict_in(table, to, node_addresses);
        let by_name = hosts::verdict(0, self.hosts.route(name).table, verdict_in_table);
        match hosts::combined(by_address, by_name.unwrap_or(by_address)) {
            // The kernel redirects the connection to the proxy.
            verdict if verdict.rule() == Fixed::OnlyByProxy.id() && to.protocol == u16::from(TCP) => {
                self.upstream_verdict(Some(name), (IpAddr::from(to.address), to.port).into(), node_addresses)
            }
            verdict => verdict,
        }
    }

    /// The verdict on a file access. A new kind of access needs an arm here, and a row in [`PATH_QUESTIONS`].
    pub(super) fn file_verdict(&self, path: &Path, access: Access) -> Verdict {
        match access {
            Access::Read if let Some(refusal) = self.copy_refusal(path, false) => refusal,
            Access::Read
            | Access::Write
            | Access::Replace
            | Access::CreateDirectory
            | Access::MoveDirectoryTo => self.file_system_verdict(path, access),
            Access::Connect => self.path_trie.verdict(path, access),
            Access::Execute => self.exec_verdict(path, false),
        }
    }

    fn layer_verdict(&self, path: &Path, access: Access) -> Verdict {
        match self.file_verdict(path, access) {
            verdict if layer::is_engine_mount(path) => verdict,
            _ if access == Access::Execute => self.exec_verdict(path, true),
            _ if access == Access::Read
                && let Some(refusal) = self.copy_refusal(path, true) =>
            {
                refusal
            }
            _ if self.policy.has_writable_layer() => self.path_trie.verdict_in_layer(path, access),
            verdict if verdict.rule() == Fixed::OutsideRoots.id() => {
                Verdict::refuse(Kind::OutsideRoots, Fixed::ListedLayer.id())
            }
            verdict => verdict,
        }
    }

    /// Adds the rules for devices and file systems to the verdict by path. The kernel identifies those by number. Here
    /// they are identified by their usual paths, and `/dev/shm` is assumed to be the host's.
    fn file_system_verdict(&self, path: &Path, access: Access) -> Verdict {
        if is_terminal(path)
            || HARMLESS_DEVICES
                .iter()
                .map(|device| device.0)
                .chain(STANDARD_STREAMS)
                .chain(["/dev/pts/ptmx"])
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
        let by_name = self.path_trie.verdict(path, access);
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

fn is_terminal(path: &Path) -> bool {
    path.strip_prefix("/dev/pts").is_ok_and(|rest| rest.to_string_lossy().parse::<u32>().is_ok())
}
