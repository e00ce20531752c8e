//! The kernel's own sandboxes, set to do the same job as Paddock's policy.

use std::{fs, fs::File, io, os::fd::AsRawFd};

use paddock_tests::HOST;

use crate::stage::{PREFIXES, ROOT, SECRET, TOP};

/// Confines this process.
pub fn enter(contender: &str) -> io::Result<()> {
    match contender {
        "Landlock" => landlock(),
        "AppArmor" => fs::write("/proc/self/attr/apparmor/current", "changeprofile paddock-bench"),
        _ => Ok(()),
    }
}

/// Rules on writing only, as it cannot except a secret.
#[expect(unsafe_code, reason = "Landlock has only raw system calls")]
fn landlock() -> io::Result<()> {
    /// Writing, and making or removing each kind of file.
    const WRITES: u64 = 0x1ff2;
    const PATH_BENEATH: usize = 1;
    let root = File::open(ROOT)?;
    let rule = [&WRITES.to_ne_bytes()[..], &root.as_raw_fd().to_ne_bytes()].concat();
    // SAFETY: each pointer is to as many bytes as its call reads.
    let failed = unsafe {
        let rules = libc::syscall(libc::SYS_landlock_create_ruleset, &WRITES, size_of::<u64>(), 0_usize);
        rules < 0
            || libc::syscall(libc::SYS_landlock_add_rule, rules, PATH_BENEATH, rule.as_ptr(), 0_usize) < 0
            || libc::syscall(libc::SYS_landlock_restrict_self, rules, 0_usize) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Has the contender's rules in the kernel while `work` runs.
pub fn with_rules<T>(contender: &str, work: impl FnOnce() -> T) -> T {
    let profile = format!(
        "echo 'profile paddock-bench {{ /** rmix, {ROOT}/** w, deny {SECRET} rw, deny /{{root,home/*}}/.ssh/** rw, network, signal, }}' | apparmor_parser -K"
    );
    let (add, remove) = match contender {
        "AppArmor" => (format!("{profile} -r"), format!("{profile} -R")),
        "nftables" => (
            format!(
                "nft 'table inet bench {{ chain out {{ type filter hook output priority 0;
                    socket cgroupv2 level 2 \"{}/sandboxes\" ip daddr != {{ {} }} drop; }}; }}'",
                &TOP[1..],
                PREFIXES.join(", ")
            ),
            "nft delete table inet bench".to_owned(),
        ),
        _ => Default::default(),
    };
    HOST.sh(&add);
    let outcome = work();
    HOST.sh(&remove);
    outcome
}
