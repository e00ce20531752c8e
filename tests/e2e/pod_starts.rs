//! Twenty pods start while the daemon is stopped, killed, deleted and upgraded. Each begins with a forbidden write.
//! One more starts after a restart of the runtime.

use paddock_tests::{Cluster, TOOLS, check_cluster};

const AGENT: &str = "namespace: agents, labels: { role: agent }";
const DAEMON: &str = "-n paddock pod -l app.kubernetes.io/instance=paddock";
const UPGRADE: &str = "helm upgrade paddock deploy/chart --namespace paddock --reuse-values";

#[test]
fn no_matched_pod_runs_unconfined_whatever_happens_to_the_daemon() {
    check_cluster(&[
        ("install", install),
        ("stopped", stopped),
        ("killed", killed),
        ("upgraded", upgraded),
        ("deleted", deleted),
        ("runtime_restarted", runtime_restarted),
    ]);
}

fn policy(name: &str) -> String {
    format!(
        "{{ apiVersion: paddock.internal/v1, kind: SandboxPolicy, metadata: {{ name: {name} }},
           spec: {{ match: [pod: {{ labels: {{ role: {name} }} }}], network: {{ allow: [{{ host: api.test, methods: [GET] }}] }} }} }}"
    )
}

fn install(cluster: &mut Cluster) {
    cluster.on_node("mount -t bpf bpf /sys/fs/bpf");
    cluster.sh("helm install paddock deploy/chart --namespace paddock --create-namespace --set startupTaint.enabled=true \
            --set probes.periodSeconds=5,probes.timeoutSeconds=60,probes.startupFailures=100,probes.livenessFailures=100
        kubectl wait --for=condition=Established crd/sandboxpolicies.paddock.internal");
    cluster.apply(&policy("agent"));
    cluster.await_paddock();
}

fn start_five(cluster: &Cluster, wave: &str) {
    (0..5).for_each(|number| {
        cluster.add_pod(&format!("name: {wave}-{number}, {AGENT}"), "restartPolicy: Never", "")
    });
}

fn check_five(cluster: &Cluster, wave: &str) {
    for pod in (0..5).map(|number| format!("{wave}-{number}")) {
        assert_eq!(cluster.first_line(&pod), "13", "{pod}");
        cluster.until(&format!("kubectl -n agents exec {pod} -- sh -c 'test -s \"$NODE_EXTRA_CA_CERTS\"'"));
        assert_eq!(cluster.sandbox(&pod, "agent")["gated"], true, "{pod}");
    }
    let gaps = cluster.status("the status", |status| status["gaps"].as_array().cloned());
    assert!(gaps.is_empty(), "{gaps:?}");
    cluster.sh("kubectl -n agents delete pod -l role=agent --wait=false");
}

/// The runtime drops the daemon's plugin at its timeout.
fn stopped(cluster: &mut Cluster) {
    cluster.signal_daemon("STOP");
    start_five(cluster, "stopped");
    cluster.apply(&policy("newcomer"));
    cluster.add_pod("name: unmatched, namespace: agents", "", "");
    assert_eq!(cluster.first_line("unmatched"), "0");
    cluster.add_pod("name: newcomer, namespace: agents, labels: { role: newcomer }", "", "");
    cluster.await_held("stopped-4", "agent");
    cluster.await_held("newcomer", "newcomer");
    cluster.signal_daemon("CONT");
    assert_eq!(cluster.first_line("newcomer"), "13");
    check_five(cluster, "stopped");
}

/// Kills the daemon, and gives its pod an image without it. Returns the command that brings it back.
fn keep_daemon_away(cluster: &Cluster) -> String {
    let set_image = |image: &str| format!("kubectl set image {DAEMON} paddock={image}");
    let image =
        cluster.sh(&format!("kubectl get {DAEMON} -o jsonpath={{.items[0].spec.containers[0].image}}"));
    cluster.signal_daemon("KILL");
    cluster.sh(&set_image(TOOLS));
    cluster.until(&format!(
        "kubectl get {DAEMON} -o jsonpath={{..containerStatuses[0].image}} | grep -F {TOOLS}"
    ));
    set_image(&image)
}

fn hold_five(cluster: &Cluster, wave: &str) {
    start_five(cluster, wave);
    (0..5).for_each(|number| cluster.await_held(&format!("{wave}-{number}"), "agent"));
}

/// A container that restarts is confined by the kernel, but needs the daemon for its variables.
fn killed(cluster: &mut Cluster) {
    let bring_back = keep_daemon_away(cluster);
    hold_five(cluster, "killed");
    let container = cluster.sh("kubectl -n agents get pod newcomer -o jsonpath={..containerID}");
    cluster.on_node(&format!(
        "ctr -n k8s.io task kill -s KILL {}",
        container.trim_start_matches("containerd://")
    ));
    cluster.sh(&bring_back);
    check_five(cluster, "killed");
    cluster.until("kubectl -n agents wait --for=jsonpath={..restartCount}=1 pod/newcomer");
    let authority = cluster.until("kubectl -n agents exec newcomer -- sh -c 'echo $NODE_EXTRA_CA_CERTS'");
    assert_eq!(authority, "/run/paddock-trust/ca.pem");
}

/// The first upgrade replaces the gate's pod too, and its daemon cannot start.
fn upgraded(cluster: &mut Cluster) {
    cluster
        .sh(&format!("{UPGRADE} --set podAnnotations.round=two --set-json 'extraArgs=[\"--no-such-flag\"]'"));
    cluster.until("kubectl -n paddock logs daemonset/paddock | grep -e --no-such-flag");
    cluster.until("kubectl -n paddock rollout status daemonset/paddock-gate --timeout=20s");
    hold_five(cluster, "upgraded");
    cluster.sh(&format!("{UPGRADE} --set-json 'extraArgs=[]'"));
    cluster.await_paddock();
    check_five(cluster, "upgraded");
}

fn deleted(cluster: &mut Cluster) {
    cluster.sh("kubectl -n paddock delete daemonset paddock --wait=false");
    cluster.until(&format!("pods=$(kubectl get {DAEMON} -o name) && test -z \"$pods\""));
    hold_five(cluster, "deleted");
    cluster.sh(UPGRADE);
    cluster.await_paddock();
    check_five(cluster, "deleted");
}

fn runtime_restarted(cluster: &mut Cluster) {
    let bring_back = keep_daemon_away(cluster);
    cluster.restart_runtime();
    cluster.add_pod(&format!("name: last, {AGENT}"), "restartPolicy: Never", "");
    cluster.await_held("last", "agent");
    cluster.sh(&bring_back);
    assert_eq!(cluster.first_line("last"), "13");
    assert_eq!(cluster.sandbox("last", "agent")["gated"], true);
}
