//! The kernel fields that the programs read. The agent finds each in the running kernel's BTF.

use crate::{capabilities::Syscall, plain, table};

/// The size given for a member whose own size does not matter: an embedded struct or array, or an integer
/// of which only the low half is read.
pub const EMBEDDED: usize = 0;
/// The offset of a field that the kernel was built without.
pub const ABSENT: u32 = u32::MAX;

table! {
    /// A kernel field: its struct, the path of members within that, and the size that the programs read. A
    /// `|` separates alternative paths for different kernel versions or architectures, and the first that
    /// exists is used. An index may name an attach type of cgroup programs, and an empty path stands for the
    /// struct's size.
    Field, source: (&'static str, &'static str, usize) {
        TaskPid => ("task_struct", "pid", 4),
        TaskTgid => ("task_struct", "tgid", 4),
        TaskComm => ("task_struct", "comm", EMBEDDED),
        TaskParent => ("task_struct", "real_parent", 8),
        TaskRealCred => ("task_struct", "real_cred", 8),
        TaskCgroups => ("task_struct", "cgroups", 8),
        TaskNamespaces => ("task_struct", "nsproxy", 8),
        TaskSignal => ("task_struct", "signal", 8),
        TaskStack => ("task_struct", "stack", 8),
        TaskFiles => ("task_struct", "files", 8),
        TaskCred => ("task_struct", "cred", 8),
        TaskState => ("task_struct", "__state", 4),
        TaskFlags => ("task_struct", "flags", 4),
        TaskLeader => ("task_struct", "group_leader", 8),
        TaskThreadPid => ("task_struct", "thread_pid", 8),
        TaskPidLinks => ("task_struct", "pid_links", EMBEDDED),
        TaskStarted => ("task_struct", "start_boottime", 8),
        TaskCpuTime => ("task_struct", "se.sum_exec_runtime", 8),
        TaskMemory => ("task_struct", "mm", 8),
        TaskExitStatus => ("task_struct", "exit_code", 4),
        TaskProcessLinks => ("task_struct", "tasks", EMBEDDED),
        TaskDirectories => ("task_struct", "fs", 8),
        DirectoriesRoot => ("fs_struct", "root.dentry", 8),
        ExecStackTop => ("linux_binprm", "p", 8),
        ExecArgumentCount => ("linux_binprm", "argc", 4),
        ExecFile => ("linux_binprm", "file", 8),
        TaskTracing => ("task_struct", "ptrace", 4),
        MappingFile => ("vm_area_struct", "vm_file", 8),
        MappingFlags => ("vm_area_struct", "vm_flags", 8),
        /// Before Linux 6.7 it is absent, and a backing file's own path is the one that was opened.
        BackingFilePath => ("backing_file", "user_path", EMBEDDED),
        MemoryProgram => ("mm_struct", "exe_file", 8),
        PidLevel => ("pid", "level", 4),
        PidNumbers => ("pid", "numbers", EMBEDDED),
        PidTasks => ("pid", "tasks", EMBEDDED),
        ProcInodePid => ("proc_inode", "pid", 8),
        ProcInodePublicPart => ("proc_inode", "vfs_inode", EMBEDDED),
        CredUserNamespace => ("cred", "user_ns", 8),
        UserNamespaceLevel => ("user_namespace", "level", 4),
        SignalLiveThreads => ("signal_struct", "live", 4),
        CredFsUid => ("cred", "fsuid", 4),
        CredUid => ("cred", "uid", 4),
        CredEffective => ("cred", "cap_effective", 8),
        NamespacesMount => ("nsproxy", "mnt_ns", 8),
        FilesTable => ("files_struct", "fdt", 8),
        NamespacesIpc => ("nsproxy", "ipc_ns", 8),
        NamespacesNetwork => ("nsproxy", "net_ns", 8),
        NamespacesCgroup => ("nsproxy", "cgroup_ns", 8),
        CgroupNamespaceInode => ("cgroup_namespace", "ns.inum", 4),
        CgroupNamespaceRoot => ("cgroup_namespace", "root_cset", 8),
        IpcNamespaceInode => ("ipc_namespace", "ns.inum", 4),
        IpcId => ("kern_ipc_perm", "id", 4),
        SignalPids => ("signal_struct", "pids", EMBEDDED),
        SignalTerminal => ("signal_struct", "tty", 8),
        TerminalPeer => ("tty_struct", "link", 8),
        TerminalSession => ("tty_struct", "ctrl.session", 8),
        TerminalOpens => ("tty_struct", "tty_files", EMBEDDED),
        TerminalOpenLink => ("tty_file_private", "list", EMBEDDED),
        TerminalOpenFile => ("tty_file_private", "file", 8),
        TableSize => ("fdtable", "max_fds", 4),
        TableFiles => ("fdtable", "fd", 8),

        CssSetCgroup => ("css_set", "dfl_cgrp", 8),
        CgroupLevel => ("cgroup", "level", 4),
        CgroupAncestors => ("cgroup", "ancestors", EMBEDDED),
        CgroupNode => ("cgroup", "kn", 8),
        CgroupRoot => ("cgroup", "root", 8),
        CgroupConnect4 => ("cgroup", "bpf.effective[CGROUP_INET4_CONNECT]", 8),
        CgroupConnect6 => ("cgroup", "bpf.effective[CGROUP_INET6_CONNECT]", 8),
        CgroupSendmsg4 => ("cgroup", "bpf.effective[CGROUP_UDP4_SENDMSG]", 8),
        CgroupSendmsg6 => ("cgroup", "bpf.effective[CGROUP_UDP6_SENDMSG]", 8),
        ProgramList => ("bpf_prog_array", "items", EMBEDDED),
        ProgramListItemBytes => ("bpf_prog_array_item", "", EMBEDDED),
        ProgramListItemProgram => ("bpf_prog_array_item", "prog", 8),
        CgroupRootHierarchy => ("cgroup_root", "hierarchy_id", 4),
        KernfsId => ("kernfs_node", "id", 8),
        KernfsName => ("kernfs_node", "name", 8),
        SymbolName => ("kallsym_iter", "name", EMBEDDED),
        SymbolAddress => ("kallsym_iter", "value", 8),

        FileMode => ("file", "f_mode", 4),
        FileFlags => ("file", "f_flags", 4),
        FilePath => ("file", "f_path", EMBEDDED),
        FileInode => ("file", "f_inode", 8),
        FilePrivate => ("file", "private_data", 8),
        AttributesValid => ("iattr", "ia_valid", 4),
        NameText => ("qstr", "name", 8),
        PathMount => ("path", "mnt", 8),
        PathDentry => ("path", "dentry", 8),
        DentryParent => ("dentry", "d_parent", 8),
        DentryName => ("dentry", "d_name.name", 8),
        DentryNameLength => ("dentry", "d_name.len", 4),
        DentryInode => ("dentry", "d_inode", 8),
        DentrySuper => ("dentry", "d_sb", 8),
        DentryPrivate => ("dentry", "d_fsdata", 8),
        InodeLinks => ("inode", "i_nlink", 4),
        InodeMode => ("inode", "i_mode", 2),
        InodeOwner => ("inode", "i_uid", 4),
        InodeNumber => ("inode", "i_ino", 8),
        InodeSize => ("inode", "i_size", 8),
        InodeDevice => ("inode", "i_rdev", 4),
        SuperMagic => ("super_block", "s_magic", 8),
        SuperFlags => ("super_block", "s_flags", 8),
        SuperDevice => ("super_block", "s_dev", 4),
        SuperUserNamespace => ("super_block", "s_user_ns", 8),
        MountPublicPart => ("mount", "mnt", EMBEDDED),
        MountRoot => ("mount", "mnt.mnt_root", 8),
        MountFlags => ("mount", "mnt.mnt_flags", 4),
        MountParent => ("mount", "mnt_parent", 8),
        MountPoint => ("mount", "mnt_mountpoint", 8),
        MountNamespace => ("mount", "mnt_ns", 8),
        MountChildren => ("mount", "mnt_mounts", EMBEDDED),
        MountSiblings => ("mount", "mnt_child", EMBEDDED),
        MountNamespaceRoot => ("mnt_namespace", "root", 8),
        MountNamespaceOwner => ("mnt_namespace", "user_ns", 8),
        MountNamespaceId => ("mnt_namespace", "ns.ns_id|seq", 8),

        SockFamily => ("sock", "__sk_common.skc_family", 2),
        SockKind => ("sock", "sk_type", 2),
        SockProtocol => ("sock", "sk_protocol", 2),
        SockBacklog => ("sock", "sk_max_ack_backlog", 4),
        SockPeerPid => ("sock", "sk_peer_pid", 8),
        SockLocked => ("sock", "sk_lock.owned", 4),
        UdpCorked => ("udp_sock", "pending", 4),
        MessageName => ("msghdr", "msg_name", 8),
        SocketSock => ("socket", "sk", 8),
        MessageControlLength => ("msghdr", "msg_controllen", 8),
        UnixPath => ("unix_sock", "path", EMBEDDED),
        UnixAddress => ("unix_sock", "addr", 8),
        UnixAddressLength => ("unix_address", "len", 4),
        UnixAddressName => ("unix_address", "name", EMBEDDED),
        SockNamespace => ("sock", "__sk_common.skc_net.net", 8),
        SockCgroup => ("sock", "sk_cgrp_data.cgroup", 8),
        SockSocket => ("sock", "sk_socket", 8),
        SocketFile => ("socket", "file", 8),
        NetInode => ("net", "ns.inum", 4),
        NetOwner => ("net", "user_ns", 8),
        PacketSock => ("sk_buff", "sk", 8),
        PacketDevice => ("sk_buff", "dev", 8),
        PacketBuffer => ("sk_buff", "head", 8),
        PacketBufferEnd => ("sk_buff", "end", 4),
        PacketPagedBytes => ("sk_buff", "data_len", 4),
        PacketPageFlags => ("skb_shared_info", "flags", 1),
        DeviceNamespace => ("net_device", "nd_net.net", 8),

        PacketConntrack => ("sk_buff", "_nfct", 8),
        ConntrackOriginal => ("nf_conn", "tuplehash[0].tuple", EMBEDDED),
        ConntrackReply => ("nf_conn", "tuplehash[1].tuple", EMBEDDED),
        TupleSource => ("nf_conntrack_tuple", "src.u3", 16),
        TupleSourcePort => ("nf_conntrack_tuple", "src.u.all", 2),
        TupleDestination => ("nf_conntrack_tuple", "dst.u3", 16),
        TupleDestinationPort => ("nf_conntrack_tuple", "dst.u.all", 2),
        TupleProtocol => ("nf_conntrack_tuple", "dst.protonum", 1),
        NetDefragUsers4 => ("net", "nf.defrag_ipv4_users", 4),
        NetDefragUsers6 => ("net", "nf.defrag_ipv6_users|nf.defrag_ipv4_users", 4),

        // For x86-64, and then for arm64. A tracer on arm64 can make `orig_x0` differ from what the syscall gets.
        FirstArgument => ("pt_regs", "di|regs", EMBEDDED),
        CompatFirstArgument => ("pt_regs", "bx|regs", EMBEDDED),
        SyscallNumber => ("pt_regs", "orig_ax|syscallno", EMBEDDED),
        TaskAbiFlags => ("task_struct", "thread_info.status|thread_info.flags", EMBEDDED),
    }
}

