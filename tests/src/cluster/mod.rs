//! A single-node Kubernetes cluster, driven by a test on the host.

mod checks;
mod control_plane;
mod node;

use std::{
    thread,
    time::{Duration, Instant},
};

use serde_json::{Map, Value, json};

pub use self::{checks::check_cluster, control_plane::ControlPlane, node::Node};
use crate::{GuestAgent, Metrics, Run, errnos};

/// The address of the `kubernetes` service. It is forwarded to the host's loopback, and is the guest's only outbound route.
pub const API_SERVICE: &str = "10.0.2.97";
/// An image with busybox and `act`. It is the pause image too.
pub const TOOLS: &str = "registry.example.org/tools:1";
/// Under emulation a pod is slow to start, and Paddock's first pod is slower still.
const TIMEOUT: Duration = Duration::from_secs(420);

pub struct Cluster {
    pub control_plane: ControlPlane,
    guest_agent: GuestAgent,
    kubelet_port: u16,
}

impl Cluster {
    /// Starts the control plane and the node, and creates the namespace `agents`.
    fn start() -> Self {
        let (guest_agent, [kubelet, api_server]) = GuestAgent::from_env();
        let cluster = Self {
            control_plane: ControlPlane::start(api_server.port()),
            guest_agent,
            kubelet_port: kubelet.port(),
        };
        cluster.sh("kubectl create namespace agents");
        cluster.start_node();
        cluster.until("kubectl wait --for=condition=Ready node/localhost");
        cluster
    }

    fn start_node(&self) {
        let files = ["ca.pem", "admin.pem", "admin.key"]
            .map(|name| (name.to_owned(), self.control_plane.file(name).into()));
        self.guest_agent
            .send(json!({ "node": { "files": Map::from_iter(files), "port": self.kubelet_port } }));
    }

    /// Reboots the node after only a sync, so that the kubelet stops no pod.
    pub fn reboot(&self) {
        let boot = || {
            let request = json!({ "cgroup": "", "script": "cat /proc/sys/kernel/random/boot_id" });
            self.guest_agent.try_send(request, Some(Duration::from_secs(5))).ok()
        };
        let before = self.wait("the node", boot);
        self.on_node("sync; (sleep 2; busybox reboot -f) >/dev/null 2>&1 &");
        self.wait("the reboot", || boot().filter(|after| *after != before));
        self.start_node();
    }

    /// Kills containerd and starts it again. The pods keep running.
    pub fn restart_runtime(&self) {
        self.guest_agent.send(json!({ "restart_runtime": true }));
    }

    fn diagnostics(&self) -> String {
        let cluster = self.control_plane.run("kubectl get pods -A; kubectl get events -A | tail -n 30");
        let node = self.guest_agent.run("", "tail -n 40 /var/log/pods/paddock_*/*/*.log | grep -v ' stdout '; paddock status; tail /run/*let.log /run/containerd.log");
        format!("{}\n{}", cluster.stdout, node.stdout)
    }

