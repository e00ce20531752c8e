//! The hooks on files. They are the `path_*` ones, which overlayfs does not call again for its layers.

use agent_common::{
    files::{Access, HARMLESS_DEVICES, KERNEL_FILE_SYSTEMS, PSEUDO_TERMINAL_MAJOR},
    hook::Hook,
    rule::{Fixed, Verdict},
    sandbox::Settings,
    violation::Kind,
};
use aya_ebpf::{EbpfContext, macros::lsm, programs::LsmContext};

use crate::{
    kernel::{Dentry, File, FileSystem, Inode, Mount, Path, Task, argument},
    names,
    report::{EACCES, FileAccess, Target, TwoNames},
    sandbox::Sandbox,
};

const FMODE_WRITE: u32 = 1 << 1;
/// `path_mknod` has just judged the name.
const FMODE_CREATED: u32 = 1 << 20;
/// The kernel opens it for itself, as overlayfs does after the outer open was judged.
const FMODE_NOACCOUNT: u32 = 1 << 29;
const O_TRUNC: u32 = 0o1000;

const S_IFMT: u16 = 0o170_000;
const S_IFREG: u16 = 0o100_000;
const S_IFBLK: u16 = 0o060_000;
const S_IFCHR: u16 = 0o020_000;

const DEVICE_NODE: Verdict = Verdict::refuse(Kind::FileOther, Fixed::DeviceNode.id());

#[lsm(hook = "file_open")]
fn file_open(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let file = File(argument(context.as_ptr(), 0));
    let (mode, inode, path) = (file.mode(), file.inode(), file.path());
    if mode & (FMODE_CREATED | FMODE_NOACCOUNT) != 0 || path.mount.is_internal() {
        return 0;
    }
    let writes = mode & FMODE_WRITE != 0 || file.flags() & O_TRUNC != 0;
    let access = if writes { Access::Write } else { Access::Read };
    let verdict = match inode.mode() & S_IFMT {
        // Reading a disk reads every secret on it.
        S_IFBLK => DEVICE_NODE,
        S_IFCHR if is_harmless_device(inode.device()) => return 0,
        _ => judge(&sandbox, &path, access),
    };
    if verdict.allows() || (mode & FMODE_WRITE != 0 && !verdict.is(Kind::Secret) && is_own_output(inode)) {
        return 0;
    }
    refuse(&sandbox, Hook::Open, verdict, &FileAccess(&path, access))
}

#[lsm(hook = "path_mknod")]
fn path_mknod(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let path = entry(&context, 0, 1);
    let is_device = matches!(argument(context.as_ptr(), 2) as u16 & S_IFMT, S_IFBLK | S_IFCHR);
    let verdict = if is_device { DEVICE_NODE } else { judge(&sandbox, &path, Access::Write) };
    refuse(&sandbox, Hook::Create, verdict, &FileAccess(&path, Access::Write))
}

#[lsm(hook = "path_mkdir")]
fn path_mkdir(context: LsmContext) -> i32 {
    check_entry(&context, Hook::Mkdir, Access::Write)
}

#[lsm(hook = "path_symlink")]
fn path_symlink(context: LsmContext) -> i32 {
    check_entry(&context, Hook::Symlink, Access::Replace)
}

#[lsm(hook = "path_unlink")]
fn path_unlink(context: LsmContext) -> i32 {
    check_entry(&context, Hook::Unlink, Access::Write)
}

#[lsm(hook = "path_rmdir")]
fn path_rmdir(context: LsmContext) -> i32 {
    check_entry(&context, Hook::Rmdir, Access::Write)
}

/// A second name is a second way to write the file, so the old one must be writable too.
#[lsm(hook = "path_link")]
fn path_link(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    // A link across mounts fails before the hook, so one mount serves for both names.
    check_both(&sandbox, Hook::Link, &entry(&context, 1, 0), &entry(&context, 1, 2))
}

/// Both names are judged alike, which also covers `RENAME_EXCHANGE`.
#[lsm(hook = "path_rename")]
fn path_rename(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    check_both(&sandbox, Hook::Rename, &entry(&context, 0, 1), &entry(&context, 2, 3))
}

#[lsm(hook = "path_truncate")]
fn path_truncate(context: LsmContext) -> i32 {
    /// No kernel's stack is larger.
    const STACK_BYTES: u64 = 1 << 16;
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let address = argument(context.as_ptr(), 0);
    // Older kernels also come here for an open file, which `file_open` has judged or the sandbox
    // was given. Its path lies inside the `struct file`, whereas truncate(2) has it on the stack.
    let stack = Task::current().stack();
    if stack != 0 && address.wrapping_sub(stack) >= STACK_BYTES {
        return 0;
    }
    check(&sandbox, Hook::Truncate, &Path::at(address), Access::Write)
}

