//! Builds the sandbox's mount namespace: the host's files, a private `/tmp` and `/dev/shm`, and the granted directories
//! made accessible to the user. The mounts disappear with the last process in it.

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
    idmap,
    installs::Installs,
    notice,
    user::User,
};

const BYTES_PER_INODE: u64 = 4096;

/// What the sandbox sees in place of the host's files.
pub struct Layout {
    pub grants: Grants,
    pub own_home: OwnHome,
    pub copies: Vec<CleanCopy>,
    pub installs: Installs,
}

pub struct View {
    pub namespace: OwnedFd,
    pub current: OwnedFd,
    /// Whether any mount is idmapped, so that files which the user creates there belong to someone else.
    pub has_idmapped_mount: bool,
}

/// Builds the namespace on another thread, so that the launcher stays in the host's. `/tmp` holds `tmpfs_bytes`, and
/// `/dev/shm` half as many.
pub fn build(layout: &Layout, user: &User, tmpfs_bytes: u64) -> Result<View> {
    let built = thread::scope(|scope| scope.spawn(|| build_on_this_thread(layout, user, tmpfs_bytes)).join());
    built.unwrap_or_else(|cause| panic::resume_unwind(cause))
}

fn build_on_this_thread(
    Layout { grants, own_home, copies, installs }: &Layout,
    user: &User,
    tmpfs_bytes: u64,
) -> Result<View> {
    const NAMESPACE: &str = "/proc/thread-self/ns/mnt";
    agent_sys::enter_mount_namespace().context("cannot create a mount namespace")?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .on_file("stop mount propagation to the host at", "/")?;
    rustix::process::umask(Mode::WGRP | Mode::WOTH);

    installs.mount();
    // Open these before a new mount hides them.
    let sources = grants.directories.keys().map(|path| open(path)).collect::<Result<Vec<_>, _>>()?;
    let uncovered_current = open(&grants.current)?;
    for (directory, bytes) in grants.scratch.iter().zip([tmpfs_bytes, tmpfs_bytes / 2]) {
        // Inodes are limited too, as even an empty file uses kernel memory.
        mount_tmpfs(
            directory,
            &CString::new(format!("mode=1777,size={bytes},nr_inodes={}", bytes / BYTES_PER_INODE))?,
        )?;
    }
    own_home.create(user)?;

    let mut has_idmapped_mount = false;
    for ((path, &need), source) in grants.directories.iter().zip(&sources) {
        has_idmapped_mount |= expose(path, source, need, user)?;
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
        // If it was not mounted into the sandbox, a tmpfs may hide it by now.
        current: open(&grants.current).unwrap_or(uncovered_current).into(),
        has_idmapped_mount,
    })
}

/// Makes `path` visible with the needed access. Returns whether that took an idmapped mount.
fn expose(path: &Path, source: &File, need: Need, user: &User) -> Result<bool> {
    let found = source.metadata().on_file("stat", path)?;
    let is_usable = |directory: &File| match need {
        Need::Read if found.is_dir() => user.may(Access::READ_OK, directory.as_fd()),
        Need::Write if found.is_dir() => user.may(Access::WRITE_OK, directory.as_fd()),
        _ => true,
    };
    prepare_mount_point(path, found.is_dir(), user)?;
    let point = open(path)?;
    let seen = point.metadata().on_file("stat", path)?;
    // An ancestor may have a read-only idmapped mount.
    let has_lost_write_access = need == Need::Write && is_read_only(&point) && !is_read_only(source);
    let is_visible = (seen.dev(), seen.ino()) == (found.dev(), found.ino()) && !has_lost_write_access;
    // An unnecessary mount would make renames across its boundary fail with EXDEV.
    if is_visible && is_usable(&point) {
        return Ok(false);
    }

    let recursive = OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE;
    let copy = mount::open_tree(
        source,
        "",
        recursive | OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    );
    let copy = File::from(copy.on_file("copy the mount of", path)?);
    let mapping = (!is_usable(&copy)).then(|| idmap::apply(copy.as_fd(), &found, user));
    if !is_usable(&copy) {
        let (what, name) = (if need == Need::Write { "writable" } else { "readable" }, &user.name);
        let cause = match &mapping {
            Some(Err(error)) => {
                format!("its owner cannot be mapped here: {error}; chown it, or choose its owner with --user")
            }
            _ => "its mode or its mount forbids that even to its owner".to_owned(),
        };
        notice(format_args!("{path:?} is not {what} for {name}, as {cause}"));
    }
    let is_mapped = matches!(mapping, Some(Ok(())));
    if is_mapped && need == Need::Read {
        agent_sys::make_read_only(copy.as_fd()).on_file("create a read-only mount of", path)?;
    }
    if is_mapped || !is_visible {
        let by_descriptors =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        mount::move_mount(&copy, "", &point, "", by_descriptors).on_file("mount", path)?;
    }
    Ok(is_mapped)
}

fn is_read_only(place: &File) -> bool {
    fstatvfs(place).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// Mounts an empty tmpfs over each ancestor that the user cannot enter, which hides nothing that the user could see.
/// Then creates the path components that a tmpfs has hidden.
fn prepare_mount_point(path: &Path, is_directory: bool, user: &User) -> Result<(), FileError> {
    let ancestors: Vec<_> = path.ancestors().collect();
    for &step in ancestors.iter().rev().skip(1) {
        if fs::symlink_metadata(step).is_err() {
            let made = if step != path || is_directory {
                fs::create_dir(step)
            } else {
                File::create_new(step).map(drop)
            };
            made.on_file("create a mount point at", step)?;
        } else if step != path && !user.may(Access::EXEC_OK, open(step)?.as_fd()) {
            mount_tmpfs(step, c"mode=755")?;
        }
    }
    Ok(())
}

fn mount_tmpfs(directory: &Path, options: &CStr) -> Result<(), FileError> {
    mount::mount("tmpfs", directory, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, options)
        .on_file("mount a tmpfs on", directory)
}

/// Opens `path` without following symlinks. The paths are canonical, so any symlink is new, and perhaps another
/// sandbox's.
fn open(path: &Path) -> Result<File, FileError> {
    let opened = openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    opened.map(File::from).on_file("open", path)
}
