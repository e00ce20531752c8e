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
}

pub struct HookFacts {
    /// The function's name in the object.
    pub program: &'static str,
    pub attach: Attach,
    /// `None` if every control needs it.
    pub control: Option<Control>,
    /// What events call the act.
    pub operation: &'static str,
}

const fn lsm(hook: &'static str, control: Control, operation: &'static str) -> HookFacts {
    HookFacts { program: hook, attach: Attach::Lsm(hook), control: Some(control), operation }
}

const fn network(program: &'static str, attach: Attach, operation: &'static str) -> HookFacts {
    HookFacts { program, attach, control: Some(Control::Network), operation }
}

const fn watcher(program: &'static str, attach: Attach, control: Option<Control>) -> HookFacts {
    HookFacts { program, attach, control, operation: "" }
}

table! {
    Hook, facts: HookFacts {
        CgroupMade => watcher("cgroup_made", Attach::Tracepoint("cgroup_mkdir"), None),
        CgroupRemoved => watcher("cgroup_removed", Attach::Tracepoint("cgroup_rmdir"), None),

        Egress => network("egress", Attach::Egress, "send"),
        Ingress => network("ingress", Attach::Ingress, ""),
        Connect4 => network("connect4", Attach::SocketAddress, "connect"),
        Connect6 => network("connect6", Attach::SocketAddress, "connect"),
        Sendmsg4 => network("sendmsg4", Attach::SocketAddress, "send"),
        Sendmsg6 => network("sendmsg6", Attach::SocketAddress, "send"),

        Open => lsm("file_open", Control::File, "write"),
        Create => lsm("path_mknod", Control::File, "create"),
        Mkdir => lsm("path_mkdir", Control::File, "mkdir"),
        Symlink => lsm("path_symlink", Control::File, "symlink"),
        Unlink => lsm("path_unlink", Control::File, "unlink"),
        Rmdir => lsm("path_rmdir", Control::File, "rmdir"),
        Link => lsm("path_link", Control::File, "link"),
        Rename => lsm("path_rename", Control::File, "rename"),
        Truncate => lsm("path_truncate", Control::File, "truncate"),

        PtraceAccess => lsm("ptrace_access_check", Control::Ptrace, "attach"),
        PtraceMe => lsm("ptrace_traceme", Control::Ptrace, "traceme"),
        Bpf => lsm("bpf", Control::Bpf, "bpf"),

        Mount => lsm("sb_mount", Control::Mount, "mount"),
        Unmount => lsm("sb_umount", Control::Mount, "umount"),
        PivotRoot => lsm("sb_pivotroot", Control::Mount, "pivot_root"),
        MoveMount => lsm("move_mount", Control::Mount, "move_mount"),
        NewFileSystem => lsm("sb_kern_mount", Control::Mount, "fsconfig"),
        Remount => lsm("sb_remount", Control::Mount, "remount"),

        Fork => lsm("task_alloc", Control::Fork, "fork"),
        ProcessBorn => watcher("process_born", Attach::Tracepoint("sched_process_fork"), Some(Control::Fork)),
        ProcessMoved => watcher("process_moved", Attach::Tracepoint("cgroup_attach_task"), Some(Control::Fork)),
        ProcessExited => watcher("process_exited", Attach::Tracepoint("sched_process_exit"), Some(Control::Fork)),
        /// Only one of the two fork counters is attached.
        ForkKprobe => watcher("fork_kprobe", Attach::Kprobe("wake_up_new_task"), Some(Control::Fork)),
        ForkTracepoint => watcher("fork_tracepoint", Attach::Tracepoint("sched_process_fork"), Some(Control::Fork)),
    }
}
