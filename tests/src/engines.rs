//! The real container engines. They are slow to start, so each stays up for the next scenario.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::{HOST, HowTo, wait_for};

/// The root of every container: busybox and `act`.
pub const ROOTFS: &str = "/srv/rootfs";

/// A policy, and the flag that makes a container match it.
pub const AGENTS: &str = "version: 1\nname: agents\nmatch: [container: { labels: { role: agent } }]\n\
                          files: { write: [/ws] }\nnetwork: { default: public }";
pub const AGENT: &str = "--label role=agent";

pub fn make_rootfs() {
    HOST.sh(&format!(
        "test -e {ROOTFS}.tar && exit
        mkdir -p {ROOTFS} && cd {ROOTFS} && mkdir -p bin dev etc outside proc tmp usr/sbin ws
        cp /usr/bin/busybox /usr/local/bin/act /usr/local/bin/dns bin/
        for tool in cat hostname nc nslookup ps sh sleep touch true tty; do ln -s busybox bin/$tool; done
        tar -cf {ROOTFS}.tar ."
    ));
}

fn detach(name: &str, command: &str) {
    HOST.sh(&format!("setsid {command} >/run/{name}.log 2>&1 </dev/null & echo $! >/run/{name}.started"));
}

fn answers(socket: &str) -> bool {
    HOST.run(&format!("curl -sf --unix-socket {socket} http://localhost/_ping")).code == Some(0)
}

/// A running container engine. Its containers are removed when this is dropped.
pub struct Engine {
    pub command: &'static str,
    socket: &'static str,
}

impl Engine {
    /// Starts Docker unless it is running. Its runtimes are the wrapper from the manual, gVisor with and without
    /// directfs, and runc under the name `kata`.
    pub fn docker() -> Self {
        let engine = Self { command: "docker", socket: "/run/docker.sock" };
        if !answers(engine.socket) {
            let mut settings: Value =
                serde_json::from_str(&HowTo::fail_closed("Docker").block("json")).expect("JSON");
            settings["runtimes"]["runsc"] = json!({ "path": "runsc" });
            settings["runtimes"]["runsc-gofer"] =
                json!({ "path": "/usr/bin/runsc", "runtimeArgs": ["--directfs=false"] });
            settings["runtimes"]["kata"] = json!({ "path": "/usr/sbin/runc" });
            settings["live-restore"] = true.into();
            fs::create_dir_all("/etc/docker").expect("a directory");
            fs::write("/etc/docker/daemon.json", settings.to_string()).expect("a file");
            detach("containerd", "containerd");
            wait_for("containerd", || Path::new("/run/containerd/containerd.sock").exists().then_some(()));
            engine.start_dockerd();
            engine.import();
        }
        engine
    }

    fn start_dockerd(&self) {
        detach("dockerd", "dockerd --containerd /run/containerd/containerd.sock");
        wait_for("Docker", || answers(self.socket).then_some(()));
    }

    /// Stops dockerd, runs `meanwhile`, and starts dockerd again. The containers keep running.
    pub fn restart_dockerd(&self, meanwhile: impl FnOnce()) {
        HOST.sh("kill $(cat /run/dockerd.started)");
        wait_for("Docker to stop", || (!Path::new("/run/docker.pid").exists()).then_some(()));
        meanwhile();
        self.start_dockerd();
    }

    pub fn podman() -> Self {
        let engine = Self { command: "podman", socket: "/run/podman/podman.sock" };
        if !answers(engine.socket) {
            engine.import();
            detach("podman", "podman system service --time 0");
            wait_for("Podman", || answers(engine.socket).then_some(()));
        }
        engine
    }

    /// Creates the image `busybox`.
    pub fn import(&self) {
        make_rootfs();
        self.sh(&format!("import {ROOTFS}.tar busybox"));
    }

    #[track_caller]
    pub fn sh(&self, arguments: &str) -> String {
        HOST.sh(&format!("{} {arguments}", self.command))
    }

    /// Starts an idle container, and returns its id.
    #[track_caller]
    pub fn start(&self, name: &str, flags: &str) -> String {
        self.sh(&format!("run -d --name {name} --stop-timeout 0 {flags} busybox sleep 600"))
    }

    /// Runs each `act` command in a running container, and returns the errnos.
    #[track_caller]
    pub fn act_each<const N: usize>(&self, container: &str, operations: [&str; N]) -> [i32; N] {
        let script = operations.map(|act| format!("act {act}")).join("; ");
        errnos(&self.sh(&format!("exec {container} sh -c '{script}'")))
    }
}

#[track_caller]
pub fn errnos<const N: usize>(output: &str) -> [i32; N] {
    let errnos: Option<Vec<_>> = output.split_whitespace().map(|errno| errno.parse().ok()).collect();
    errnos
        .and_then(|errnos| errnos.try_into().ok())
        .unwrap_or_else(|| panic!("expected {N} errnos: {output}"))
}

impl Drop for Engine {
    fn drop(&mut self) {
        HOST.run(&format!("{0} ps -aq | xargs -r {0} rm -f", self.command));
    }
}
