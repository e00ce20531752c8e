//! The table of hooks: each BPF program, where it attaches, and which control depends on it.

use crate::{named, table, violation::Control};

/// Where a program attaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attach {
    /// An LSM hook, through the BPF LSM or with fmod_ret on its `security_*` function.
    Lsm(&'static str),
    Tracepoint(&'static str),
    Kprobe(&'static str),
    Egress,
    Ingress,
    SocketAddress,
    /// This and `DeviceIngress` are tc filters. They are pinned unattached, and attached later to each of
    /// gVisor's network devices.
    DeviceEgress,
    DeviceIngress,
}

/// What a hook's record describes, and so which target its events have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The peer for the network control, the kind of socket for the socket control, and otherwise the path in
    /// the record's first text.
    ByControl,
    TwoPaths,
    UnixSocket,
    OwnProcess,
    /// Another process. The record's first text is its name, and the record's number is its pid.
    OtherProcess,
    /// The process or thread that a refused fork would have created.
    Child,
    Capability,
    Command,
    /// The file for the file control, and otherwise the ioctl command.
    Ioctl,
    IpcObject,
    Keyring,
    PerfEvent,
}

/// One row of the table of hooks.
pub struct HookFacts {
    /// The name of the program in the BPF object.
    pub program: &'static str,
    pub attach: Attach,
    /// The control that depends on the hook, or `None` if every control does.
    pub control: Option<Control>,
    /// The operation that the hook's events report.
    pub operation: Operation,
    pub subject: Subject,
    /// Whether the hook may be missing. On a kernel without it, the operation does not exist or another hook refuses it.
    pub is_optional: bool,
}

impl HookFacts {
    const fn on(self, subject: Subject) -> Self {
        Self { subject, ..self }
    }

    const fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    const fn for_every_control(self) -> Self {
        Self { control: None, ..self }
    }
}

const fn lsm(hook: &'static str, control: Control, operation: Operation) -> HookFacts {
    HookFacts { operation, ..watcher(hook, Attach::Lsm(hook), Some(control)) }
}

const fn newer_lsm(hook: &'static str, operation: Operation) -> HookFacts {
    lsm(hook, Control::File, operation).optional()
}

/// A hook of the exec control. Its program has a name of its own, as another may be attached to the same LSM hook.
const fn exec(program: &'static str, hook: &'static str, operation: Operation) -> HookFacts {
    HookFacts { program, ..lsm(hook, Control::Exec, operation) }
}

const fn network(program: &'static str, attach: Attach, operation: Operation) -> HookFacts {
    HookFacts { operation, ..watcher(program, attach, Some(Control::Network)) }
}

const fn watcher(program: &'static str, attach: Attach, control: Option<Control>) -> HookFacts {
    HookFacts {
        program,
        attach,
        control,
        operation: Operation::Unnamed,
        subject: Subject::ByControl,
        is_optional: false,
    }
}

table! {
    Hook, facts: HookFacts {
        CgroupCreated => watcher("cgroup_made", Attach::Tracepoint("cgroup_mkdir"), None),
        CgroupRemoved => watcher("cgroup_removed", Attach::Tracepoint("cgroup_rmdir"), None),
        /// This hook and the next end a container runtime's exemption.
        Executed => watcher("bprm_committed_creds", Attach::Lsm("bprm_committed_creds"), None),
        Renamed => watcher("task_prctl", Attach::Lsm("task_prctl"), None),

        Egress => network("egress", Attach::Egress, Operation::Send),
        Ingress => network("ingress", Attach::Ingress, Operation::Accept),
        Connect4 => network("connect4", Attach::SocketAddress, Operation::Connect),
        Connect6 => network("connect6", Attach::SocketAddress, Operation::Connect),
        Sendmsg4 => network("sendmsg4", Attach::SocketAddress, Operation::Send),
        Sendmsg6 => network("sendmsg6", Attach::SocketAddress, Operation::Send),
        DeviceEgress => network("device_egress", Attach::DeviceEgress, Operation::Send),
        DeviceIngress => network("device_ingress", Attach::DeviceIngress, Operation::Unnamed),

        Open => lsm("file_open", Control::File, Operation::Write),
        Create => lsm("path_mknod", Control::File, Operation::Create),
        Mkdir => lsm("path_mkdir", Control::File, Operation::Mkdir),
        Symlink => lsm("path_symlink", Control::File, Operation::Symlink),
        Unlink => lsm("path_unlink", Control::File, Operation::Unlink),
        Rmdir => lsm("path_rmdir", Control::File, Operation::Rmdir),
        Link => lsm("path_link", Control::File, Operation::Link).on(Subject::TwoPaths),
        Rename => lsm("path_rename", Control::File, Operation::Rename).on(Subject::TwoPaths),
        Truncate => lsm("path_truncate", Control::File, Operation::Truncate),
        Receive => lsm("file_receive", Control::File, Operation::Receive),

        Chmod => lsm("path_chmod", Control::File, Operation::Chmod),
        Chown => lsm("path_chown", Control::File, Operation::Chown),
        SetTimes => lsm("inode_setattr", Control::File, Operation::Utimes),
        SetXattr => lsm("inode_setxattr", Control::File, Operation::Setxattr),
        RemoveXattr => lsm("inode_removexattr", Control::File, Operation::Removexattr),
        SetAcl => newer_lsm("inode_set_acl", Operation::Setxattr),
        RemoveAcl => newer_lsm("inode_remove_acl", Operation::Removexattr),
        SetFlags => newer_lsm("inode_file_setattr", Operation::FileSetattr),
        Ioctl => lsm("file_ioctl", Control::File, Operation::Ioctl).on(Subject::Ioctl),
        Ioctl32 => newer_lsm("file_ioctl_compat", Operation::Ioctl).on(Subject::Ioctl),

        SocketCreate => lsm("socket_create", Control::Socket, Operation::Socket),
        SocketOption => lsm("socket_setsockopt", Control::Socket, Operation::Setsockopt),
        SocketSend => lsm("socket_sendmsg", Control::Socket, Operation::Send),
        UnixConnect => lsm("unix_stream_connect", Control::Socket, Operation::Connect).on(Subject::UnixSocket),
        UnixSend => lsm("unix_may_send", Control::Socket, Operation::Send).on(Subject::UnixSocket),

        /// Every control needs this hook, as root could undo any of them with the refused capabilities.
        Capable => lsm("capable", Control::Escape, Operation::Use).for_every_control().on(Subject::Capability),
        Signal => lsm("task_kill", Control::Escape, Operation::Signal).on(Subject::OtherProcess),
        SetLimit => lsm("task_setrlimit", Control::Escape, Operation::Prlimit).on(Subject::OtherProcess),
        SetNice => lsm("task_setnice", Control::Escape, Operation::Setpriority).on(Subject::OtherProcess),
        SetScheduler => lsm("task_setscheduler", Control::Escape, Operation::Schedule).on(Subject::OtherProcess),
        SetIoPriority => lsm("task_setioprio", Control::Escape, Operation::IoprioSet).on(Subject::OtherProcess),
        Fcntl => lsm("file_fcntl", Control::Escape, Operation::Fcntl).on(Subject::Command),
        Perf => lsm("perf_event_open", Control::Escape, Operation::PerfEventOpen).on(Subject::PerfEvent),
        IoUring => lsm("inode_init_security_anon", Control::Escape, Operation::IoUringSetup),
        Key => lsm("key_permission", Control::Escape, Operation::Use).optional().on(Subject::Keyring),

        MemoryCreated => lsm("shm_alloc_security", Control::Escape, Operation::Unnamed),
        QueueCreated => lsm("msg_queue_alloc_security", Control::Escape, Operation::Unnamed),
        SemaphoresCreated => lsm("sem_alloc_security", Control::Escape, Operation::Unnamed),
        IpcUse => lsm("ipc_permission", Control::Escape, Operation::Use).on(Subject::IpcObject),
        MemoryControl => lsm("shm_shmctl", Control::Escape, Operation::Shmctl).on(Subject::IpcObject),
        QueueControl => lsm("msg_queue_msgctl", Control::Escape, Operation::Msgctl).on(Subject::IpcObject),
        SemaphoreControl => lsm("sem_semctl", Control::Escape, Operation::Semctl).on(Subject::IpcObject),

        PtraceAccess => lsm("ptrace_access_check", Control::Ptrace, Operation::Attach).on(Subject::OtherProcess),
        PtraceMe => lsm("ptrace_traceme", Control::Ptrace, Operation::Traceme).on(Subject::OtherProcess),
        Bpf => lsm("bpf", Control::Bpf, Operation::Bpf).on(Subject::Command),

        /// On a kernel without this hook or `MoveMount`, `Capable` refuses both syscalls.
        Mount => lsm("sb_mount", Control::Mount, Operation::Mount).optional(),
        Unmount => lsm("sb_umount", Control::Mount, Operation::Umount),
        PivotRoot => lsm("sb_pivotroot", Control::Mount, Operation::PivotRoot),
        MoveMount => lsm("move_mount", Control::Mount, Operation::MoveMount).optional(),

        /// Every control needs this hook, as it also refuses `CLONE_INTO_CGROUP`, which would start a child
        /// outside the sandbox.
        Fork => lsm("task_alloc", Control::Fork, Operation::Fork).for_every_control().on(Subject::Child),
        ProcessForked => watcher("process_born", Attach::Tracepoint("sched_wakeup_new"), Some(Control::Fork)).on(Subject::OwnProcess),
        ProcessMoved => watcher("process_moved", Attach::Tracepoint("cgroup_attach_task"), Some(Control::Fork)),
        ProcessExited => watcher("process_exited", Attach::Tracepoint("sched_process_exit"), Some(Control::Fork)).on(Subject::OwnProcess),
        ProcessFreed => lsm("task_free", Control::Fork, Operation::Unnamed),
        /// Only one of the two fork counters is attached.
        ForkKprobe => watcher("fork_kprobe", Attach::Kprobe("wake_up_new_task"), Some(Control::Fork)),
        ForkTracepoint => watcher("fork_tracepoint", Attach::Tracepoint("sched_wakeup_new"), Some(Control::Fork)),

        /// It only records the address, before another sock_addr program can rewrite it.
        SocketConnect => lsm("socket_connect", Control::Network, Operation::Unnamed),

        ExecProgram => exec("exec_program", "bprm_check_security", Operation::Exec),
        ExecMap => exec("exec_map", "mmap_file", Operation::Mmap),
        ExecProtect => exec("exec_protect", "file_mprotect", Operation::Mprotect),
        /// It keeps a denied program from being copied.
        ExecRead => exec("exec_read", "file_open", Operation::Read),
    }
}

named! {
    /// The operation that an event reports.
    Operation {
        /// For a hook that only tracks state.
        Unnamed => "",
        Send => "send",
        Accept => "accept",
        Connect => "connect",
        Write => "write",
        Create => "create",
        Mkdir => "mkdir",
        Symlink => "symlink",
        Unlink => "unlink",
        Rmdir => "rmdir",
        Link => "link",
        Rename => "rename",
        Truncate => "truncate",
        Receive => "receive",
        Chmod => "chmod",
        Chown => "chown",
        Utimes => "utimes",
        Setxattr => "setxattr",
        Removexattr => "removexattr",
        FileSetattr => "file_setattr",
        Ioctl => "ioctl",
        Socket => "socket",
        Setsockopt => "setsockopt",
        Use => "use",
        Signal => "signal",
        Prlimit => "prlimit",
        Setpriority => "setpriority",
        Schedule => "schedule",
        IoprioSet => "ioprio_set",
        Fcntl => "fcntl",
        PerfEventOpen => "perf_event_open",
        IoUringSetup => "io_uring_setup",
        Shmctl => "shmctl",
        Msgctl => "msgctl",
        Semctl => "semctl",
        Attach => "attach",
        Traceme => "traceme",
        Bpf => "bpf",
        Mount => "mount",
        Umount => "umount",
        PivotRoot => "pivot_root",
        MoveMount => "move_mount",
        Fork => "fork",
        Read => "read",
        Exec => "exec",
        Mmap => "mmap",
        Mprotect => "mprotect",

        // No row of `Hook` has one of these.
        Lookup => "lookup",
        Answer => "answer",
        Exit => "exit",
        Request => "request",
        Tunnel => "tunnel",

        // Lifecycle events.
        Start => "start",
        End => "end",
        Policy => "policy",
        Freeze => "freeze",
        Isolate => "isolate",
        Kill => "kill",
        Release => "release",
        Gap => "gap",
        Grant => "grant",
        Revoke => "revoke",
        Expire => "expire",
        Ask => "ask",
        Reject => "reject",
    }
}

impl Hook {
    /// The two ways to count forks, the better one first.
    pub const FORK_COUNTERS: [Self; 2] = [Self::ForkKprobe, Self::ForkTracepoint];

    /// Whether it is attached only once a policy has `process.exec` or `programs`, so that other hosts do not pay for it.
    pub fn is_on_demand(self) -> bool {
        self.facts().control == Some(Control::Exec)
    }

    /// Every hook but the fork counter that is not in use, and those on demand unless `with_exec`.
    pub fn needed_with(fork_counter: Self, with_exec: bool) -> impl Iterator<Item = Self> {
        let all = Self::ALL.iter().copied().filter(move |hook| with_exec || !hook.is_on_demand());
        all.filter(move |hook| *hook == fork_counter || !Self::FORK_COUNTERS.contains(hook))
    }
}

// Without a hook, a control would pass the self-test with nothing attached.
const _: () = {
    let (mut has_hook, mut index) = (0_u64, 0);
    while index < Hook::COUNT {
        if let Some(control) = Hook::ALL[index].facts().control {
            has_hook |= 1 << control as u8;
        }
        index += 1;
    }
    assert!(has_hook.count_ones() as usize == Control::COUNT, "a `Control` has no row in `Hook`");
};
