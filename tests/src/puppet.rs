//! The host's end of the puppet, which carries out orders in the guest.

use std::{
    env,
    io::{self, BufReader, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream},
    time::Duration,
};

use serde_json::{Value, json};

use crate::Run;

pub struct Puppet {
    address: SocketAddr,
    key: String,
}

impl Puppet {
    /// Also gives the two other ports that the task has set aside.
    pub fn find() -> (Self, [SocketAddr; 2]) {
        let doors = env::var("PADDOCK_LAB").expect("this needs a guest; run it with `cargo xtask test`");
        let [key, own, first, second] = Vec::from_iter(doors.split(' '))[..] else { panic!("{doors}") };
        let [address, first, second] =
            [own, first, second].map(|port| (Ipv4Addr::LOCALHOST, port.parse().expect("a port")).into());
        (Self { address, key: key.to_owned() }, [first, second])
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

    pub fn ask(&self, order: Value) -> Value {
        self.try_ask(order.clone(), None)
            .unwrap_or_else(|error| panic!("the guest failed at {order}: {error}"))
    }

    pub fn try_ask(&self, mut order: Value, limit: Option<Duration>) -> io::Result<Value> {
        order["key"] = self.key.as_str().into();
        let mut puppet = TcpStream::connect(self.address)?;
        puppet.set_read_timeout(limit)?;
        puppet.write_all(order.to_string().as_bytes()).and_then(|()| puppet.shutdown(Shutdown::Write))?;
        Ok(serde_json::from_reader(BufReader::new(puppet))?)
    }
}
