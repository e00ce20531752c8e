//! Which rule decided.

use crate::{table, violation::Kind};

/// A fixed rule's id, or past those, an index into the rules of one compiled policy.
pub type RuleId = u16;

pub const NO_RULE: RuleId = 0;
pub const FIRST_POLICY_RULE: RuleId = Fixed::COUNT as RuleId + 1;

table! {
    /// Rules that need no line in a policy.
    Fixed, text: &'static str {
        Internal => "internal error: the kernel's state could not be read",
        OutsideRoots => "files.write: no root covers it",
        OwnSharedMemory => "built-in: a /dev/shm of the sandbox's own is writable",
        HostSharedMemory => "built-in: the host's /dev/shm is not writable",
        TerminationLog => "built-in: Kubernetes' termination log is writable where it exists",
        HarmlessDevice => "built-in: harmless devices and terminals are writable",
        DeviceNode => "built-in: no device nodes or block devices",
        KernelFileSystem => "built-in: kernel file systems are read-only",
        Nameless => "built-in: the file has no name in the sandbox's mount namespace",
        TooDeep => "built-in: the file lies millions of folders deep",
        Readable => "no secret covers it",
        DefaultDeny => "network.default: deny",
        DefaultPublic => "network.default: public",
        NodeAddress => "built-in: the node's own address",
        Teredo => "built-in: Teredo hides its destination",
        Disguised => "built-in: IP options, extension headers and hand-made fragments hide the destination",
        UnlistedName => "network.lookups: no `host` rule lists this name",
        UnreadableQuery => "network.lookups: only plain queries for one host's name may go to a name server",
        AnyLookup => "network.lookups: any",
        ByName => "network.allow: a `host` rule opens the addresses that its names lead to",
        OnlyByProxy => "built-in: a host with methods, paths, a credential or `proxy` is reached only through the proxy",
        UnlistedRequest => "network.allow: no rule for this host lists the method and the path",
        ProxyLoopback => "built-in: the proxy reaches its own loopback only for a `host` rule's `within`",
        ForgedAnswer => "built-in: a sandbox cannot answer as a resolver",
        Proxy => "built-in: Paddock's proxy is open to a policy that needs it",
        PtraceDenied => "process.ptrace: deny",
        PtraceOutside => "built-in: the other process is outside the sandbox",
        Bpf => "built-in: no bpf(2)",
        MountDenied => "process.mount: deny",
        MountOutsideNest => "built-in: mounting is only for a user namespace under `mount: nested`, by mount(2): binds, tmpfs, proc, devpts and mqueue",
        Capability => "built-in: no capability that reaches past the sandbox",
        OwnCgroup => "built-in: a child is born in its parent's cgroup",
        SignalOwner => "built-in: a descriptor may signal only its own process",
        TerminalInput => "built-in: no typing into a terminal",
        Perf => "built-in: no perf events",
        IoUring => "built-in: no io_uring",
        UnknownIoctl => "built-in: this ioctl is not known to be harmless",
        SocketKind => "built-in: no socket whose traffic cannot be judged",
        ForeignSocket => "built-in: the socket was made outside the sandbox",
        UnixSocket => "network.unixSockets: the listener is outside the sandbox, and not listed",
        MaxProcesses => "process.maxProcesses",
        ForksPerSecond => "process.forksPerSecond",
        TooManySandboxes => "built-in: past 10,000 sandboxes a node cannot count processes",
        Answer => "built-in: a peer that calls in may be answered",
        Isolated => "built-in: the sandbox is isolated, until `paddock release`",
        Home => "built-in: the host's home directories are closed",
        ReadDefault => "files.readDefault: deny",
        ReadRoot => "a read or write root covers it",
        ForeignTerminal => "built-in: the terminal belongs to a session outside the sandbox",
        ForeignIpc => "built-in: the System V object was made outside the sandbox",
        HostMessageQueue => "built-in: no POSIX message queues in the host's IPC namespace",
        Keyring => "built-in: no kernel keyrings",
        MaxThreads => "process.maxThreads",
        UnlistedServerName => "network.allow: no `host` rule opens the name in the TLS SNI or the HTTP Host",
        NoServerName => "built-in: under a `host` rule, TLS and HTTP on a web port must name their server",
        UnreadableServerName => "built-in: under a `host` rule, the TLS ClientHello or the HTTP request must be well-formed, and not sent by splice, zero-copy or as urgent data",
        Quic => "built-in: a `host` rule does not open QUIC, which hides the server's name; clients fall back to TCP",
        UnlistedCaller => "built-in: under `run`, another machine may connect only if an address rule has its address and the listening port",
        SetIdProgram => "built-in: under `run`, setuid and setgid programs are read-only",
    }
}

impl Fixed {
    pub const fn id(self) -> RuleId {
        self as RuleId + 1
    }

    pub fn from_id(id: RuleId) -> Option<Self> {
        Self::from_index(u8::try_from(id.checked_sub(1)?).ok()?)
    }
}

/// A decision and its rule. It fits one register, which is all that a BPF function can return.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    zerocopy::FromBytes,
    zerocopy::IntoBytes,
    zerocopy::Immutable,
)]
#[repr(transparent)]
pub struct Verdict(u32);

impl Verdict {
    pub const fn allow(rule: RuleId) -> Self {
        Self(rule as u32)
    }

    pub const fn refuse(kind: Kind, rule: RuleId) -> Self {
        Self((kind as u32 + 1) << 16 | rule as u32)
    }

    pub const fn from_bits(bits: u32) -> Self {
        Self(bits)
    }

    pub const fn bits(self) -> u32 {
        self.0
    }

    pub const fn allows(self) -> bool {
        self.0 >> 16 == 0
    }

    pub const fn rule(self) -> RuleId {
        self.0 as RuleId
    }

    /// The refusal's place in `Kind::ALL`; out of range if it allows.
    pub const fn kind_index(self) -> usize {
        (self.0 >> 16).wrapping_sub(1) as usize
    }

    pub fn kind(self) -> Option<Kind> {
        Kind::ALL.get(self.kind_index()).copied()
    }

    pub const fn is(self, kind: Kind) -> bool {
        self.kind_index() == kind as usize
    }
}
