//! A guest as a test on the host sees it. Browsers and Prometheus run out here, as they are too slow in there.

use std::{
    env,
    io::Write,
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream},
};

use serde_json::{Value, json};

use crate::Run;

pub struct Lab {
    /// Leads to 127.0.0.1:9744 in the guest.
    pub page: SocketAddr,
    /// Leads to `Lab::EXPOSED`.
    pub exposed: SocketAddr,
    puppet: SocketAddr,
    key: String,
}

impl Lab {
    /// An address for `--listen` that is not loopback.
    pub const EXPOSED: &str = "10.0.2.15:9746";

    /// As `Scene::warm`, with a `Peer`, and a daemon that is ready.
    pub fn start(policy: &str, flags: &str) -> Self {
        let doors = env::var("PADDOCK_LAB").expect("this needs a guest; run it with `cargo xtask test`");
        let [key, puppet, page, exposed] = Vec::from_iter(doors.split(' '))[..] else { panic!("{doors}") };
        let [puppet, page, exposed] =
            [puppet, page, exposed].map(|port| (Ipv4Addr::LOCALHOST, port.parse().expect("a port")).into());
        let lab = Self { page, exposed, puppet, key: key.to_owned() };
        lab.ask(json!({ "reset": true }));
        lab.start_daemon(policy, flags);
        lab
    }

    pub fn start_daemon(&self, policy: &str, flags: &str) {
        self.ask(json!({ "policy": policy, "flags": flags }));
    }

    pub fn kill_daemon(&self) {
        self.ask(json!({ "kill": true }));
    }

    /// Runs a script in the guest, in a cgroup that it makes if need be, or with "" outside all.
    pub fn run(&self, cgroup: &str, script: &str) -> Run {
        let answer = self.ask(json!({ "cgroup": cgroup, "script": script }));
        let text = |key: &str| answer[key].as_str().unwrap_or_default().to_owned();
        Run {
            code: answer["code"].as_i64().map(|code| code as i32),
            stdout: text("stdout"),
            stderr: text("stderr"),
        }
    }

    /// Every command of the script must succeed. Gives its output.
    #[track_caller]
    pub fn sh(&self, cgroup: &str, script: &str) -> String {
        let run = self.run(cgroup, &format!("set -e\n{script}"));
        assert_eq!(run.code, Some(0), "{script}\n{run:#?}");
        run.stdout
    }

    fn ask(&self, mut order: Value) -> Value {
        order["key"] = self.key.as_str().into();
        let mut puppet = TcpStream::connect(self.puppet).expect("the guest runs");
        puppet
            .write_all(order.to_string().as_bytes())
            .and_then(|()| puppet.shutdown(Shutdown::Write))
            .expect("it listens");
        serde_json::from_reader(std::io::BufReader::new(puppet))
            .unwrap_or_else(|_| panic!("the guest failed at {order}"))
    }
}
