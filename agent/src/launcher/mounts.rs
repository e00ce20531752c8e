//! The sandbox's mount namespace: the host's files, with its own `/tmp` and `/dev/shm`, and the
//! granted folders within the user's reach. The mounts end with the last process in it.

use std::{
    ffi::{CStr, CString},
    fs::{self, File, Permissions},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{MetadataExt, PermissionsExt},
    },
    panic,
    path::Path,
    thread,
};

use agent_common::files::CLEAN_COPY_MODE;
use agent_sys::{self, FileError, OnFile};
use anyhow::{Context, Result};
use rustix::{
    fs::{Access, CWD, Mode, OFlags, ResolveFlags, StatVfsMountFlags, fstatvfs, openat2},
    mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags},
};

use super::{
    copies::CleanCopy,
    grants::{Grants, Need},
    home::OwnHome,
    owners, say,
    user::User,
};

const BYTES_PER_INODE: u64 = 4096;

/// What the sandbox sees in place of the host's files.
pub struct Layout {
    pub grants: Grants,
    pub own_home: OwnHome,
    pub copies: Vec<CleanCopy>,
}

pub struct View {
    pub namespace: OwnedFd,
    pub current: OwnedFd,
    /// Whether the user makes files in another's name somewhere.
    pub maps_owners: bool,
}

/// A thread does it, so that the launcher itself keeps the host's view. `/tmp` holds `tmpfs_bytes`, and `/dev/shm` half as many.
pub fn build(layout: &Layout, user: &User, tmpfs_bytes: u64) -> Result<View> {
    let built = thread::scope(|scope| scope.spawn(|| build_here(layout, user, tmpfs_bytes)).join());
    built.unwrap_or_else(|cause| panic::resume_unwind(cause))
}

fn build_here(Layout { grants, own_home, copies }: &Layout, user: &User, tmpfs_bytes: u64) -> Result<View> {
    const NAMESPACE: &str = "/proc/thread-self/ns/mnt";
    agent_sys::enter_mount_namespace().context("cannot make a mount namespace")?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .on_file("keep new mounts from the host's", "/")?;
    rustix::process::umask(Mode::WGRP | Mode::WOTH);

    // Before anything hides them.
    let sources = grants.folders.keys().map(|path| open(path)).collect::<Result<Vec<_>, _>>()?;
    let uncovered_current = open(&grants.current)?;
    for (folder, bytes) in grants.scratch.iter().zip([tmpfs_bytes, tmpfs_bytes / 2]) {
        // An empty file takes the kernel's memory too.
        cover(
            folder,
            &CString::new(format!("mode=1777,size={bytes},nr_inodes={}", bytes / BYTES_PER_INODE))?,
        )?;
    }
    own_home.create(user)?;

    let mut maps_owners = false;
    for ((path, &need), source) in grants.folders.iter().zip(&sources) {
        maps_owners |= bring_in(path, source, need, user)?;
    }
    for CleanCopy { file, text } in copies.iter().filter(|copy| copy.file.is_file()) {
        let copy = own_home.path.join(".replacement");
        let mode = Permissions::from_mode(CLEAN_COPY_MODE.into());
        fs::write(&copy, text).and_then(|()| fs::set_permissions(&copy, mode)).on_file("write", &copy)?;
        mount::mount_bind(&copy, file).on_file("mount a copy on", file)?;
        fs::remove_file(&copy).on_file("remove", &copy)?;
    }
    Ok(View {
        namespace: File::open(NAMESPACE).on_file("open", NAMESPACE)?.into(),
        // One that is not lent may lie under a cover by now.
        current: open(&grants.current).unwrap_or(uncovered_current).into(),
        maps_owners,
    })
}

/// Returns whether it had to map the owner.
fn bring_in(path: &Path, source: &File, need: Need, user: &User) -> Result<bool> {
    let found = source.metadata().on_file("look at", path)?;
    let is_usable = |folder: &File| match need {
        Need::Read if found.is_dir() => user.may(Access::READ_OK, folder.as_fd()),
        Need::Write if found.is_dir() => user.may(Access::WRITE_OK, folder.as_fd()),
        _ => true,
    };
    clear_the_way(path, found.is_dir(), user)?;
    let point = open(path)?;
    let seen = point.metadata().on_file("look at", path)?;
    // A folder above it may be lent only for reading.
    let has_lost_writing = need == Need::Write && is_read_only(&point) && !is_read_only(source);
    let is_in_sight = (seen.dev(), seen.ino()) == (found.dev(), found.ino()) && !has_lost_writing;
    // A needless mount would make renames across its edge fail.
    if is_in_sight && is_usable(&point) {
        return Ok(false);
    }

    let whole = OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE;
    let copy = mount::open_tree(
        source,
        "",
        whole | OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    );
    let copy = File::from(copy.on_file("copy the mount of", path)?);
    let mapping = (!is_usable(&copy)).then(|| owners::lend(copy.as_fd(), &found, user));
    if !is_usable(&copy) {
        let (what, name) = (if need == Need::Write { "writable" } else { "readable" }, &user.name);
        let cause = match &mapping {
            Some(Err(error)) => {
                format!("its owner cannot be mapped here: {error}; chown it, or choose its owner with --user")
            }
            _ => "its mode or its mount forbids that even to its owner".to_owned(),
        };
        say(format_args!("{path:?} is not {what} for {name}, as {cause}"));
    }
    let is_mapped = matches!(mapping, Some(Ok(())));
    if is_mapped && need == Need::Read {
        agent_sys::make_read_only(copy.as_fd()).on_file("make a read-only mount of", path)?;
    }
    if is_mapped || !is_in_sight {
        let by_descriptors =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        mount::move_mount(&copy, "", &point, "", by_descriptors).on_file("mount", path)?;
    }
    Ok(is_mapped)
}

fn is_read_only(place: &File) -> bool {
    fstatvfs(place).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// Puts an empty folder over any on the way that the user cannot enter, which hides nothing that it
/// could see. Then makes the names that a cover took away.
fn clear_the_way(path: &Path, is_folder: bool, user: &User) -> Result<(), FileError> {
    let way: Vec<_> = path.ancestors().collect();
    for &step in way.iter().rev().skip(1) {
        if fs::symlink_metadata(step).is_err() {
            let made = if step != path || is_folder {
                fs::create_dir(step)
            } else {
                File::create_new(step).map(drop)
            };
            made.on_file("make a place for", step)?;
        } else if step != path && !user.may(Access::EXEC_OK, open(step)?.as_fd()) {
            cover(step, c"mode=755")?;
        }
    }
    Ok(())
}

fn cover(folder: &Path, options: &CStr) -> Result<(), FileError> {
    mount::mount("tmpfs", folder, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, options)
        .on_file("mount a tmpfs on", folder)
}

/// The paths are real ones, so a symlink was put there since, perhaps by another sandbox.
fn open(path: &Path) -> Result<File, FileError> {
    let opened = openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    opened.map(File::from).on_file("open", path)
}
