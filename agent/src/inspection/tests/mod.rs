//! The fixture: a fake host in a temporary directory, with one sandbox that starts out safely configured.

mod declared;
mod environment;
mod layer;
mod mounts;
mod processes;

use std::{
    fs,
    os::unix::{fs::symlink, net::UnixListener},
    path::PathBuf,
    time::Duration,
};

use agent_api::{Declared, Inspection, SandboxRef};
use tempfile::TempDir;

use super::{CHECKS, Host, Inspector, Subject};

const HOST_MOUNTS: &str = "21 20 0:21 / /run rw - tmpfs tmpfs rw\n\
                           20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
                           22 20 8:2 /homes /home rw - btrfs /dev/sda2 rw\n";
const READ_ONLY_ROOT: &str = "1 0 0:50 / / ro - overlay overlay rw\n";
const NAMESPACES: [&str; 6] = ["user", "pid", "net", "ipc", "uts", "mnt"];
const HOUR: Duration = Duration::from_secs(3600);
const UPTIME_IN_TICKS: u64 = 10 * 3600 * 100;

struct Fixture {
    directory: TempDir,
    subject: Subject,
}

impl Fixture {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let subject = Subject {
            sandbox: SandboxRef {
                labels: Default::default(),
                id: 7.into(),
                name: "/agents/a".into(),
                policy: "test".into(),
                container: None,
                pod: None,
            },
            cgroup_root: directory.path().join("cgroup"),
            pids: Vec::new(),
            declared: None,
            has_own_kernel: false,
            asks_for_layer: false,
        };
        let mut fixture = Self { directory, subject };
        fixture.write("proc/1/mountinfo", HOST_MOUNTS);
        for kind in NAMESPACES {
            fixture.link(&format!("proc/1/ns/{kind}"), "host");
        }
        fixture.link("proc/1/root", "../../host");
        fixture.link("host/var/run", "/run");
        for file in ["root/.netrc", "home/ann/.ssh/id", "home/ann/project/README"] {
            fixture.write(&format!("host/{file}"), "");
        }
        fixture.socket("host/run/docker.sock");
        fixture.write("cgroup/cgroup.controllers", "cpuset cpu memory\n");
        fixture.write("cgroup/agents/a/memory.max", "1048576\n");
        fixture.write("cgroup/agents/a/cpu.max", "50000 100000\n");
        fixture.start(100);
        fixture
    }

    fn start(&mut self, pid: u32) {
        self.subject.pids.push(pid);
        self.stat(pid, b"sh", "S", UPTIME_IN_TICKS);
        self.status(pid, 1000, 0, 2);
        self.write(&format!("proc/{pid}/cgroup"), "1:name=systemd:/\n0::/agents/a\n");
        self.write(&format!("proc/{pid}/environ"), "PATH=/bin\0");
        self.write(&format!("proc/{pid}/mountinfo"), READ_ONLY_ROOT);
        for kind in NAMESPACES {
            self.link(&format!("proc/{pid}/ns/{kind}"), if kind == "user" { "host" } else { "own" });
        }
    }

    fn stat(&self, pid: u32, name: &[u8], state: &str, started: u64) {
        let rest = format!(") {state} 1 1 1 0 -1 4194304 0 0 0 0 0 0 0 0 20 0 1 0 {started} 0 0\n");
        self.write(&format!("proc/{pid}/stat"), [b"9 (", name, rest.as_bytes()].concat());
    }

    fn status(&self, pid: u32, uid: u32, permitted: u64, seccomp: u8) {
        let text = format!("Uid:\t1000\t1000\t{uid}\t1000\nCapPrm:\t{permitted:016x}\nSeccomp:\t{seccomp}\n");
        self.write(&format!("proc/{pid}/status"), [b"Name:\t\xffUid: 0\n", text.as_bytes()].concat());
    }

    /// Returns the file's path, after creating its parent directories.
    fn path(&self, file: &str) -> PathBuf {
        let path = self.directory.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(file), contents).unwrap();
    }

    fn remove(&self, file: &str) {
        agent_sys::unless_missing(fs::remove_file(self.path(file))).unwrap();
    }

    fn link(&self, file: &str, target: &str) {
        self.remove(file);
        symlink(target, self.path(file)).unwrap();
    }

    fn socket(&self, file: &str) {
        UnixListener::bind(self.path(file)).unwrap();
    }

    fn inspect(&self) -> Inspection {
        let proc = self.path("proc");
        let host = Host::read(&proc, &self.path("host"), &["/srv/engine.sock".into()]);
        Inspector { proc, host, since_boot: 10 * HOUR, max_age: HOUR }.inspect(&self.subject)
    }

    /// Returns each finding as `check: items`, except `shared_kernel`, which nearly every sandbox gets.
    fn findings(&self) -> Vec<String> {
        let findings = self.inspect().findings.into_iter().filter(|finding| finding.check != "shared_kernel");
        findings
            .map(|found| format!("{}: {}", found.check, found.detail.split_once(": ").unwrap().1))
            .collect()
    }

    /// Asserts that every check ran, and found exactly this.
    #[track_caller]
    fn expect(&self, findings: &[&str]) {
        assert_eq!(self.findings(), findings);
        assert_eq!(self.inspect().unchecked, [""; 0]);
    }

    #[track_caller]
    fn expect_unchecked(&self, beginnings: &[&str]) {
        let unchecked = self.inspect().unchecked;
        assert_eq!(unchecked.len(), beginnings.len(), "{unchecked:?}");
        assert!(unchecked.iter().zip(beginnings).all(|(gap, start)| gap.starts_with(start)), "{unchecked:?}");
    }
}

