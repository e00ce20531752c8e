//! Operations on file attributes.

use std::{
    fs::{self, File, FileTimes, Permissions},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{PermissionsExt, chown},
    },
    time::SystemTime,
};

use libc::AT_FDCWD;
use rustix::fs::{IFlags, XattrFlags, ioctl_setflags, removexattr, setxattr};

use crate::{
    c_string, call,
    compat::{
        self,
        Argument::{Number, PointerTo},
    },
};

const ACL: &str = "system.posix_acl_access";
const IOCTL_32: u32 = 54;
const FS_XFLAG_NODUMP: u64 = 0x80;

pub fn attempt(words: &[&str]) -> io::Result<()> {
    let mode = Permissions::from_mode(0o777);
    match *words {
        ["chmod", path] => fs::set_permissions(path, mode),
        ["fchmod", path] => File::open(path)?.set_permissions(mode),
        ["chown", path] => chown(path, Some(1234), None),
        ["touch", path] => call!(SYS_utimensat, AT_FDCWD, c_string(path), 0, 0).map(drop),
        ["touch-each", ref paths @ ..] => paths.iter().try_for_each(|path| attempt(&["touch", path])),
        ["futimens", path] => {
            File::open(path)?.set_times(FileTimes::new().set_modified(SystemTime::UNIX_EPOCH))
        }
        ["setxattr", path] => Ok(setxattr(path, "user.note", b"x", XattrFlags::empty())?),
        ["set-capability", path] => {
            // Version 2, and then the permitted and inheritable sets in two halves. It permits CAP_NET_RAW.
            let sets: [u32; 5] = [0x0200_0000, 1 << 13, 0, 0, 0];
            Ok(setxattr(
                path,
                "security.capability",
                sets.map(u32::to_le_bytes).as_flattened(),
                XattrFlags::empty(),
            )?)
        }
        ["removexattr", path] => Ok(removexattr(path, "user.note")?),
        ["set-acl", path] => {
            // The ACL's version, then a tag with its permissions and an id for each of: owner, one user, group, mask, others.
            let acl: [u32; 11] = [2, 0x6_0001, !0, 0x6_0002, 1234, 0x4_0004, !0, 0x6_0010, !0, 0x4_0020, !0];
            Ok(setxattr(path, ACL, acl.map(u32::to_le_bytes).as_flattened(), XattrFlags::empty())?)
        }
        ["remove-acl", path] => Ok(removexattr(path, ACL)?),
        ["set-flags", path] => {
            let file = File::open(path)?;
            Ok(ioctl_setflags(&file, rustix::fs::ioctl_getflags(&file)? | IFlags::NODUMP)?)
        }
        ["set-flags-32", path] => set_flags_as_32_bit_caller(&File::open(path)?),
        ["fssetxattr", path] => {
            let attributes = [FS_XFLAG_NODUMP, 0, 0, 0];
            call!(SYS_ioctl, File::open(path)?.as_raw_fd(), 0x401c_5820, attributes.as_ptr()).map(drop)
        }
        ["file-setattr", path] => {
            let attributes = [FS_XFLAG_NODUMP, 0, 0];
            call!(469, AT_FDCWD, c_string(path), attributes.as_ptr(), size_of_val(&attributes), 0).map(drop)
        }
        ["make-subvolume", directory] => {
            // An unused descriptor, and a name.
            let mut arguments = [0_u8; 4096];
            arguments[8] = b'v';
            call!(SYS_ioctl, File::open(directory)?.as_raw_fd(), 0x5000_940e, arguments.as_ptr()).map(drop)
        }
        _ => panic!("unknown operation: {words:?}"),
    }
}

fn set_flags_as_32_bit_caller(file: &File) -> io::Result<()> {
    let flags = (rustix::fs::ioctl_getflags(file)? | IFlags::NODUMP).bits();
    // 32-bit Arm programs get the descriptor through an exec.
    let inheritable = rustix::io::dup(file)?;
    compat::call(
        IOCTL_32,
        [Number(inheritable.as_raw_fd().cast_unsigned()), Number(0x4004_6602), PointerTo(flags)],
    )
}
