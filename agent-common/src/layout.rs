//! The kernel fields that the programs read. The agent finds each in the running kernel's BTF.

use crate::{plain, table};

/// For a member whose own size does not matter: an embedded struct or array.
pub const EMBEDDED: usize = 0;

table! {
    /// A struct, a path of members within it, and the size that the programs read there.
    Field, source: (&'static str, &'static str, usize) {
        TaskPid => ("task_struct", "pid", 4),
        TaskTgid => ("task_struct", "tgid", 4),
        TaskComm => ("task_struct", "comm", 16),
        TaskParent => ("task_struct", "real_parent", 8),
        TaskRealCred => ("task_struct", "real_cred", 8),
        TaskCgroups => ("task_struct", "cgroups", 8),
        TaskNamespaces => ("task_struct", "nsproxy", 8),
        TaskSignal => ("task_struct", "signal", 8),
        TaskStack => ("task_struct", "stack", 8),
        TaskFiles => ("task_struct", "files", 8),
        SignalLiveThreads => ("signal_struct", "live", 4),
        CredUid => ("cred", "uid", 4),
        NamespacesMount => ("nsproxy", "mnt_ns", 8),
        FilesTable => ("files_struct", "fdt", 8),
        TableFiles => ("fdtable", "fd", 8),

        CssSetCgroup => ("css_set", "dfl_cgrp", 8),
        CgroupLevel => ("cgroup", "level", 4),
        CgroupAncestors => ("cgroup", "ancestors", EMBEDDED),
        CgroupNode => ("cgroup", "kn", 8),
        CgroupRoot => ("cgroup", "root", 8),
        CgroupRootHierarchy => ("cgroup_root", "hierarchy_id", 4),
        KernfsId => ("kernfs_node", "id", 8),

        FileMode => ("file", "f_mode", 4),
        FileFlags => ("file", "f_flags", 4),
        FilePath => ("file", "f_path", EMBEDDED),
        FileInode => ("file", "f_inode", 8),
        PathMount => ("path", "mnt", 8),
        PathDentry => ("path", "dentry", 8),
        DentryParent => ("dentry", "d_parent", 8),
        DentryName => ("dentry", "d_name.name", 8),
        DentryNameLength => ("dentry", "d_name.len", 4),
        DentryInode => ("dentry", "d_inode", 8),
        DentrySuper => ("dentry", "d_sb", 8),
        InodeMode => ("inode", "i_mode", 2),
        InodeDevice => ("inode", "i_rdev", 4),
        SuperMagic => ("super_block", "s_magic", 8),
        SuperDevice => ("super_block", "s_dev", 4),
        SuperType => ("super_block", "s_type", 8),
        FileSystemName => ("file_system_type", "name", 8),
        MountPublicPart => ("mount", "mnt", EMBEDDED),
        MountRoot => ("mount", "mnt.mnt_root", 8),
        MountFlags => ("mount", "mnt.mnt_flags", 4),
        MountParent => ("mount", "mnt_parent", 8),
        MountPoint => ("mount", "mnt_mountpoint", 8),
        MountNamespace => ("mount", "mnt_ns", 8),

        SockNamespace => ("sock", "__sk_common.skc_net.net", 8),
        SockCgroup => ("sock", "sk_cgrp_data.cgroup", 8),
        SockSocket => ("sock", "sk_socket", 8),
        SocketFile => ("socket", "file", 8),
        NetInode => ("net", "ns.inum", 4),

        FirstArgument => ("pt_regs", "di", 8),
    }
}

plain! {
    /// Constants of the running kernel, frozen before the verifier sees the programs.
    pub struct Machine {
        pub offsets: [u32; Field::COUNT],
        /// The inode number of PID 1's network namespace.
        pub host_network: u32,
        /// The device of the host's `/dev/shm`, in the kernel's encoding.
        pub host_shared_memory: u32,
    }
}
