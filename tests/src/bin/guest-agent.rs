//! The guest agent: runs in the guest, and executes the requests of the end-to-end tests on the host. Its argument is
//! the key that each request must contain.

use std::{
    io::{BufReader, Write},
    net::TcpListener,
    panic::{self, AssertUnwindSafe},
    time::Duration,
};

use paddock_tests::{Daemon, Fixture, GUEST_IP, HOST, Node, Peer, enable_port_forwards};
use serde_json::{Value, json};

#[derive(Default)]
struct State {
    daemon: Option<Daemon>,
    fixture: Option<(Fixture, Peer)>,
    node: Option<Node>,
}

impl State {
    fn handle(&mut self, request: &Value) -> Value {
        if request["reset"] == true {
            *self = Self::default();
            self.fixture = Some((Fixture::warm(), Peer::start()));
        }
        if request["node"].is_object() {
            self.node = Some(Node::start(&request["node"]));
        }
        if request["restart_runtime"] == true {
            self.node.as_mut().expect("a node comes first").restart_runtime();
        }
        let fixture = || &self.fixture.as_ref().expect("a reset comes first").0;
        if let Some(daemon) = self.daemon.take_if(|_| request["kill"] == true) {
            daemon.kill();
        }
        if let (Some(policy), Some(flags)) = (request["policy"].as_str(), request["flags"].as_str()) {
            self.daemon = Some(fixture().daemon_with(policy, flags));
        }
        let (Some(cgroup), Some(script)) = (request["cgroup"].as_str(), request["script"].as_str()) else {
            return json!({});
        };
        let run = if cgroup.is_empty() { HOST } else { fixture().cgroup(cgroup) }.run(script);
        json!({ "code": run.code, "stdout": run.stdout, "stderr": run.stderr })
    }
}

fn main() {
    let (key, mut state) = (std::env::args().nth(1).expect("a key"), State::default());
    enable_port_forwards();
    let listener = TcpListener::bind((GUEST_IP, 9700)).expect("the interface has its address");
    println!("the guest agent is listening");
    for mut client in listener.incoming().flatten() {
        let _ = client.set_read_timeout(Some(Duration::from_secs(60)));
        let request: Value = serde_json::from_reader(BufReader::new(&client)).unwrap_or_default();
        if request["key"] != key {
            continue;
        }
        if request["quit"] == true {
            return;
        }
        // After a panic the current test gets no response and fails, but later tests can still run.
        if let Ok(response) = panic::catch_unwind(AssertUnwindSafe(|| state.handle(&request))) {
            let _ = client.write_all(response.to_string().as_bytes());
        }
    }
}
