//! The one module that reads the kernel's own structures, at offsets that the agent found in BTF.
//!
//! A failed read gives zero. Callers treat a null pointer as an error, which refuses.

use core::ffi::c_void;

use agent_common::{
    layout::{Field, Machine},
    record::Process,
};
use aya_ebpf::helpers::generated as helper;

#[unsafe(no_mangle)]
static MACHINE: Machine = Machine { offsets: [0; Field::COUNT], host_network: 0, host_shared_memory: 0 };

#[inline(always)]
fn constant(field: &'static u32) -> u32 {
    // SAFETY: a reference is valid to read. Volatile, because the agent replaces the initial value.
    unsafe { core::ptr::read_volatile(field) }
}

#[inline(always)]
fn offset(field: Field) -> u64 {
    constant(&MACHINE.offsets[field as usize]).into()
}

/// Copies `size` bytes, at most the whole of `to`. Returns whether it could.
#[inline(always)]
pub fn copy<const N: usize>(to: &mut [u8; N], size: usize, from: u64) -> bool {
    // SAFETY: the size is within `to`, and the helper checks the source.
    unsafe {
        helper::bpf_probe_read_kernel(to.as_mut_ptr().cast(), size.min(N) as u32, from as *const c_void) == 0
    }
}

/// Copies a string and ends it with a zero. Returns the bytes written, or 0.
#[inline(always)]
pub fn copy_string<const N: usize>(to: &mut [u8; N], from: u64) -> u32 {
    // SAFETY: the size is that of `to`, and the helper checks the source.
    let copied =
        unsafe { helper::bpf_probe_read_kernel_str(to.as_mut_ptr().cast(), N as u32, from as *const c_void) };
    copied.max(0) as u32
}

/// Only for integers.
#[inline(always)]
fn read_at<T: Copy>(address: u64) -> T {
    let mut value = core::mem::MaybeUninit::<T>::uninit();
    // SAFETY: the helper fills `value` with the data or with zeros, and either is a valid integer.
    unsafe {
        helper::bpf_probe_read_kernel(
            value.as_mut_ptr().cast(),
            size_of::<T>() as u32,
            address as *const c_void,
        );
        value.assume_init()
    }
}

#[inline(always)]
fn read<T: Copy>(object: u64, field: Field) -> T {
    read_at(object + offset(field))
}

/// A pointer's address as a plain number. The verifier forbids arithmetic on the pointer itself.
#[inline(always)]
pub fn address_of<T>(pointer: *const T) -> u64 {
    read_at(&raw const pointer as u64)
}

/// A hook's argument, as a plain number.
#[inline(always)]
pub fn argument(context: *mut c_void, index: u64) -> u64 {
    read_at(context as u64 + index * 8)
}

#[inline(always)]
pub fn kprobe_argument(registers: *mut c_void) -> u64 {
    read(address_of(registers), Field::FirstArgument)
}

/// Nanoseconds since boot.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helper::bpf_ktime_get_boot_ns() }
}

/// Calls `step`, which captures nothing, until it returns false or `limit` times.
#[inline(always)]
pub fn repeat<S, F: Fn(&mut S) -> bool>(limit: u32, state: &mut S, _step: F) {
    extern "C" fn round<S, F: Fn(&mut S) -> bool>(_index: u64, state: &mut S) -> i64 {
        const { assert!(size_of::<F>() == 0) };
        // SAFETY: the closure has no bytes, and the caller has shown that one exists.
        let step: F = unsafe { core::mem::zeroed() };
        if step(state) { 0 } else { 1 }
    }
    // SAFETY: `round` has the signature that the helper calls, and `state` outlives the call.
    unsafe { helper::bpf_loop(limit, round::<S, F> as *mut c_void, core::ptr::from_mut(state).cast(), 0) };
}

/// Declares a kernel object by its address, with a method for each field that is read as it is.
macro_rules! object {
    ($name:ident { $($method:ident: $value:ty = $field:ident),* $(,)? }) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub u64);

        impl $name {
            $(#[inline(always)]
            pub fn $method(self) -> $value {
                read(self.0, Field::$field)
            })*
        }
    };
}

