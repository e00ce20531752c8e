//! A sandbox that never rests from forbidden and allowed acts.

use std::fs;

use crate::{Background, HOST, PRIVATE, RESOLVER, Scene, site};

pub struct Looper {
    process: Background,
    /// The errnos of one round.
    expected: &'static str,
}

impl Looper {
    pub const WRITES: &str = "files: { write: [/ws] }\n";
    pub const NAMES: &str = "network: { allow: [{ host: pkg.test }, { host: '*.cdn.test' }] }\n";
    pub const WRITES_PER_ROUND: u64 = 20;

    /// For a policy with `WRITES`.
    pub fn start(scene: &Scene) -> Self {
        Self::with(scene, "", "13 0")
    }

    /// For a policy with `NAMES` too, and an `Internet`. Each round is refused a private address, and
    /// reaches one that was learnt before the first, and one that it has just asked for.
    pub fn with_network(scene: &Scene) -> Self {
        scene.sandbox().sh(&format!("dns udp {RESOLVER}:53 pkg.test"));
        let fresh = format!("$(dns udp {RESOLVER}:53 at$((round % 200 + 2)).cdn.test)");
        let acts =
            [PRIVATE.to_owned(), site(1).to_string(), fresh].map(|to| format!("$(act net open {to}:80)"));
        Self::with(scene, &acts.join(" "), "13 0 1 0 0")
    }

    /// `repeat` fails unless all its attempts end alike.
    fn with(scene: &Scene, more: &str, expected: &'static str) -> Self {
        let mut process = scene.sandbox().spawn(&format!(
            "for round in $(seq 100000); do
                echo $(act repeat {} file create /outside/f) $(act file create /ws/$round) {more}
                test -e /ws/stop && break
                sleep 0.1
            done",
            Self::WRITES_PER_ROUND
        ));
        process.wait_for(expected);
        Self { process, expected }
    }

    /// Gives how many rounds it made.
    #[track_caller]
    pub fn stop(mut self) -> u64 {
        fs::write("/ws/stop", "").expect("a file");
        let run = self.process.wait();
        let odd =
            Vec::from_iter(run.stdout.lines().enumerate().filter(|(_, line)| *line != self.expected).take(9));
        assert!(run.stderr.is_empty() && odd.is_empty(), "{odd:?} {}", run.stderr);
        assert_eq!(HOST.sh("ls /outside"), "");
        run.stdout.lines().count() as u64
    }
}
