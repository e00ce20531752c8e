//! Carries out a `Lab`'s orders in the guest. It takes the key that each must bring.

use std::{
    io::{BufReader, Write},
    net::TcpListener,
    panic::{self, AssertUnwindSafe},
    time::Duration,
};

use paddock_tests::{CARD, Daemon, HOST, Node, Peer, Scene, open_doors};
use serde_json::{Value, json};

#[derive(Default)]
struct Stage {
    daemon: Option<Daemon>,
    scene: Option<(Scene, Peer)>,
    node: Option<Node>,
}

impl Stage {
    fn obey(&mut self, order: &Value) -> Value {
        if order["reset"] == true {
            *self = Self::default();
            self.scene = Some((Scene::warm(), Peer::start()));
        }
        if order["node"].is_object() {
            self.node = Some(Node::start(&order["node"]));
        }
        let scene = || &self.scene.as_ref().expect("a reset comes first").0;
        if let Some(daemon) = self.daemon.take_if(|_| order["kill"] == true) {
            daemon.kill();
        }
        if let (Some(policy), Some(flags)) = (order["policy"].as_str(), order["flags"].as_str()) {
            self.daemon = Some(scene().daemon_with(policy, flags));
        }
        let (Some(cgroup), Some(script)) = (order["cgroup"].as_str(), order["script"].as_str()) else {
            return json!({});
        };
        let run = if cgroup.is_empty() { HOST } else { scene().cgroup(cgroup) }.run(script);
        json!({ "code": run.code, "stdout": run.stdout, "stderr": run.stderr })
    }
}

fn main() {
    let (key, mut stage) = (std::env::args().nth(1).expect("a key"), Stage::default());
    open_doors();
    let listener = TcpListener::bind((CARD, 9700)).expect("the card has its address");
    println!("the lab is open");
    for mut caller in listener.incoming().flatten() {
        let _ = caller.set_read_timeout(Some(Duration::from_secs(60)));
        let order: Value = serde_json::from_reader(BufReader::new(&caller)).unwrap_or_default();
        if order["key"] != key {
            continue;
        }
        if order["quit"] == true {
            return;
        }
        // A failure costs its test, which gets no answer, and not the next.
        if let Ok(answer) = panic::catch_unwind(AssertUnwindSafe(|| stage.obey(&order))) {
            let _ = caller.write_all(answer.to_string().as_bytes());
        }
    }
}
