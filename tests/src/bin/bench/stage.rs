//! The files, addresses and policies that all contenders share. It runs in mount and network namespaces of its own.

use std::{
    fs,
    io::{Read, Write},
    net::TcpListener,
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use paddock_tests::{HOST, Place};

pub const TOP: &str = "/paddock-bench";
pub const ROOT: &str = "/paddock-bench/ws";
/// Five folders below the root, on tmpfs.
pub const DEEP: &str = "/paddock-bench/ws/a/b/c/d/e";
pub const SECRET: &str = "/paddock-bench/secret";
pub const OUTSIDE: &str = "/paddock-bench/outside";
/// For the workloads, on the disk.
pub const WORK: &str = "/var/tmp/paddock-bench";
pub const ALLOWED: &str = "10.9.0.1";
pub const REFUSED: &str = "10.9.0.2";
pub const PREFIXES: [&str; 5] =
    [ALLOWED, "192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "172.20.0.0/16"];

pub const SANDBOX: Place<'static> = Place::at("/paddock-bench/sandboxes/one");
pub const OUTSIDER: Place<'static> = Place::at("/paddock-bench/b/c/d");

pub struct Stage;

impl Stage {
    pub fn build() -> Self {
        HOST.sh(&format!("mkdir {TOP} {WORK}"));
        let stage = Self;
        HOST.sh(&format!(
            "mount -t tmpfs bench {TOP}; mount -t bpf bench /sys/fs/bpf; mkdir -p {DEEP}; echo x | tee {DEEP}/file {SECRET} {OUTSIDE}
            ip link set lo up; ip address add {ALLOWED} dev lo; ip address add {REFUSED} dev lo
            echo {ALLOWED} bench.test >{TOP}/hosts; mount --bind {TOP}/hosts /etc/hosts
            mkdir -p /sys/fs/cgroup{TOP}/sandboxes/one /sys/fs/cgroup{TOP}/b/c/d"
        ));
        let server = TcpListener::bind((ALLOWED, 8080)).expect("a port");
        thread::spawn(move || {
            for mut stream in server.incoming().flatten() {
                let _ = stream
                    .read(&mut [0; 4096])
                    .and_then(|_| stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"));
            }
        });
        stage
    }
}

/// The pins go with the mount namespace.
impl Drop for Stage {
    fn drop(&mut self) {
        HOST.run(&format!(
            "echo 1 >/sys/fs/cgroup{TOP}/cgroup.kill; sleep 2; find /sys/fs/cgroup{TOP} -depth -type d -delete
            rmdir /sys/fs/cgroup/paddock; umount -l {TOP}; rmdir {TOP}; rm -rf {WORK}"
        ));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rules {
    /// The default protections, and one more secret to prove them on.
    Plain,
    Recording,
    /// With a secret that is looked for in every folder.
    Floating,
    /// With one rule on a host's name.
    Named,
    AtLimits,
}

pub fn policy(rules: Rules) -> String {
    let (records, is_at_limits) = (rules == Rules::Recording, rules == Rules::AtLimits);
    let floating = if rules == Rules::Floating { ", '**/.env'" } else { "" };
    let many = |count: usize, item: &dyn Fn(usize) -> String| {
        String::from_iter((0..count).filter(|_| is_at_limits).map(item))
    };
    let paths = many(1020, &|index| format!(", /other/{index}/3/4/5/6/7/8/9/10/11/12/13/14/15/16"));
    let prefixes = many(4091, &|index| format!(", cidr: 10.{}.{}.0/24", 100 + index / 256, index % 256));
    let host = |index| format!(", host: name-{index}.test");
    let hosts = if rules == Rules::Named { host(0) } else { many(1024, &host) };
    format!(
        "version: 1\nname: bench\nmatch: [cgroup: {TOP}/sandboxes/*]
files: {{ write: [{ROOT}, {WORK}, /tmp{paths}], secret: [{SECRET}{floating}] }}
network: {{ allow: [cidr: {}{prefixes}{hosts}], resolvers: [] }}
process: {{ forksPerSecond: 1000000 }}
record: {{ processes: {records}, arguments: {records}, files: {records}, network: {records} }}",
        PREFIXES.join(", cidr: ")
    )
}

/// Nanoseconds for which any CPU has run anything.
fn busy() -> f64 {
    // The scheduler adds a task's time when it leaves the CPU.
    thread::sleep(Duration::from_millis(1));
    let table = fs::read_to_string("/proc/schedstat").expect("the kernel keeps schedstats");
    let cpus = table.lines().filter(|row| row.starts_with("cpu"));
    cpus.map(|row| row.split(' ').nth(7).and_then(|time| time.parse::<f64>().ok()).expect("a time")).sum()
}

/// What the whole machine spends on it, the daemon's later work included.
pub fn spent_on(work: impl FnOnce()) -> f64 {
    let settle = || {
        rustix::fs::sync();
        thread::sleep(Duration::from_secs(3));
        busy()
    };
    let before = settle();
    // git reads a file again if it was written in the same second as the index.
    let now = SystemTime::now().duration_since(UNIX_EPOCH).expect("a time");
    thread::sleep(Duration::from_nanos((1_010_000_000 - now.subsec_nanos()).into()));
    work();
    settle() - before
}
