//! A pod under `process.exec`, which asks for a grant and gets it through `kubectl exec`.

use libc::EACCES;
use paddock_tests::{Cluster, check_cluster};

const PADDOCK: &str = "kubectl -n paddock exec daemonset/paddock -- paddock";

#[test]
fn a_pod_starts_under_an_allowlist_and_an_operator_answers_its_request() {
    check_cluster(&[("install", install), ("exec", exec), ("request", request), ("homes", homes)]);
}

fn install(cluster: &mut Cluster) {
    cluster.on_node("mount -t bpf bpf /sys/fs/bpf");
    cluster.sh("helm install paddock deploy/chart --namespace paddock --create-namespace --set startupTaint.enabled=true \
            --set probes.periodSeconds=5,probes.timeoutSeconds=60,probes.startupFailures=100,probes.livenessFailures=100
        kubectl wait --for=condition=Established crd/sandboxpolicies.paddock.internal");
    cluster.apply(
        "{ apiVersion: paddock.internal/v1, kind: SandboxPolicy, metadata: { name: agent },
           spec: { match: [pod: { labels: { role: agent } }], files: { write: [/tmp] }, ask: [write],
                   process: { exec: { allow: [/bin, /usr, /lib, /lib64], fromWritable: deny } } } }",
    );
    cluster.await_paddock();
    cluster.on_node("mkdir -p /home/ada/.ssh");
    cluster.add_pod(
        "name: job, namespace: agents, labels: { role: agent }",
        "volumes: [{ name: homes, hostPath: { path: /home } }]",
        "volumeMounts: [{ name: homes, mountPath: /all }]",
    );
    assert_eq!(cluster.first_line("job"), "13");
}

fn exec(cluster: &mut Cluster) {
    assert_eq!(cluster.sandbox("job", "agent")["controls"]["exec"], "enforcing");
    cluster.sh("kubectl -n agents exec job -- busybox cp /pause /tmp/copy");
    assert_eq!(cluster.act_each("job", ["code exec /tmp/copy"]), [EACCES]);
    assert_eq!(cluster.metrics().sum("paddock_violations_total control=exec"), 1);
}

fn request(cluster: &mut Cluster) {
    cluster.sh("kubectl -n agents exec job -- paddock ask --reason output --write /outside");
    let id = cluster.sh(&format!("{PADDOCK} requests | cut -d: -f1"));
    cluster.sh(&format!("{PADDOCK} approve {id}"));
    assert_eq!(cluster.act_each("job", ["file create /outside/f"]), [0]);
    cluster.until("kubectl -n agents describe pod job | grep 'SandboxGrant.*write /outside'");
    cluster.sh(&format!("{PADDOCK} revoke agents/job"));
    assert_eq!(cluster.act_each("job", ["file create /outside/g"]), [EACCES]);
}

/// The pause container has no such mount.
fn homes(cluster: &mut Cluster) {
    let refusal = cluster.sh(&format!("! {PADDOCK} grant agents/job --read /all 2>&1"));
    assert!(refusal.contains("home directories of the host"), "{refusal}");
}