    #[track_caller]
    pub fn wait<T>(&self, what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            if let Some(value) = condition() {
                return value;
            }
            assert!(Instant::now() < deadline, "gave up waiting for {what}");
            thread::sleep(Duration::from_secs(2));
        }
    }

    /// Runs a script on the host until it succeeds, and returns its output.
    #[track_caller]
    pub fn until(&self, script: &str) -> String {
        self.wait(script, || Some(self.control_plane.run(script)).filter(|run| run.code == Some(0))).stdout
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let run = self.control_plane.run(script);
        assert_eq!(run.code, Some(0), "{script}\n{run:#?}");
        run.stdout
    }

    #[track_caller]
    pub fn on_node(&self, script: &str) -> String {
        self.guest_agent.sh("", script)
    }

    pub fn try_on_node(&self, script: &str) -> Run {
        self.guest_agent.run("", script)
    }

    /// Runs `kubectl apply`. It retries, as a namespace's service account is created a moment after the namespace.
    #[track_caller]
    pub fn apply(&self, yaml: &str) {
        self.wait("the service account", || {
            let run = self.control_plane.run(&format!("kubectl apply -f - <<'END'\n{yaml}\nEND"));
            assert!(
                run.code == Some(0) || run.stderr.contains("error looking up service account"),
                "{run:#?}"
            );
            (run.code == Some(0)).then_some(())
        });
    }

    /// Creates a Secret with one key, or replaces the data of an existing one.
    #[track_caller]
    pub fn put_secret(&self, namespace: &str, name: &str, key: &str, value: &str) {
        self.sh(&format!(
            "kubectl -n {namespace} create secret generic {name} --from-literal='{key}={value}' --dry-run=client -o yaml | kubectl apply -f -"
        ));
    }

    /// Creates a pod that prints the errno of a forbidden write, and then waits. `more` is added to its spec, and
    /// `container` to its container.
    #[track_caller]
    pub fn add_pod(&self, metadata: &str, more: &str, container: &str) {
        self.apply(&format!(
            "{{ apiVersion: v1, kind: Pod, metadata: {{ {metadata} }}, spec: {{ terminationGracePeriodSeconds: 0, containers: \
             [{{ name: main, image: '{TOOLS}', command: [sh, -c, 'act file create /outside/f; exec act pause'], {container} }}], {more} }} }}"
        ));
    }

    /// Waits for the first line of a container's log. `pod` holds arguments for `kubectl logs`; the default namespace
    /// is `agents`.
    #[track_caller]
    pub fn first_line(&self, pod: &str) -> String {
        self.until(&format!("kubectl -n agents logs {pod} | grep -m1 -x '[0-9 ]*[0-9]'"))
    }

    /// Runs each `act` command through `kubectl exec`, and returns the errnos.
    #[track_caller]
    pub fn act_each<const N: usize>(&self, pod: &str, operations: [&str; N]) -> [i32; N] {
        let script = operations.map(|act| format!("act {act}")).join("; ");
        errnos(&self.sh(&format!("kubectl -n agents exec {pod} -c main -- sh -c '{script}'")))
    }

    /// Polls `paddock status` until `pick` returns a value.
    #[track_caller]
    pub fn status<T>(&self, what: &str, pick: impl Fn(&Value) -> Option<T>) -> T {
        self.wait(what, || {
            pick(&serde_json::from_str(&self.try_on_node("paddock status --json").stdout).ok()?)
        })
    }

    /// Waits until the pod is under the policy, and returns its entry in the status.
    #[track_caller]
    pub fn sandbox(&self, pod: &str, policy: &str) -> Value {
        let is_it = |entry: &&Value| entry["pod"]["name"] == pod && entry["policy"] == policy;
        self.status(&format!("{pod} under {policy}"), |status| {
            status["sandboxes"].as_array()?.iter().find(is_it).cloned()
        })
    }

    pub fn metrics(&self) -> Metrics {
        Metrics(self.on_node("curl -sf http://127.0.0.1:9744/metrics"))
    }

    /// Sends a signal to the daemon that the chart started.
    #[track_caller]
    pub fn signal_daemon(&self, signal: &str) {
        let container = self.sh("kubectl -n paddock get pod -l app.kubernetes.io/instance=paddock \
                -o jsonpath={.items[0].status.containerStatuses[0].containerID}");
        self.on_node(&format!(
            "ctr -n k8s.io task kill -s {signal} {}",
            container.trim_start_matches("containerd://")
        ));
    }

    /// Waits until the gate has refused a container of the pod.
    #[track_caller]
    pub fn await_held(&self, pod: &str, policy: &str) {
        self.until(&format!(
            "kubectl -n agents describe pod {pod} | grep 'policy {policy} matches this pod, so it waits until the daemon'"
        ));
    }

    /// Waits until the node has only Paddock's latest pods, and those are ready.
    #[track_caller]
    pub fn await_paddock(&self) {
        self.until(
            "kubectl -n paddock rollout status daemonset/paddock --timeout=20s
            kubectl -n paddock rollout status daemonset/paddock-gate --timeout=20s
            kubectl -n paddock wait --for=condition=Ready pod --all --timeout=20s",
        );
    }
}
