//! The programs, where each attaches, and what rests on it.

use crate::{table, violation::Control};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attach {
    Lsm(&'static str),
    Tracepoint(&'static str),
    Kprobe(&'static str),
    Egress,
    Ingress,
    SocketAddress,
    /// These two are pinned unattached, and put on each of gVisor's network devices.
    DeviceEgress,
    DeviceIngress,
}

pub struct HookFacts {
    /// The function's name in the object.
    pub program: &'static str,
    pub attach: Attach,
    /// `None` if every control needs it.
    pub control: Option<Control>,
    /// What events call the act.
    pub operation: &'static str,
    /// Kernels without this hook have no such route either.
    pub is_optional: bool,
}

const fn lsm(hook: &'static str, control: Control, operation: &'static str) -> HookFacts {
    HookFacts {
        program: hook,
        attach: Attach::Lsm(hook),
        control: Some(control),
        operation,
        is_optional: false,
    }
}

const fn newer_lsm(hook: &'static str, operation: &'static str) -> HookFacts {
    HookFacts { is_optional: true, ..lsm(hook, Control::File, operation) }
}

const fn network(program: &'static str, attach: Attach, operation: &'static str) -> HookFacts {
    HookFacts { program, attach, control: Some(Control::Network), operation, is_optional: false }
}

const fn watcher(program: &'static str, attach: Attach, control: Option<Control>) -> HookFacts {
    HookFacts { program, attach, control, operation: "", is_optional: false }
}

table! {
    Hook, facts: HookFacts {
        CgroupMade => watcher("cgroup_made", Attach::Tracepoint("cgroup_mkdir"), None),
        CgroupRemoved => watcher("cgroup_removed", Attach::Tracepoint("cgroup_rmdir"), None),
        /// These two end a runtime's exemption.
        Executed => watcher("bprm_committed_creds", Attach::Lsm("bprm_committed_creds"), None),
        Renamed => watcher("task_prctl", Attach::Lsm("task_prctl"), None),

        Egress => network("egress", Attach::Egress, "send"),
        Ingress => network("ingress", Attach::Ingress, "accept"),
        Connect4 => network("connect4", Attach::SocketAddress, "connect"),
        Connect6 => network("connect6", Attach::SocketAddress, "connect"),
        Sendmsg4 => network("sendmsg4", Attach::SocketAddress, "send"),
        Sendmsg6 => network("sendmsg6", Attach::SocketAddress, "send"),
        DeviceEgress => network("device_egress", Attach::DeviceEgress, "send"),
        DeviceIngress => network("device_ingress", Attach::DeviceIngress, ""),

        Open => lsm("file_open", Control::File, "write"),
        Create => lsm("path_mknod", Control::File, "create"),
        Mkdir => lsm("path_mkdir", Control::File, "mkdir"),
        Symlink => lsm("path_symlink", Control::File, "symlink"),
        Unlink => lsm("path_unlink", Control::File, "unlink"),
        Rmdir => lsm("path_rmdir", Control::File, "rmdir"),
        Link => lsm("path_link", Control::File, "link"),
        Rename => lsm("path_rename", Control::File, "rename"),
        Truncate => lsm("path_truncate", Control::File, "truncate"),
        Receive => lsm("file_receive", Control::File, "receive"),

        Chmod => lsm("path_chmod", Control::File, "chmod"),
        Chown => lsm("path_chown", Control::File, "chown"),
        SetTimes => lsm("inode_setattr", Control::File, "utimes"),
        SetXattr => lsm("inode_setxattr", Control::File, "setxattr"),
        RemoveXattr => lsm("inode_removexattr", Control::File, "removexattr"),
        SetAcl => newer_lsm("inode_set_acl", "setxattr"),
        RemoveAcl => newer_lsm("inode_remove_acl", "removexattr"),
        SetFlags => newer_lsm("inode_file_setattr", "file_setattr"),
        Ioctl => lsm("file_ioctl", Control::File, "ioctl"),
        Ioctl32 => newer_lsm("file_ioctl_compat", "ioctl"),

        SocketCreate => lsm("socket_create", Control::Socket, "socket"),
        SocketOption => lsm("socket_setsockopt", Control::Socket, "setsockopt"),
        SocketSend => lsm("socket_sendmsg", Control::Socket, "send"),
        UnixConnect => lsm("unix_stream_connect", Control::Socket, "connect"),
        UnixSend => lsm("unix_may_send", Control::Socket, "send"),

        /// With these capabilities, root could undo any control.
        Capable => HookFacts { control: None, ..lsm("capable", Control::Escape, "use") },
        Signal => lsm("task_kill", Control::Escape, "signal"),
        SetLimit => lsm("task_setrlimit", Control::Escape, "prlimit"),
        SetNice => lsm("task_setnice", Control::Escape, "setpriority"),
        SetScheduler => lsm("task_setscheduler", Control::Escape, "schedule"),
        SetIoPriority => lsm("task_setioprio", Control::Escape, "ioprio_set"),
        Fcntl => lsm("file_fcntl", Control::Escape, "fcntl"),
        Perf => lsm("perf_event_open", Control::Escape, "perf_event_open"),
        IoUring => lsm("inode_init_security_anon", Control::Escape, "io_uring_setup"),
        Key => HookFacts { is_optional: true, ..lsm("key_permission", Control::Escape, "use") },

        MemoryMade => lsm("shm_alloc_security", Control::Escape, ""),
        QueueMade => lsm("msg_queue_alloc_security", Control::Escape, ""),
        SemaphoresMade => lsm("sem_alloc_security", Control::Escape, ""),
        IpcUse => lsm("ipc_permission", Control::Escape, "use"),
        MemoryControl => lsm("shm_shmctl", Control::Escape, "shmctl"),
        QueueControl => lsm("msg_queue_msgctl", Control::Escape, "msgctl"),
        SemaphoreControl => lsm("sem_semctl", Control::Escape, "semctl"),

        PtraceAccess => lsm("ptrace_access_check", Control::Ptrace, "attach"),
        PtraceMe => lsm("ptrace_traceme", Control::Ptrace, "traceme"),
        Bpf => lsm("bpf", Control::Bpf, "bpf"),

        Mount => lsm("sb_mount", Control::Mount, "mount"),
        Unmount => lsm("sb_umount", Control::Mount, "umount"),
        PivotRoot => lsm("sb_pivotroot", Control::Mount, "pivot_root"),
        MoveMount => lsm("move_mount", Control::Mount, "move_mount"),

        /// It also keeps a child from being born into another cgroup, and so out of every control.
        Fork => HookFacts { control: None, ..lsm("task_alloc", Control::Fork, "fork") },
        ProcessBorn => watcher("process_born", Attach::Tracepoint("sched_wakeup_new"), Some(Control::Fork)),
        ProcessMoved => watcher("process_moved", Attach::Tracepoint("cgroup_attach_task"), Some(Control::Fork)),
        ProcessExited => watcher("process_exited", Attach::Tracepoint("sched_process_exit"), Some(Control::Fork)),
        ProcessFreed => lsm("task_free", Control::Fork, ""),
        /// Only one of the two fork counters is attached.
        ForkKprobe => watcher("fork_kprobe", Attach::Kprobe("wake_up_new_task"), Some(Control::Fork)),
        ForkTracepoint => watcher("fork_tracepoint", Attach::Tracepoint("sched_wakeup_new"), Some(Control::Fork)),
    }
}
