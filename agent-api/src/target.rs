//! The object of an operation, such as a path or an address.

use std::{
    borrow::Cow,
    fmt,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};

use super::{GapStage, HostPort, Origin, Protocol, Scope, by_name};

/// The target of an event. Users see its `Display`. The journal and the control socket use its serde form, whose names
/// must never change.
///
/// A path is absolute, or starts with `...` if its leading components are unknown. Bytes that are not UTF-8 are written
/// `\xNN`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// A file, a program or a mount point.
    Path(String),
    /// The old and the new name of a link or a rename.
    Paths(String, String),
    /// A destination and its IP protocol number. The port is 0 unless the protocol is TCP or UDP.
    Address(SocketAddr, u16),
    DnsName(String),
    /// A path, or `@` and an abstract name.
    UnixSocket(String),
    /// The arguments of socket(2).
    Socket {
        family: u16,
        kind: u16,
        protocol: u32,
    },
    /// An HTTP request through the proxy. It never includes the query, the user or a header.
    Request {
        method: String,
        origin: Origin,
        path: String,
    },
    Tunnel(HostPort),
    /// A request with this method, or a tunnel, whose destination the proxy could not parse.
    Malformed(Option<String>),
    /// The proxy answered before it had read a request.
    Unread,
    /// The name of the process that was forked or has exited.
    Comm(String),
    /// A process other than the one that performed the operation.
    Process {
        comm: String,
        pid: u64,
    },
    /// The limit on processes, threads or forks that was reached.
    Limit(u64),
    /// Another cgroup, in which a child process was to be created.
    OtherCgroup,
    /// A new user namespace, in which a child process was to be created.
    UserNamespace,
    /// A capability and the syscall that needed it, each by the kernel's name if that is known.
    Capability {
        name: Option<String>,
        syscall: Option<String>,
    },
    /// A command of bpf(2) or fcntl(2).
    Command(u64),
    Ioctl(u64),
    IpcObject(u64),
    Keyring,
    PerfEvent,
    /// The path of the sandbox's cgroup.
    Cgroup(String),
    Policy(String),
    /// What a grant opens, or a request asks for.
    Scope(Scope),
    Gap(#[serde(with = "by_name")] GapStage),
    /// Text from another build, which is displayed but not interpreted.
    Text(String),
}

impl Target {
    pub fn address(address: IpAddr, port: u16, protocol: u16) -> Self {
        let has_port = matches!(Protocol::from_number(protocol), Some(Protocol::Tcp | Protocol::Udp));
        Self::Address(SocketAddr::new(address, if has_port { port } else { 0 }), protocol)
    }

    /// Like `to_string`, but borrows a path instead of copying it.
    pub fn text(&self) -> Cow<'_, str> {
        if let Self::Path(path) = self { path.into() } else { self.to_string().into() }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(text)
            | Self::DnsName(text)
            | Self::UnixSocket(text)
            | Self::Comm(text)
            | Self::Cgroup(text)
            | Self::Policy(text)
            | Self::Text(text) => f.write_str(text),
            Self::Paths(old, new) => write!(f, "{old} -> {new}"),
            Self::Address(to, number) => match Protocol::from_number(*number) {
                Some(Protocol::Icmp) => write!(f, "{}/icmp", to.ip()),
                Some(protocol) => write!(f, "{to}/{protocol}"),
                None => write!(f, "{}/protocol-{number}", to.ip()),
            },
            Self::Socket { family, kind, protocol } => {
                match FAMILIES.iter().find(|(number, _)| number == family) {
                    Some((_, name)) => f.write_str(name)?,
                    None => write!(f, "family-{family}")?,
                }
                write!(f, " socket, type {kind}, protocol {protocol}")
            }
            Self::Request { method, origin, path } => write!(f, "{method} {origin}{path}"),
            Self::Tunnel(to) => to.fmt(f),
            Self::Malformed(Some(method)) => write!(f, "{method} (malformed)"),
            Self::Malformed(None) => f.write_str("(malformed)"),
            Self::Unread => f.write_str("(unread)"),
            Self::Process { comm, pid } => write!(f, "{comm} (pid {pid})"),
            Self::Limit(limit) => write!(f, "past the limit of {limit}"),
            Self::OtherCgroup => f.write_str("into another cgroup"),
            Self::UserNamespace => f.write_str("into a new user namespace"),
            Self::Capability { name, syscall } => {
                f.write_str(name.as_deref().unwrap_or("a capability"))?;
                syscall.iter().try_for_each(|syscall| write!(f, " for {syscall}"))
            }
            Self::Command(number) => write!(f, "command {number}"),
            Self::Ioctl(number) => write!(f, "command {number:#x}"),
            Self::IpcObject(id) => write!(f, "System V object {id}"),
            Self::Keyring => f.write_str("a keyring"),
            Self::PerfEvent => f.write_str("an event"),
            Self::Scope(scope) => scope.fmt(f),
            Self::Gap(stage) => stage.fmt(f),
        }
    }
}

/// Linux's `AF_` numbers, which are the same on every architecture.
const FAMILIES: [(u16, &str); 6] =
    [(1, "unix"), (2, "inet"), (10, "inet6"), (16, "netlink"), (17, "packet"), (40, "vsock")];