plain! {
    /// The numbers of the syscalls that the programs recognise, in one ABI.
    pub struct SyscallNumbers {
        /// In the order of `Syscall::ALL`.
        pub known: [u32; Syscall::COUNT],
        pub add_key: u32,
        pub request_key: u32,
        pub keyctl: u32,
    }
}

impl Field {
    /// Whether only a kernel with connection tracking has the field. If it has the first, it must have them all.
    pub fn needs_conntrack(self) -> bool {
        (Self::PacketConntrack..=Self::NetDefragUsers6).contains(&self)
    }
}

plain! {
    /// Constants of the running kernel, frozen before the verifier sees the programs.
    pub struct KernelConstants {
        pub offsets: [u32; Field::COUNT],
        /// For 64-bit callers, and for 32-bit ones.
        pub syscalls: [SyscallNumbers; 2],
        /// The bit of `Field::TaskAbiFlags` that marks a 32-bit caller.
        pub compat_flag: u32,
        /// 1 if the programs need memory barriers.
        pub is_weakly_ordered: u32,
        /// The index of the dentry among the arguments of `inode_setattr`. Newer kernels put another argument
        /// before it.
        pub setattr_dentry_argument: u32,
        /// The index of the protection among the arguments of `mmap_file`, which differs between the back ends. The
        /// flags follow it.
        pub mmap_protection_argument: u32,
        /// 1 if the kernel lacks the hook `sb_mount` or `move_mount`.
        pub lacks_mount_hooks: u32,
        /// The inode number of PID 1's network namespace.
        pub host_network: u32,
        /// The inode number of PID 1's IPC namespace, or 0 if the kernel has only one.
        pub host_ipc: u32,
        /// The inode number of the node's cgroup namespace.
        pub host_cgroups: u32,
        /// The device of the host's `/dev/shm`, in the kernel's encoding.
        pub host_shared_memory: u32,
    }
}

/// Numbers in the BPF objects' instructions that the agent replaces before it loads them.
///
/// aya cannot link a call to a kfunc. So the direct object has `CAST` in place of the BTF id of
/// `bpf_rdonly_cast`, and `WORD_TYPE` in place of that of a struct which begins with a plain word.
pub mod placeholder {
    pub const CAST: u32 = 0x7ca5_7001;
    pub const WORD_TYPE: u32 = 0x7ca5_7002;

    /// The one-element array maps whose value the programs address directly, without a lookup. In both
    /// objects, the number from `of_array` stands for the map's file descriptor.
    pub const ARRAYS: [&str; 9] = [
        "DNS_BACKEND_PORTS",
        "EPOCH",
        "LEADER",
        "MAY_BE_GVISOR",
        "MAY_BE_ISOLATED",
        "MAY_BE_REWRITTEN",
        "NODE",
        "RECENT_CGROUPS",
        "STANDING",
    ];

    /// The placeholder of an array map. A name that is not in `ARRAYS` panics, which is a compile error.
    pub const fn of_array(name: &str) -> u32 {
        let mut index = 0;
        while !ARRAYS[index].eq_ignore_ascii_case(name) {
            index += 1;
        }
        0x7ca5_7100 + index as u32
    }
}
