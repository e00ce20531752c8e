//! Verdicts, and the ids of the rules that give them.

use crate::{Named, table, violation::Kind};

/// The id of a `Fixed` rule or, from `FIRST_POLICY_RULE` on, of a rule of one compiled policy.
pub type RuleId = u16;

pub const NO_RULE: RuleId = 0;
/// The id of a policy's first rule. It is above every id that a fixed rule can have, so that adding a fixed
/// rule changes no id in a record.
pub const FIRST_POLICY_RULE: RuleId = u8::MAX as RuleId + 2;

pub struct RuleFacts {
    /// The rule's identifier in the journal and on the control socket, which never changes.
    pub name: &'static str,
    /// The description that users see. Nothing parses it, so it may be reworded.
    pub text: &'static str,
    pub remedy: Remedy,
}

/// The change to a policy that would allow what a rule refused. Advice, `learn` and `replay` use it. A key is
/// written as a dotted path, such as `files.write`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// The rule allows, or no key should be advised.
    None,
    /// Add exactly the target to the list under this key.
    List(&'static str),
    /// Add the path to the list under this key, or else the nearest directory that a policy can name.
    Root(&'static str),
    /// Raise this limit.
    Raise(&'static str),
    /// Set this key to this value.
    Set(&'static str, &'static str),
    /// Allow the host or the address, or reach it through the proxy.
    Destination,
}

impl RuleFacts {
    const fn with_remedy(self, remedy: Remedy) -> Self {
        Self { remedy, ..self }
    }
}

const fn rule(name: &'static str, text: &'static str) -> RuleFacts {
    RuleFacts { name, text, remedy: Remedy::None }
}

table! {
    /// The built-in rules, which need no line in a policy.
    Fixed, facts: RuleFacts {
        Internal => rule("internal", "internal error: the kernel's state could not be read"),
        OutsideRoots => rule("outside_roots", "files.write: no root covers it")
            .with_remedy(Remedy::Root("files.write")),
        OwnSharedMemory => rule("own_shared_memory", "built-in: a /dev/shm of the sandbox's own is writable"),
        HostSharedMemory => rule("host_shared_memory", "built-in: the host's /dev/shm is not writable")
            .with_remedy(Remedy::Root("files.write")),
        TerminationLog => rule("termination_log", "built-in: Kubernetes' termination log is writable where it exists"),
        HarmlessDevice => rule("harmless_device", "built-in: harmless devices and terminals are writable"),
        DeviceNode => rule("device_node", "built-in: no device nodes or block devices"),
        KernelFileSystem => rule("kernel_file_system", "built-in: kernel file systems are read-only"),
        Nameless => rule("nameless", "built-in: the file has no path in the sandbox's mount namespace"),
        TooDeep => rule("too_deep", "built-in: the file lies millions of directories deep"),
        Readable => rule("readable", "no secret covers it"),
        DefaultDeny => rule("default_deny", "network.default: deny")
            .with_remedy(Remedy::Destination),
        DefaultPublic => rule("default_public", "network.default: public"),
        NodeAddress => rule("node_address", "built-in: the node's own address")
            .with_remedy(Remedy::Destination),
        Teredo => rule("teredo", "built-in: Teredo hides its destination"),
        Disguised => rule("disguised", "built-in: IP options, extension headers and hand-made fragments hide the destination"),
        UnlistedName => rule("unlisted_name", "network.lookups: no `host` rule lists this name")
            .with_remedy(Remedy::Destination),
        UnreadableQuery => rule("unreadable_query", "network.lookups: only plain queries for one host's name may go to a name server"),
        AnyLookup => rule("any_lookup", "network.lookups: any"),
        ByName => rule("by_name", "network.allow: a `host` rule opens the addresses that its names lead to"),
        OnlyByProxy => rule("only_by_proxy", "built-in: a host with methods, paths, a credential or `proxy` is reached only through the proxy")
            .with_remedy(Remedy::Destination),
        UnlistedRequest => rule("unlisted_request", "network.allow: no rule for this host lists the method and the path")
            .with_remedy(Remedy::Destination),
        ProxyLoopback => rule("proxy_loopback", "built-in: the proxy reaches its own loopback only for a `host` rule's `within`"),
        ForgedAnswer => rule("forged_answer", "built-in: a sandbox cannot answer as a resolver"),
        Proxy => rule("proxy", "built-in: Paddock's proxy is open to a policy that needs it"),
        PtraceDenied => rule("ptrace_denied", "process.ptrace: deny")
            .with_remedy(Remedy::Set("process.ptrace", "inside")),
        PtraceOutside => rule("ptrace_outside", "built-in: the other process is outside the sandbox"),
        Bpf => rule("bpf", "built-in: no bpf(2)"),
        MountDenied => rule("mount_denied", "process.mount: deny")
            .with_remedy(Remedy::Set("process.mount", "nested")),
        MountOutsideNest => rule("mount_outside_nest", "built-in: mounting is only for a user namespace under `mount: nested`, by mount(2): binds, tmpfs, proc, devpts and mqueue"),
        Capability => rule("capability", "built-in: no capability that reaches past the sandbox"),
        OwnCgroup => rule("own_cgroup", "built-in: a child process must start in its parent's cgroup"),
        SignalOwner => rule("signal_owner", "built-in: a descriptor may signal only its own process"),
        TerminalInput => rule("terminal_input", "built-in: no typing into a terminal"),
        Perf => rule("perf", "built-in: no perf events"),
        IoUring => rule("io_uring", "built-in: no io_uring"),
        UnknownIoctl => rule("unknown_ioctl", "built-in: this ioctl is not known to be harmless"),
        SocketKind => rule("socket_kind", "built-in: no socket whose traffic cannot be checked"),
        ForeignSocket => rule("foreign_socket", "built-in: the socket was made outside the sandbox"),
        UnixSocket => rule("unix_socket", "network.unixSockets: the listener is outside the sandbox, and not listed")
            .with_remedy(Remedy::List("network.unixSockets")),
        MaxProcesses => rule("max_processes", "process.maxProcesses")
            .with_remedy(Remedy::Raise("process.maxProcesses")),
        ForksPerSecond => rule("forks_per_second", "process.forksPerSecond")
            .with_remedy(Remedy::Raise("process.forksPerSecond")),
        TooManySandboxes => rule("too_many_sandboxes", "built-in: past 10,000 sandboxes a node cannot count processes"),
        Answer => rule("answer", "built-in: a peer that connects or sends first may be answered"),
        Isolated => rule("isolated", "built-in: the sandbox is isolated, until `paddock release`"),
        Home => rule("home", "built-in: the host's home directories are closed")
            .with_remedy(Remedy::List("files.read")),
        ReadDefault => rule("read_default", "files.readDefault: deny")
            .with_remedy(Remedy::List("files.read")),
        ReadRoot => rule("read_root", "a read or write root covers it"),
        ForeignTerminal => rule("foreign_terminal", "built-in: the terminal belongs to a session outside the sandbox"),
        ForeignIpc => rule("foreign_ipc", "built-in: the System V object was made outside the sandbox"),
        HostMessageQueue => rule("host_message_queue", "built-in: no POSIX message queues in the host's IPC namespace"),
        Keyring => rule("keyring", "built-in: no kernel keyrings"),
        MaxThreads => rule("max_threads", "process.maxThreads")
            .with_remedy(Remedy::Raise("process.maxThreads")),
        UnlistedServerName => rule("unlisted_server_name", "network.allow: no `host` rule opens the name in the TLS SNI or the HTTP Host")
            .with_remedy(Remedy::Destination),
        NoServerName => rule("no_server_name", "built-in: under a `host` rule, TLS and HTTP on a web port must name their server")
            .with_remedy(Remedy::Destination),
        UnreadableServerName => rule("unreadable_server_name", "built-in: under a `host` rule, the TLS ClientHello or the HTTP request must be well-formed, and not sent by splice, zero-copy or as urgent data"),
        Quic => rule("quic", "built-in: a `host` rule does not open QUIC, which hides the server's name; clients fall back to TCP"),
        UnlistedCaller => rule("unlisted_caller", "built-in: under `run`, another machine may connect only if an address rule has its address and the listening port")
            .with_remedy(Remedy::Destination),
        SetIdProgram => rule("set_id_program", "built-in: under `run`, setuid and setgid programs are read-only"),
        NameService => rule("name_service", "built-in: no name service of the host; the C library falls back on files and DNS"),
        UnseenLookup => rule("unseen_lookup", "built-in: even in audit mode, a host name is looked up by DNS, where it is recorded"),
        ContainerLayer => rule("container_layer", "files.containerLayer: writable"),
        /// As `OutsideRoots`, for a file in a container's layer. The remedy, `learn` and `replay` need to know that.
        ListedLayer => rule("listed_layer", "files.write: no root covers it")
            .with_remedy(Remedy::Root("files.write")),
        NoLayer => rule("no_layer", "files.write: no root covers it, and files.containerLayer needs a root file system that is an overlayfs of the sandbox's own")
            .with_remedy(Remedy::Root("files.write")),
        AboveMount => rule("above_mount", "built-in: a directory of the container's layer cannot be renamed while a mount is below it"),
        SystemSymlink => rule("system_symlink", "built-in: the symlinks in / and /var of the container's layer are read-only, as a volume's path may go through them"),
        PasswordFile => rule("password_file", "built-in: the password files are secret, except in the container's layer"),
        AboveHostKeys => rule("above_host_keys", "built-in: the directory of the SSH host keys cannot be renamed or replaced"),
        Quiet => rule("quiet", "network.quiet: the program works without it")
            .with_remedy(Remedy::Destination),
        UserNamespace => rule("user_namespace", "process.mount: deny, under which a run cannot create a user namespace for a sandbox of its own")
            .with_remedy(Remedy::Set("process.mount", "nested")),
        MountPoint => rule("mount_point", "process.mount: nested, under which an empty file or directory may stand at a protected path"),
        AnyProgram => rule("any_program", "process.exec.allow is not set"),
        UnlistedProgram => rule("unlisted_program", "process.exec.allow: no entry covers it")
            .with_remedy(Remedy::List("process.exec.allow")),
        FromWritable => rule("from_writable", "process.exec.fromWritable: deny")
            .with_remedy(Remedy::Set("process.exec.fromWritable", "allow")),
        OtherProgram => rule("other_program", "programs: the rule for this destination is only for other programs")
            .with_remedy(Remedy::Destination),
        TaggedProcess => rule("tagged_process", "built-in: a process that `programs` gives access to cannot be traced"),
    }
}

impl Named for Fixed {
    fn all() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied()
    }

    fn name(self) -> &'static str {
        self.facts().name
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

    /// The index of the refusal's kind in `Kind::ALL`. It is out of range if the verdict allows.
    pub const fn kind_index(self) -> usize {
        (self.0 >> 16).wrapping_sub(1) as usize
    }

    pub fn kind(self) -> Option<Kind> {
        Kind::ALL.get(self.kind_index()).copied()
    }

    /// Whether it refuses one of the host's name services, such as nscd.
    #[inline(always)]
    pub const fn is_about_name_service(self) -> bool {
        self.rule() == Fixed::NameService.id() || self.rule() == Fixed::UnseenLookup.id()
    }

    pub const fn is(self, kind: Kind) -> bool {
        self.kind_index() == kind as usize
    }
}
