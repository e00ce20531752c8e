//! Files, inodes, dentries and mounts.

use agent_common::layout::{ABSENT, Field};

use super::{
    memory::{MACHINE, constant, is_text, object, offset, read, read_at},
    namespaces::UserNamespace,
};

pub const FMODE_READ: u32 = 1;
pub const FMODE_WRITE: u32 = 1 << 1;
/// The kernel opens it for itself, as overlayfs does after the outer open was checked.
pub const FMODE_NOACCOUNT: u32 = 1 << 29;

pub const S_IFMT: u16 = 0o170_000;
pub const S_IFSOCK: u16 = 0o140_000;
pub const S_IFLNK: u16 = 0o120_000;
pub const S_IFREG: u16 = 0o100_000;
pub const S_IFBLK: u16 = 0o060_000;
pub const S_IFDIR: u16 = 0o040_000;
pub const S_IFCHR: u16 = 0o020_000;

const TMPFS_MAGIC: u64 = 0x0102_1994;
pub const PROC_MAGIC: u64 = 0x9fa0;
const OVERLAYFS_MAGIC: u64 = 0x794c_7630;
const DEVPTS_MAGIC: u64 = 0x1cd1;
const MQUEUE_MAGIC: u64 = 0x1980_0202;

const MNT_READONLY: u32 = 0x40;
const MNT_INTERNAL: u32 = 0x4000;
const MNT_NS_INTERNAL: MountNamespace = MountNamespace((-22_i64).cast_unsigned());

object!(File { mode: u32 = FileMode, flags: u32 = FileFlags, inode: Inode = FileInode });
object!(Inode {
    mode: u16 = InodeMode,
    owner: u32 = InodeOwner,
    links: u32 = InodeLinks,
    device: u32 = InodeDevice,
    size: u64 = InodeSize,
    number: u64 = InodeNumber
});
object!(Dentry {
    parent: Dentry = DentryParent,
    inode: Inode = DentryInode,
    name: u64 = DentryName,
    name_length: u32 = DentryNameLength,
    file_system: FileSystem = DentrySuper,
});
object!(FileSystem {
    magic: u64 = SuperMagic,
    device: u32 = SuperDevice,
    owner: UserNamespace = SuperUserNamespace
});
object!(Mount {
    root: Dentry = MountRoot,
    flags: u32 = MountFlags,
    parent: Mount = MountParent,
    point: Dentry = MountPoint,
    namespace: MountNamespace = MountNamespace,
});
object!(MountNamespace {
    root: Mount = MountNamespaceRoot,
    owner: UserNamespace = MountNamespaceOwner,
    id: u64 = MountNamespaceId,
});

impl Dentry {
    /// A value that identifies the dentry. Its address may be reused, but hardly with the same name hash,
    /// which covers the parent directory too.
    #[inline(always)]
    pub fn fingerprint(self) -> u64 {
        // A `struct qstr` has the hash right before the length.
        let hash: u32 = read_at(self.0 + offset(Field::DentryNameLength) - 4);
        self.0.rotate_left(32) ^ u64::from(hash)
    }
}

/// The bits of a `struct iattr` that say what is to change.
#[inline(always)]
pub fn changed_attributes(attributes: u64) -> u32 {
    read(attributes, Field::AttributesValid)
}

/// The text of a `struct qstr`.
#[inline(always)]
pub fn name_in(name: u64) -> u64 {
    read(name, Field::NameText)
}

/// A file as one mount shows it.
#[derive(Clone, Copy)]
#[repr(C)]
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
    pub fn with_dentry(self, dentry: u64) -> Self {
        Self { mount: self.mount, dentry: Dentry(dentry) }
    }
}

impl File {
    #[inline(always)]
    pub fn path(self) -> Path {
        Path::at(self.0 + offset(Field::FilePath))
    }

    /// The path that the process opened. A mapping of a file on overlayfs holds the layer's file instead.
    #[inline(always)]
    pub fn opened_path(self) -> Path {
        let is_backing =
            self.mode() & FMODE_NOACCOUNT != 0 && offset(Field::BackingFilePath) != ABSENT.into();
        Path::at(self.0 + if is_backing { offset(Field::BackingFilePath) } else { offset(Field::FilePath) })
    }

