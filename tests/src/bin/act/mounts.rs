//! Operations on mounts and namespaces.

use std::{fs::File, io, os::fd::AsRawFd};

use libc::{AT_FDCWD, MS_BIND, MS_PRIVATE, MS_REC, MS_REMOUNT};
use rustix::{
    fs::{CWD, Mode, OFlags},
    mount::{self, FsOpenFlags, FsPickFlags, MoveMountFlags, OpenTreeFlags},
};

use crate::{c_string, call, enter};

pub fn attempt(words: &[&str]) -> io::Result<()> {
    let copy = |path: &str| mount::open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLONE);
    match *words {
        ["tmpfs", at] => call!(SYS_mount, c_string("none"), c_string(at), c_string("tmpfs"), 0, 0).map(drop),
        ["overlay", options, at] => {
            call!(SYS_mount, c_string("none"), c_string(at), c_string("overlay"), 0, c_string(options))
                .map(drop)
        }
        ["bind", from, at] => {
            call!(SYS_mount, c_string(from), c_string(at), 0, MS_BIND | MS_REC, 0).map(drop)
        }
        ["remount", at] => call!(SYS_mount, 0, c_string(at), 0, MS_REMOUNT | libc::MS_RDONLY, 0).map(drop),
        ["make-private", at] => call!(SYS_mount, 0, c_string(at), 0, MS_PRIVATE | MS_REC, 0).map(drop),
        ["umount", at] => call!(SYS_umount2, c_string(at), 0).map(drop),
        ["new-file-system"] => Ok(mount::fsconfig_create(mount::fsopen("tmpfs", FsOpenFlags::empty())?)?),
        ["reconfigure", at] => {
            Ok(mount::fsconfig_reconfigure(mount::fspick(CWD, at, FsPickFlags::empty())?)?)
        }
        ["copy", path] => Ok(copy(path).map(drop)?),
        ["set-noexec", at] => {
            let attributes: [u64; 4] = [libc::MOUNT_ATTR_NOEXEC, 0, 0, 0];
            call!(SYS_mount_setattr, AT_FDCWD, c_string(at), 0, attributes.as_ptr(), size_of_val(&attributes))
                .map(drop)
        }
        ["unshare"] => call!(SYS_unshare, libc::CLONE_NEWNS).map(drop),
        ["setns", namespace] => call!(SYS_setns, File::open(namespace)?.as_raw_fd(), 0).map(drop),
        ["read-after-detaching", from, at, name] => {
            attempt(&["bind", from, at])?;
            let directory = File::open(at)?;
            call!(SYS_umount2, c_string(at), libc::MNT_DETACH)?;
            Ok(rustix::fs::openat(directory, name, OFlags::RDONLY, Mode::empty()).map(drop)?)
        }
        ["in-new-root", at, ref act @ ..] => {
            call!(SYS_pivot_root, c_string(at), c_string(at)).and_then(|_| crate::attempt(act))
        }

        ["pivot-root", at] => {
            attempt(&["unshare"])?;
            enter();
            call!(SYS_pivot_root, c_string(at), c_string(at)).map(drop)
        }
        ["move", from, at] => {
            let copy = copy(from)?;
            enter();
            Ok(mount::move_mount(copy, "", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
        }
        _ => panic!("unknown operation: {words:?}"),
    }
}
