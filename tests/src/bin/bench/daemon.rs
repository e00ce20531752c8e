//! What the daemon itself costs.

use std::{fs, process::Command, thread, time::Duration};

use paddock_tests::{Background, HOST};
use serde_json::Value;

use crate::stage::{ALLOWED, SANDBOX, TOP, WORK, spent_on};

const MIB: f64 = 1_048_576.0;

pub struct Daemon(Background);

impl Daemon {
    /// Also gives how long it ran before it was ready.
    pub fn start(policy: &str) -> (Self, f64) {
        fs::write(format!("{TOP}/policy.yaml"), policy).expect("a file");
        let mut process = HOST.spawn(&format!(
            "exec paddock daemon --no-watch --policy {TOP}/policy.yaml --state-dir {WORK}/state"
        ));
        process.wait_for("ready: every control is proven");
        let daemon = Self(process);
        let spent = daemon.run_time();
        (daemon, spent)
    }

    /// Gives what it cost. The daemon's later work is over by then, and is in no other figure.
    pub fn apply(&self, policy: &str) -> f64 {
        fs::write(format!("{TOP}/policy.yaml"), policy).expect("a file");
        spent_on(|| drop(HOST.sh("paddock reload")))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.0.pid())).expect("it runs")
    }

    /// In nanoseconds, with its probes.
    fn run_time(&self) -> f64 {
        let ticks = self.read("stat").split(' ').skip(13).take(4).flat_map(str::parse::<f64>).sum::<f64>();
        ticks * 1e7
    }

    /// In percent of a core, over four proofs.
    pub fn idle_share(&self) -> f64 {
        let (before, span) = (self.run_time(), Duration::from_secs(240));
        thread::sleep(span);
        100.0 * (self.run_time() - before) / span.as_nanos() as f64
    }

    /// Its resident memory and its maps, in MiB. The rings are maps, though it has them mapped too.
    pub fn memory(&self) -> [f64; 2] {
        let (mut resident, mut is_ring) = (0.0, false);
        for line in self.read("smaps").lines() {
            match line.strip_prefix("Rss:") {
                Some(size) if !is_ring => {
                    resident += size.trim_end_matches("kB").trim().parse::<f64>().expect("a size")
                }
                _ if line.split(' ').next().is_some_and(|range| range.contains('-')) => {
                    is_ring = line.ends_with("bpf-map")
                }
                _ => {}
            }
        }
        let maps: Vec<Value> = serde_json::from_str(&HOST.sh("bpftool -j -f map show")).expect("JSON");
        let own = maps.iter().filter(|map| map["pinned"].to_string().contains("/paddock/"));
        [resident / 1024.0, own.filter_map(|map| map["bytes_memlock"].as_f64()).sum::<f64>() / MIB]
    }
}

pub fn run_true() -> f64 {
    const RUNS: u32 = 10;
    let run =
        || Command::new("paddock").args(["run", "--", "true"]).current_dir(WORK).status().expect("it starts");
    spent_on(|| (0..RUNS).for_each(|_| assert!(run().success()))) / f64::from(RUNS)
}

pub fn refusal() -> f64 {
    const TIMES: u32 = 20_000;
    spent_on(|| drop(SANDBOX.sh(&format!("exec bench flood {TIMES}")))) / f64::from(TIMES)
}

/// What the proxy adds to a request.
pub fn proxied_request(daemon: &Daemon) -> f64 {
    const TIMES: u32 = 200;
    let through = |server: &str, rule: String| {
        daemon.apply(&format!(
            "{{ version: 1, name: bench, match: [cgroup: {TOP}/sandboxes/*], network: {{ allow: [{rule}] }} }}"
        ));
        spent_on(|| drop(SANDBOX.sh(&format!("exec bench request {TIMES} {server}"))))
    };
    let proxied =
        through("127.0.0.1:9745", format!("{{ host: bench.test, within: [{ALLOWED}], proxy: true }}"));
    (proxied - through(&format!("{ALLOWED}:8080"), format!("cidr: {ALLOWED}"))) / f64::from(TIMES)
}