object!(Task {
    thread_id: u32 = TaskPid,
    process_id: u32 = TaskTgid,
    parent: Task = TaskParent,
    stack: u64 = TaskStack,
});
object!(Cgroup { level: u32 = CgroupLevel });
object!(File { mode: u32 = FileMode, flags: u32 = FileFlags, inode: Inode = FileInode });
object!(Inode { mode: u16 = InodeMode, device: u32 = InodeDevice });
object!(Dentry {
    parent: Dentry = DentryParent,
    inode: Inode = DentryInode,
    name: u64 = DentryName,
    name_length: u32 = DentryNameLength,
    file_system: FileSystem = DentrySuper,
});
object!(FileSystem { magic: u64 = SuperMagic, device: u32 = SuperDevice });
object!(Mount {
    root: Dentry = MountRoot,
    flags: u32 = MountFlags,
    parent: Mount = MountParent,
    point: Dentry = MountPoint,
    namespace: u64 = MountNamespace,
});
object!(Sock { cgroup: Cgroup = SockCgroup });

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes no arguments.
        Self(unsafe { helper::bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn cgroup(self) -> Cgroup {
        read(read(self.0, Field::TaskCgroups), Field::CssSetCgroup)
    }

    #[inline(always)]
    pub fn mount_namespace(self) -> u64 {
        read(read(self.0, Field::TaskNamespaces), Field::NamespacesMount)
    }

    #[inline(always)]
    pub fn is_main_thread(self) -> bool {
        self.thread_id() == self.process_id()
    }

    /// Whether every thread of its process has begun to exit.
    #[inline(always)]
    pub fn process_has_exited(self) -> bool {
        read::<u32>(read(self.0, Field::TaskSignal), Field::SignalLiveThreads) == 0
    }

    /// One of the first descriptors, for which every table has room.
    #[inline(always)]
    pub fn standard_stream(self, descriptor: u64) -> File {
        let table = read(read(self.0, Field::TaskFiles), Field::FilesTable);
        read_at(read::<u64>(table, Field::TableFiles) + descriptor * 8)
    }

    #[inline(always)]
    pub fn comm(self) -> u64 {
        self.0 + offset(Field::TaskComm)
    }

    #[inline(always)]
    pub fn describe(self, process: &mut Process) {
        process.pid = self.process_id();
        process.parent_pid = self.parent().process_id();
        process.uid = read(read(self.0, Field::TaskRealCred), Field::CredUid);
        copy(&mut process.comm, usize::MAX, self.comm());
    }
}

impl Cgroup {
    #[inline(always)]
    pub fn id(self) -> u64 {
        read(read(self.0, Field::CgroupNode), Field::KernfsId)
    }

    /// 0 past the cgroup's own level.
    #[inline(always)]
    pub fn ancestor_id(self, level: u32) -> u64 {
        if level > self.level() {
            return 0;
        }
        read_at::<Self>(self.0 + offset(Field::CgroupAncestors) + u64::from(level) * 8).id()
    }

    #[inline(always)]
    pub fn is_v2(self) -> bool {
        read::<u32>(read(self.0, Field::CgroupRoot), Field::CgroupRootHierarchy) == 0
    }
}

/// A file as one mount shows it.
#[derive(Clone, Copy)]
pub struct Path {
    pub mount: Mount,
    pub dentry: Dentry,
}

impl Path {
    /// Reads a `struct path`.
    #[inline(always)]
    pub fn at(address: u64) -> Self {
        Self {
            mount: Mount::containing(read(address, Field::PathMount)),
            dentry: read(address, Field::PathDentry),
        }
    }

    /// Another dentry of the same mount.
    #[inline(always)]
    pub fn beside(self, dentry: u64) -> Self {
        Self { mount: self.mount, dentry: Dentry(dentry) }
    }
}

impl File {
    #[inline(always)]
    pub fn path(self) -> Path {
        Path::at(self.0 + offset(Field::FilePath))
    }
}

impl Mount {
    #[inline(always)]
    pub fn containing(vfsmount: u64) -> Self {
        Self(vfsmount - offset(Field::MountPublicPart))
    }

    /// Pipes, memfds and the layers under an overlay lie on mounts that no process can name.
    #[inline(always)]
    pub fn is_internal(self) -> bool {
        const MNT_INTERNAL: u32 = 0x4000;
        const MNT_NS_INTERNAL: u64 = (-22_i64).cast_unsigned();
        self.namespace() == MNT_NS_INTERNAL || self.flags() & MNT_INTERNAL != 0
    }
}

impl FileSystem {
    #[inline(always)]
    pub fn type_name(self) -> u64 {
        read(read(self.0, Field::SuperType), Field::FileSystemName)
    }

    #[inline(always)]
    pub fn is_private_shared_memory(self) -> bool {
        const TMPFS_MAGIC: u64 = 0x0102_1994;
        self.magic() == TMPFS_MAGIC && self.device() != constant(&MACHINE.host_shared_memory)
    }
}

impl Sock {
    /// Also true if that cannot be read, as the host's network has the stricter rules.
    #[inline(always)]
    pub fn is_on_host_network(self) -> bool {
        let inode: u32 = read(read(self.0, Field::SockNamespace), Field::NetInode);
        inode == 0 || inode == constant(&MACHINE.host_network)
    }

    /// The kernel makes sockets for itself, in the cgroup of whoever made the namespace.
    #[inline(always)]
    pub fn belongs_to_kernel(self) -> bool {
        let socket: u64 = read(self.0, Field::SockSocket);
        socket != 0 && read::<u64>(socket, Field::SocketFile) == 0
    }
}