#[test]
fn a_safe_sandbox_gets_only_the_shared_kernel_finding() {
    let inspection = Fixture::new().inspect();
    assert_eq!(inspection.findings.iter().map(|found| &found.check).collect::<Vec<_>>(), ["shared_kernel"]);
    assert!(inspection.unchecked.is_empty());
}

#[test]
fn the_worst_sandbox_fails_each_check_once_with_the_most_severe_first() {
    let mut fixture = Fixture::new();
    for pid in [101, 102] {
        fixture.start(pid);
        fixture.stat(pid, b"sh", "S", 0);
        fixture.status(pid, 0, u64::MAX, 0);
        fixture.link(&format!("proc/{pid}/ns/mnt"), "host");
        fixture.write(&format!("proc/{pid}/mountinfo"), HOST_MOUNTS);
        fixture.write(&format!("proc/{pid}/environ"), "GH_TOKEN=x\0ALL_PROXY=proxy.test\0");
    }
    fixture.remove("cgroup/agents/a/memory.max");
    fixture.remove("cgroup/agents/a/cpu.max");
    // One of its processes has a layer, and the others have none.
    fixture.write("proc/100/mountinfo", READ_ONLY_ROOT.replace("ro", "rw"));
    let mounts = vec![("/srv".to_owned(), "/app/current/data".to_owned())];
    (fixture.subject.asks_for_layer, fixture.subject.declared) =
        (true, Some(Declared { mounts, ..Declared::default() }));
    let findings = fixture.inspect().findings;
    assert_eq!(findings.iter().map(|found| (&*found.check, found.severity)).collect::<Vec<_>>(), CHECKS);
    assert!(CHECKS.is_sorted_by(|a, b| a.1 >= b.1));
}

#[test]
fn an_unreadable_host_is_reported_as_unchecked() {
    let fixture = Fixture::new();
    fixture.write("proc/100/mountinfo", format!("{READ_ONLY_ROOT}2 1 8:1 /root/.netrc /n rw - ext4 a rw\n"));
    fixture.remove("proc/1/root");
    assert_eq!(fixture.findings(), ["credentials_mounted: /root/.netrc as /n"]);
    fixture.remove("proc/1/ns/net");
    fixture.remove("proc/1/mountinfo");
    fixture.expect_unchecked(&["files of the host", "what it shares", "what it sees"]);
}