/// The dentry in one argument, on the mount of the folder in another.
#[inline(always)]
fn entry(context: &LsmContext, folder: u64, dentry: u64) -> Path {
    Path::at(argument(context.as_ptr(), folder)).beside(argument(context.as_ptr(), dentry))
}

#[inline(always)]
fn check_entry(context: &LsmContext, hook: Hook, access: Access) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    check(&sandbox, hook, &entry(context, 0, 1), access)
}

#[inline(always)]
fn check(sandbox: &Sandbox, hook: Hook, path: &Path, access: Access) -> i32 {
    refuse(sandbox, hook, judge(sandbox, path, access), &FileAccess(path, access))
}

#[inline(always)]
fn check_both(sandbox: &Sandbox, hook: Hook, old: &Path, new: &Path) -> i32 {
    // No names lie below a regular file, so moving one cannot change what they mean.
    let is_regular = |inode: Inode| inode.mode() & S_IFMT == S_IFREG;
    let replaced = new.dentry.inode();
    let only_files = is_regular(old.dentry.inode()) && (replaced.0 == 0 || is_regular(replaced));
    let access = if only_files { Access::Write } else { Access::Replace };
    let mut verdict = judge(sandbox, old, access);
    let new_is_refused = verdict.allows();
    if new_is_refused {
        verdict = judge(sandbox, new, access);
    }
    refuse(sandbox, hook, verdict, &TwoNames { old, new, new_is_refused })
}

#[inline(always)]
fn refuse(sandbox: &Sandbox, hook: Hook, verdict: Verdict, target: &impl Target) -> i32 {
    if !verdict.allows() && sandbox.refuses(Settings::AUDIT_FILES, hook, verdict, target) {
        EACCES
    } else {
        0
    }
}

#[inline(always)]
fn judge(sandbox: &Sandbox, path: &Path, access: Access) -> Verdict {
    let verdict = names::judge(sandbox, path, access);
    if access == Access::Read {
        verdict
    } else {
        Verdict::from_bits(refine_write(path.mount.0, path.dentry.0, verdict.bits()))
    }
}

verified_once! {
    /// Adds what a name alone does not tell.
    fn refine_write(; mount: u64, dentry: u64, by_name: u32) -> u32 {
        let (dentry, by_name) = (Dentry(dentry), Verdict::from_bits(by_name));
        let file_system = dentry.file_system();
        let verdict = if Mount(mount).is_internal() {
            Verdict::allow(by_name.rule())
        } else if is_kernel_control(file_system) {
            Verdict::refuse(Kind::FileOther, Fixed::KernelFileSystem.id())
        } else if by_name.rule() == Fixed::OwnSharedMemory.id() && !file_system.is_private_shared_memory() {
            Verdict::refuse(Kind::OutsideRoots, Fixed::HostSharedMemory.id())
        } else if by_name.is(Kind::OutsideRoots) && is_bytecode_cache(dentry) {
            Verdict::refuse(Kind::BytecodeCache, by_name.rule())
        } else {
            by_name
        };
        verdict.bits()
    }
}

#[inline(always)]
fn is_kernel_control(file_system: FileSystem) -> bool {
    let magic = file_system.magic();
    KERNEL_FILE_SYSTEMS.iter().any(|&(_, known)| magic == known)
}

#[inline(always)]
fn is_bytecode_cache(dentry: Dentry) -> bool {
    names::is_named(dentry, b"__pycache__") || names::is_named(dentry.parent(), b"__pycache__")
}

#[inline(always)]
fn is_harmless_device(device: u32) -> bool {
    const MINOR_BITS: u32 = 20;
    device >> MINOR_BITS == PSEUDO_TERMINAL_MAJOR
        || HARMLESS_DEVICES.iter().any(|&(_, major, minor)| device == major << MINOR_BITS | minor)
}

/// `>/dev/stdout` opens anew a file that the process can already write.
#[inline(always)]
fn is_own_output(inode: Inode) -> bool {
    let writes_to = |stream: File| stream.inode() == inode && stream.mode() & FMODE_WRITE != 0;
    writes_to(Task::current().standard_stream(1)) || writes_to(Task::current().standard_stream(2))
}
