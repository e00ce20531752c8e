//! `act` attempts one operation with raw syscalls, and prints its errno, or 0. Ordinary tools retry and fall back,
//! which would obscure both the error and the number of violations.

#![expect(unsafe_code, reason = "the operations are raw syscalls")]

mod attributes;
mod balancer;
mod code;
mod compat;
mod datagrams;
mod escapes;
mod files;
mod many_sandboxes;
mod mounts;
mod netfilter;
mod network;
mod processes;
mod sockets;
mod terminals;

use std::{env, ffi::CString, fs, io, thread, time::Duration};

/// Makes a syscall. Its arguments are numbers, or pointers to values that outlive it.
macro_rules! call {
    ($name:ident $(, $argument:expr)*) => {
        $crate::system_call(libc::$name, &[$($argument as usize),*])
    };
    ($number:literal $(, $argument:expr)*) => {
        $crate::system_call($number, &[$($argument as usize),*])
    };
}
pub(crate) use call;

fn system_call(number: libc::c_long, arguments: &[usize]) -> io::Result<i64> {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: each caller passes the arguments that its syscall expects.
    let result = unsafe { libc::syscall(number, a, b, c, d, e, f) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Waits for a signal, or until this many seconds have passed.
fn pause(seconds: Option<i64>) -> io::Result<()> {
    let limit = seconds.map(|seconds| [seconds, 0]);
    call!(SYS_ppoll, 0, 0, limit.as_ref().map_or(std::ptr::null(), |limit| limit.as_ptr())).map(drop)
}

/// Enters the cgroup in `ACT_CGROUP`, if that is set. After the word `late`, the operation calls this itself, once it
/// has finished its preparation outside the sandbox.
fn enter() {
    if let Ok(cgroup) = env::var("ACT_CGROUP") {
        fs::write(format!("/sys/fs/cgroup{cgroup}/cgroup.procs"), "0").expect("the cgroup takes a process");
    }
}

/// Creates a user and a mount namespace, with a bind mount for each `from:at` in the comma-separated list.
fn enter_nested_namespaces(mounts: &str) -> io::Result<()> {
    call!(SYS_unshare, libc::CLONE_NEWUSER | libc::CLONE_NEWNS)?;
    for (file, line) in [("setgroups", "deny"), ("uid_map", "0 0 1"), ("gid_map", "0 0 1")] {
        fs::write(format!("/proc/self/{file}"), line)?;
    }
    mounts
        .split(',')
        .filter_map(|mount| mount.split_once(':'))
        .try_for_each(|(from, at)| mounts::attempt(&["bind", from, at]))
}

/// A C string that lasts as long as the process.
fn c_string(value: &str) -> *const libc::c_char {
    CString::new(value).expect("no zero byte").into_raw()
}

fn number<T: std::str::FromStr>(value: &str) -> T {
    value.parse().unwrap_or_else(|_| panic!("cannot parse {value}"))
}

fn errno(outcome: &io::Result<()>) -> i32 {
    outcome.as_ref().err().map_or(0, |error| error.raw_os_error().unwrap_or_else(|| panic!("{error}")))
}

fn attempt(words: &[&str]) -> io::Result<()> {
    match words {
        // Every outcome must equal the first.
        ["repeat", times, act @ ..] => {
            let first = attempt(act);
            (1..number::<u32>(times)).for_each(|_| assert_eq!(errno(&attempt(act)), errno(&first)));
            first
        }
        ["paced", act @ ..] => {
            thread::sleep(Duration::from_millis(2));
            attempt(act)
        }
        ["renamed", act @ ..] => {
            call!(SYS_prctl, libc::PR_SET_NAME, c_string("renamed")).and_then(|_| attempt(act))
        }
        // Any syscall whose arguments are all numbers.
        ["call", call, arguments @ ..] => {
            let arguments: Vec<_> = arguments.iter().map(|word| number::<isize>(word) as usize).collect();
            system_call(number(call), &arguments).map(drop)
        }
        ["call-32", call, first, second, third] => {
            let argument = |word: &&str| compat::Argument::Number(number::<i32>(word).cast_unsigned());
            compat::call(number(call), [first, second, third].map(argument))
        }
        // For use as a pod's first process.
        ["pause"] => pause(None),
        ["late", act @ ..] => attempt(act),
        ["nested", mounts, act @ ..] => enter_nested_namespaces(mounts).and_then(|()| attempt(act)),
        ["attribute", act @ ..] => attributes::attempt(act),
        ["code", act @ ..] => code::attempt(act),
        ["crowd", act @ ..] => many_sandboxes::attempt(act),
        ["escape", act @ ..] => escapes::attempt(act),
        ["mount", act @ ..] => mounts::attempt(act),
        ["socket", act @ ..] => sockets::attempt(act),
        ["terminal", act @ ..] => terminals::attempt(act),
        ["file", act @ ..] => files::attempt(act),
        ["net", act @ ..] => network::attempt(act),
        ["datagrams", act @ ..] => datagrams::attempt(act),
        ["netfilter", act @ ..] => netfilter::attempt(act),
        ["balancer", cgroup, pairs @ ..] => balancer::run(cgroup, pairs),
        ["serve", ports, addresses @ ..] => network::serve(ports, addresses),
        act => processes::attempt(act),
    }
}

fn main() {
    let words: Vec<String> = env::args().skip(1).collect();
    if words.first().is_none_or(|first| first != "late") {
        enter();
    }
    let outcome = attempt(&words.iter().map(String::as_str).collect::<Vec<_>>());
    println!("{}", errno(&outcome));
}
