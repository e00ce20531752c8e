//! Tasks, and what the hooks read about them.

use agent_common::{layout::Field, record::Process};
use aya_ebpf::helpers::generated as helper;

use super::{
    cgroups::Cgroup,
    files::{Dentry, File, Inode, MountNamespace},
    memory::{MACHINE, constant, copy, object, offset, read, read_at},
    namespaces::{Pid, UserNamespace},
};

object!(Task {
    thread_id: u32 = TaskPid,
    process_id: u32 = TaskTgid,
    pid: Pid = TaskThreadPid,
    parent: Task = TaskParent,
    process: u64 = TaskSignal,
    stack: u64 = TaskStack,
    namespaces: u64 = TaskNamespaces,
    started: u64 = TaskStarted,
    leader: Task = TaskLeader,
    exit_status: u32 = TaskExitStatus,
});
object!(Execution {
    first_argument: u64 = ExecStackTop,
    argument_count: u32 = ExecArgumentCount,
    file: File = ExecFile,
});
object!(Mapping { file: File = MappingFile, flags: u64 = MappingFlags });
object!(IpcObject { id: u32 = IpcId });

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes no arguments.
        Self(unsafe { helper::bpf_get_current_task() })
    }

    /// The task that a `struct pid` belongs to.
    #[inline(always)]
    pub(super) fn of_pid(pid: u64) -> Self {
        Self(read::<u64>(pid, Field::PidTasks) - offset(Field::TaskPidLinks))
    }

    /// The task that a file under `/proc/PID` is about.
    #[inline(always)]
    pub fn of_proc_inode(inode: Inode) -> Self {
        Self::of_pid(read(inode.0 - offset(Field::ProcInodePublicPart), Field::ProcInodePid))
    }

    #[inline(always)]
    pub fn cgroup(self) -> Cgroup {
        read(read(self.0, Field::TaskCgroups), Field::CssSetCgroup)
    }

    #[inline(always)]
    pub fn mount_namespace(self) -> MountNamespace {
        read(self.namespaces(), Field::NamespacesMount)
    }

    /// The inode number of its network namespace.
    #[inline(always)]
    pub fn network(self) -> u32 {
        read(read(self.namespaces(), Field::NamespacesNetwork), Field::NetInode)
    }

    /// Null once it has exited.
    #[inline(always)]
    pub fn root_directory(self) -> Dentry {
        read(read(self.0, Field::TaskDirectories), Field::DirectoriesRoot)
    }

    /// The main thread that follows this one in the kernel's circular list of processes, or null if it cannot be read.
    #[inline(always)]
    pub fn next_process(self) -> Self {
        let link: u64 = read(self.0, Field::TaskProcessLinks);
        Self(if link == 0 { 0 } else { link - offset(Field::TaskProcessLinks) })
    }

    #[inline(always)]
    pub fn is_exiting(self) -> bool {
        const PF_EXITING: u32 = 0x4;
        read::<u32>(self.0, Field::TaskFlags) & PF_EXITING != 0
    }

    #[inline(always)]
    pub fn session(self) -> Pid {
        const PIDTYPE_SID: u64 = 3;
        read_at(self.process() + offset(Field::SignalPids) + PIDTYPE_SID * 8)
    }

    /// The file that it executed; null for a kernel thread.
    #[inline(always)]
    pub fn program(self) -> File {
        read(read(self.0, Field::TaskMemory), Field::MemoryProgram)
    }

    #[inline(always)]
    pub fn user_namespace(self) -> UserNamespace {
        read(read(self.0, Field::TaskRealCred), Field::CredUserNamespace)
    }

    #[inline(always)]
    pub fn is_traced(self) -> bool {
        read::<u32>(self.0, Field::TaskTracing) != 0
    }

    #[inline(always)]
    pub fn is_main_thread(self) -> bool {
        self.thread_id() == self.process_id()
    }

    #[inline(always)]
    pub fn is_new(self) -> bool {
        const TASK_NEW: u32 = 0x800;
        read::<u32>(self.0, Field::TaskState) & TASK_NEW != 0
    }

    /// Whether the scheduler has accounted CPU time to it, which it does at each tick and each context
    /// switch.
    #[inline(always)]
    pub fn has_run(self) -> bool {
        read::<u64>(self.0, Field::TaskCpuTime) != 0
    }

    /// Its process's id in its own pid namespace.
    #[inline(always)]
    pub fn visible_process_id(self) -> u32 {
        let pid = self.leader().pid();
        pid.number_at(pid.level())
    }

    #[inline(always)]
    pub fn is_in_host_ipc_namespace(self) -> bool {
        let (own, hosts) = (
            read::<u32>(read(self.namespaces(), Field::NamespacesIpc), Field::IpcNamespaceInode),
            constant(&MACHINE.host_ipc),
        );
        own == hosts || own == 0 || hosts == 0
    }

    #[inline(always)]
    pub fn is_in_host_cgroup_namespace(self) -> bool {
        read::<u32>(read(self.namespaces(), Field::NamespacesCgroup), Field::CgroupNamespaceInode)
            == constant(&MACHINE.host_cgroups)
    }

    #[inline(always)]
    pub fn cgroup_namespace_root(self) -> Cgroup {
        let namespace = read(self.namespaces(), Field::NamespacesCgroup);
        read(read(namespace, Field::CgroupNamespaceRoot), Field::CssSetCgroup)
    }

    /// Its real uid, which a setuid program does not change, in the host's user namespace.
    #[inline(always)]
    pub fn uid(self) -> u32 {
        read(read(self.0, Field::TaskRealCred), Field::CredUid)
    }

    /// Its fsuid, which owns the files that it creates, in the host's user namespace.
    #[inline(always)]
    pub fn fs_uid(self) -> u32 {
        read(read(self.0, Field::TaskCred), Field::CredFsUid)
    }

    /// The number of its process's threads that have not begun to exit.
    #[inline(always)]
    pub fn live_threads(self) -> u32 {
        read(self.process(), Field::SignalLiveThreads)
    }

    /// Whether every thread of its process has begun to exit.
    #[inline(always)]
    pub fn process_has_exited(self) -> bool {
        self.live_threads() == 0
    }

    /// Whether it runs with overridden credentials, as it does while overlayfs works on a layer after the
    /// outer syscall was checked. An io_uring worker's process chooses its credentials, so it never counts.
    #[inline(always)]
    pub fn has_overridden_credentials(self) -> bool {
        const PF_IO_WORKER: u32 = 0x10;
        read::<u64>(self.0, Field::TaskCred) != read(self.0, Field::TaskRealCred)
            && read::<u32>(self.0, Field::TaskFlags) & PF_IO_WORKER == 0
    }

    /// The open file behind a descriptor, or null if the descriptor is not open.
    #[inline(always)]
    pub fn file(self, descriptor: u32) -> File {
        let table = read(read(self.0, Field::TaskFiles), Field::FilesTable);
        if descriptor >= read(table, Field::TableSize) {
            return File(0);
        }
        read_at(read::<u64>(table, Field::TableFiles) + u64::from(descriptor) * 8)
    }

    #[inline(always)]
    pub fn comm(self) -> u64 {
        self.0 + offset(Field::TaskComm)
    }

    #[inline(always)]
    pub fn describe_except_pids(self, process: &mut Process) {
        process.started = self.leader().started();
        process.parent_started = self.parent().leader().started();
        process.uid = self.uid();
        process.cgroup = self.cgroup().id() as u32;
        copy(&mut process.comm, usize::MAX, self.comm());
    }
}
