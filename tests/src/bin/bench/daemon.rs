//! Measures the daemon's own CPU time and memory.

use std::{fs, process::Command, thread, time::Duration};

use paddock_tests::{Background, HOST};
use serde_json::Value;

use crate::{
    fixture::{ALLOWED, BASE, SANDBOX, Variant, WORK_DIR, cpu_time_of, policy},
    proxy::CERTIFICATE,
};

const MIB: f64 = 1_048_576.0;

pub struct Daemon(Background);

impl Daemon {
    /// Starts the daemon, and also returns the CPU time that it used to become ready.
    pub fn start(policy: &str) -> (Self, f64) {
        fs::write(format!("{BASE}/policy.yaml"), policy).expect("a file");
        let mut process = HOST.spawn(&format!(
            "SSL_CERT_FILE={CERTIFICATE} exec paddock daemon --no-watch --policy {BASE}/policy.yaml --state-dir {WORK_DIR}/state"
        ));
        process.wait_for("ready: every control");
        let daemon = Self(process);
        let startup = daemon.cpu_time();
        (daemon, startup)
    }

    /// Reloads with `policy` and returns the cost. It waits for the daemon's deferred work, so no other
    /// figure includes that.
    pub fn apply(&self, policy: &str) -> f64 {
        fs::write(format!("{BASE}/policy.yaml"), policy).expect("a file");
        cpu_time_of(|| drop(HOST.sh("paddock reload")))
    }

    /// Runs `work` under a variant of the policy, then restores the default one.
    pub fn with_policy<T>(&self, variant: Variant, work: impl FnOnce() -> T) -> T {
        self.apply(&policy(variant));
        let result = work();
        self.apply(&policy(Variant::Default));
        result
    }

    fn read_proc(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.0.pid())).expect("the daemon is running")
    }

    /// The CPU time used so far, in nanoseconds, including that of the self-test's child processes.
    fn cpu_time(&self) -> f64 {
        let ticks =
            self.read_proc("stat").split(' ').skip(13).take(4).flat_map(str::parse::<f64>).sum::<f64>();
        ticks * 1e7
    }

    /// The idle daemon's CPU use as a percentage of one core, over a period that holds four self-tests.
    pub fn idle_cpu_percent(&self) -> f64 {
        let (before, span) = (self.cpu_time(), Duration::from_secs(240));
        thread::sleep(span);
        100.0 * (self.cpu_time() - before) / span.as_nanos() as f64
    }

    /// The resident set and the BPF maps, in MiB. Ring buffers count as maps only, though the daemon also mmaps them.
    pub fn memory(&self) -> [f64; 2] {
        let (mut resident, mut is_ring_buffer) = (0.0, false);
        for line in self.read_proc("smaps").lines() {
            match line.strip_prefix("Rss:") {
                Some(size) if !is_ring_buffer => {
                    resident += size.trim_end_matches("kB").trim().parse::<f64>().expect("a size")
                }
                _ if line.split(' ').next().is_some_and(|range| range.contains('-')) => {
                    is_ring_buffer = line.ends_with("bpf-map")
                }
                _ => {}
            }
        }
        let maps: Vec<Value> = serde_json::from_str(&HOST.sh("bpftool -j -f map show")).expect("JSON");
        let own = maps.iter().filter(|map| map["pinned"].to_string().contains("/paddock/"));
        [resident / 1024.0, own.filter_map(|map| map["bytes_memlock"].as_f64()).sum::<f64>() / MIB]
    }
}

/// The cost of one `paddock run -- true`.
pub fn run_true() -> f64 {
    const RUNS: u32 = 10;
    let run = || {
        Command::new("paddock")
            .args(["run", "--", "true"])
            .current_dir(WORK_DIR)
            .status()
            .expect("paddock starts")
    };
    cpu_time_of(|| (0..RUNS).for_each(|_| assert!(run().success()))) / f64::from(RUNS)
}

/// The cost of one denial in a flood, including the syscall and the daemon's work.
pub fn denial() -> f64 {
    const TIMES: u32 = 20_000;
    cpu_time_of(|| drop(SANDBOX.sh(&format!("exec bench flood {TIMES}")))) / f64::from(TIMES)
}

/// The cost that the proxy adds to one HTTP request.
pub fn proxied_request(daemon: &Daemon) -> f64 {
    const TIMES: u32 = 200;
    let through = |server: &str, rule: String| {
        daemon.apply(&format!(
            "{{ version: 1, name: bench, match: [cgroup: {BASE}/sandboxes/*], network: {{ allow: [{rule}] }} }}"
        ));
        cpu_time_of(|| drop(SANDBOX.sh(&format!("exec bench request {TIMES} {server}"))))
    };
    let proxied =
        through("127.0.0.1:9745", format!("{{ host: bench.test, within: [{ALLOWED}], proxy: true }}"));
    (proxied - through(&format!("{ALLOWED}:8080"), format!("cidr: {ALLOWED}"))) / f64::from(TIMES)
}