    /// The access that the open asks for. `O_TRUNC` counts as writing, and an open for neither reading nor
    /// writing as reading.
    #[inline(always)]
    pub fn wanted_mode(self) -> u32 {
        const O_TRUNC: u32 = 0o1000;
        let mode = self.mode() | if self.flags() & O_TRUNC != 0 { FMODE_WRITE } else { 0 };
        if mode & FMODE_WRITE == 0 { mode | FMODE_READ } else { mode }
    }
}

impl Inode {
    #[inline(always)]
    pub fn kind(self) -> u16 {
        self.mode() & S_IFMT
    }

    /// Whether it is setuid or setgid. Without the group's execute bit, the setgid bit grants nothing.
    #[inline(always)]
    pub fn is_set_id(self) -> bool {
        let mode = self.mode();
        mode & 0o4000 != 0 || mode & 0o2010 == 0o2010
    }
}

impl Mount {
    #[inline(always)]
    pub fn containing(vfsmount: u64) -> Self {
        Self(vfsmount - offset(Field::MountPublicPart))
    }

    /// Whether no path leads to it, as with the mounts of pipes, memfds and the layers under an overlay.
    #[inline(always)]
    pub fn is_internal(self) -> bool {
        self.visible_namespace().is_none()
    }

    /// Its mount namespace, or `None` if the mount is internal.
    #[inline(always)]
    pub fn visible_namespace(self) -> Option<MountNamespace> {
        Some(self.namespace())
            .filter(|&namespace| namespace != MNT_NS_INTERNAL && self.flags() & MNT_INTERNAL == 0)
    }

    #[inline(always)]
    pub fn is_read_only(self) -> bool {
        self.flags() & MNT_READONLY != 0
    }

    #[inline(always)]
    pub fn first_child(self) -> Self {
        self.child_at(read_at(self.0 + offset(Field::MountChildren)))
    }

    #[inline(always)]
    pub fn next_sibling(self) -> Self {
        self.parent().child_at(read_at(self.0 + offset(Field::MountSiblings)))
    }

    /// The child mount at a link of the circular list of children, or null at the list's end. It is not an
    /// `Option`, because the compiler may load the unset payload of a `None`, which the verifier of Linux 6.1
    /// refuses.
    #[inline(always)]
    fn child_at(self, link: u64) -> Self {
        Self(if link == self.0 + offset(Field::MountChildren) {
            0
        } else {
            link - offset(Field::MountSiblings)
        })
    }
}

impl FileSystem {
    #[inline(always)]
    pub fn is_proc(self) -> bool {
        self.magic() == PROC_MAGIC
    }

    #[inline(always)]
    pub fn is_tmpfs(self) -> bool {
        self.magic() == TMPFS_MAGIC
    }

    #[inline(always)]
    pub fn is_overlay(self) -> bool {
        self.magic() == OVERLAYFS_MAGIC
    }

    #[inline(always)]
    pub fn is_devpts(self) -> bool {
        self.magic() == DEVPTS_MAGIC
    }

    #[inline(always)]
    pub fn is_mqueue(self) -> bool {
        self.magic() == MQUEUE_MAGIC
    }

    /// Whether no process can mount it, as with those of pipes and memfds.
    #[inline(always)]
    pub fn is_internal(self) -> bool {
        const SB_NOUSER: u64 = 1 << 31;
        read::<u64>(self.0, Field::SuperFlags) & SB_NOUSER != 0
    }

    #[inline(always)]
    pub fn is_private_shared_memory(self) -> bool {
        self.is_tmpfs() && self.device() != constant(&MACHINE.host_shared_memory)
    }

    /// Whether it was created in a user namespace, and is of a type that a nested sandbox may mount.
    #[inline(always)]
    pub fn is_nested_scratch(self) -> bool {
        self.owner().is_nested()
            && matches!(self.magic(), TMPFS_MAGIC | PROC_MAGIC | DEVPTS_MAGIC | MQUEUE_MAGIC)
    }
}

#[inline(always)]
pub fn is_named<const N: usize>(dentry: Dentry, name: &[u8; N]) -> bool {
    dentry.name_length() as usize == N && is_text(dentry.name(), name)
}
