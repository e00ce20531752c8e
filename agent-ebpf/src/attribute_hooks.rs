//! The hooks on files' attributes. A change of one counts as a write.

use agent_common::{
    files::Access,
    hook::Hook,
    ioctls::{self, Effect},
    rule::{Fixed, Verdict},
    violation::Kind,
};
use aya_ebpf::{
    EbpfContext,
    macros::{fentry, lsm},
    programs::{FEntryContext, LsmContext},
};

use crate::{
    kernel::{self, Dentry, File, Mount, Path, S_IFCHR, S_IFDIR, S_IFREG, Task, argument},
    maps::{CLAIMED_MOUNTS, Shared},
    privileges,
    report::{FileAccess, Number},
    sandbox::Sandbox,
    verdicts::{NAMELESS, check, refuse},
};

#[lsm(hook = "path_chmod")]
fn path_chmod(context: LsmContext) -> i32 {
    check_path(&context, Hook::Chmod)
}

#[lsm(hook = "path_chown")]
fn path_chown(context: LsmContext) -> i32 {
    check_path(&context, Hook::Chown)
}

#[inline(always)]
fn check_path(context: &LsmContext, hook: Hook) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    check(&sandbox, hook, Path::at(argument(context.as_ptr(), 0)), Access::Write)
}

#[lsm(hook = "inode_setattr")]
fn inode_setattr(context: LsmContext) -> i32 {
    /// `ATTR_TIMES_SET` and `ATTR_TOUCH`. Every other change has passed a hook that has its path.
    const TIMES: u32 = 1 << 16 | 1 << 17;
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let dentry = kernel::setattr_dentry_argument();
    if kernel::changed_attributes(argument(context.as_ptr(), dentry + 1)) & TIMES == 0 {
        return 0;
    }
    check_dentry(&sandbox, Hook::SetTimes, Dentry(argument(context.as_ptr(), dentry)))
}

#[lsm(hook = "inode_setxattr")]
fn inode_setxattr(context: LsmContext) -> i32 {
    check_argument(&context, Hook::SetXattr, 1)
}

#[lsm(hook = "inode_removexattr")]
fn inode_removexattr(context: LsmContext) -> i32 {
    check_argument(&context, Hook::RemoveXattr, 1)
}

#[lsm(hook = "inode_set_acl")]
fn inode_set_acl(context: LsmContext) -> i32 {
    check_argument(&context, Hook::SetAcl, 1)
}

#[lsm(hook = "inode_remove_acl")]
fn inode_remove_acl(context: LsmContext) -> i32 {
    check_argument(&context, Hook::RemoveAcl, 1)
}

#[lsm(hook = "inode_file_setattr")]
fn inode_file_setattr(context: LsmContext) -> i32 {
    check_argument(&context, Hook::SetFlags, 0)
}

#[inline(always)]
fn check_argument(context: &LsmContext, hook: Hook, dentry: u64) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    check_dentry(&sandbox, hook, Dentry(argument(context.as_ptr(), dentry)))
}

/// These hooks get no mount, and a name needs one. Each route to them first claims its mount for writing.
#[inline(always)]
fn check_dentry(sandbox: &Sandbox, hook: Hook, dentry: Dentry) -> i32 {
    let task = Task::current();
    if task.acts_for_file_system() {
        return 0;
    }
    // SAFETY: the value is one word, read at once.
    let mount = Mount(unsafe { CLAIMED_MOUNTS.get(task.thread_id()) }.copied().unwrap_or(0));
    let path = Path { mount, dentry };
    // If the claim was missed, the one on record is an earlier call's.
    if mount.root().file_system() != dentry.file_system() {
        return refuse(sandbox, hook, NAMELESS, &FileAccess(&path, Access::Write));
    }
    check(sandbox, hook, path, Access::Write)
}

#[fentry(function = "mnt_want_write")]
fn mount_claimed(context: FEntryContext) -> i32 {
    note_claim(Hook::MountClaimed, || Mount::containing(argument(context.as_ptr(), 0)))
}

#[fentry(function = "mnt_want_write_file")]
fn file_claimed(context: FEntryContext) -> i32 {
    note_claim(Hook::FileClaimed, || File(argument(context.as_ptr(), 0)).path().mount)
}

#[inline(always)]
fn note_claim(hook: Hook, mount: impl FnOnce() -> Mount) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let mount = mount();
    // A layer shares its file system with named files, which must not pass for internal ones.
    if mount.is_layer() {
        return 0;
    }
    let thread = Task::current().thread_id();
    // Every open for writing comes here, and an insertion costs several times as much.
    match Shared::in_lru(&CLAIMED_MOUNTS, &thread) {
        Some(claimed) => claimed.set(mount.0),
        None if CLAIMED_MOUNTS.insert(thread, mount.0, 0).is_ok() => {}
        None => return 0,
    }
    sandbox.proves(hook);
    0
}

#[lsm(hook = "file_ioctl")]
fn file_ioctl(context: LsmContext) -> i32 {
    check_ioctl(&context, Hook::Ioctl)
}

#[lsm(hook = "file_ioctl_compat")]
fn file_ioctl_compat(context: LsmContext) -> i32 {
    check_ioctl(&context, Hook::Ioctl32)
}

#[inline(always)]
fn check_ioctl(context: &LsmContext, hook: Hook) -> i32 {
    let command: u32 = context.arg(1);
    let effect = ioctls::effect(command);
    if effect == Effect::Harmless {
        return 0;
    }
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let file = File(argument(context.as_ptr(), 0));
    if effect == Effect::AsksForSignals && file.inode().kind() != S_IFCHR {
        return 0;
    }
    if matches!(effect, Effect::Types | Effect::DirectsSignals | Effect::AsksForSignals) {
        let rule = if effect == Effect::Types { Fixed::TerminalInput } else { Fixed::SignalOwner };
        return privileges::refuse(
            &sandbox,
            hook,
            Verdict::refuse(Kind::Escape, rule.id()),
            &Number(command.into()),
        );
    }
    // Devices were judged when they were opened, and the rest have no attributes on any disk.
    let path = file.path();
    if !matches!(file.inode().kind(), S_IFREG | S_IFDIR)
        || path.mount.is_internal()
        || path.dentry.file_system().is_proc()
    {
        return 0;
    }
    if effect == Effect::ChangesAttributes {
        return check(&sandbox, hook, path, Access::Write);
    }
    // Even under a root: one may snapshot a secret into it, or shut the whole file system down.
    refuse(
        &sandbox,
        hook,
        Verdict::refuse(Kind::FileOther, Fixed::UnknownIoctl.id()),
        &FileAccess(&path, Access::Write),
    )
}
