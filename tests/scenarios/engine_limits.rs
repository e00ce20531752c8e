//! More containers than a real engine could make here. A mock lists them.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixListener,
    thread,
};

use libc::EACCES;
use paddock_tests::{AGENTS, HOST, Scene};
use serde_json::{Value, json};

const SOCKET: &str = "/ws/engine.sock";
const LIMIT: usize = 10_000;

fn id(number: usize) -> String {
    format!("{number:064x}")
}

fn serve(containers: usize) {
    let summary = |number| json!({ "Id": id(number), "Names": [format!("/job-{number}")], "Image": "runner", "State": "exited", "Labels": { "role": "agent" } });
    let listing = (0..containers).map(summary).collect::<Value>().to_string();
    let listener = UnixListener::bind(SOCKET).expect("a socket");
    thread::spawn(move || {
        let mut open = Vec::new();
        for mut client in listener.incoming().flatten().take(100) {
            let head: Vec<_> = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let asks_for = |route| head.first().is_some_and(|line| line.contains(route));
            let body = if asks_for("/containers/json") { &listing } else { "" };
            let _ = write!(client, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}");
            if asks_for("/events") {
                open.push(client);
            }
        }
    });
}

#[test]
fn past_the_limit_stopped_containers_make_room_for_one_that_runs() {
    let scene = Scene::warm();
    // The first in order would be the first to go.
    let path = format!("/docker/{}", id(0));
    let running = scene.cgroup(&path);
    serve(LIMIT + 100);
    HOST.sh("mkdir /ws/state && mount -t tmpfs state /ws/state");
    let _daemon = scene
        .daemon_with(AGENTS, &format!("--engine-socket {SOCKET} --state-dir /ws/state"))
        .following("docker");
    let is_confined =
        |number| scene.cgroup(&format!("/docker/{}", id(number))).act("file create /outside/f") == EACCES;
    assert_eq!(running.act("file create /outside/f"), EACCES);
    assert_eq!([100, 101, LIMIT + 99].map(is_confined), [false, true, true]);
}
