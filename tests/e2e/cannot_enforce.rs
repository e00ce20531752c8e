//! The chart on a node that cannot enforce at first, because ftrace is off.

use paddock_tests::{Cluster, check_cluster};

const KEY: &str = "paddock.internal/cannot-enforce";
const CAUSE: &str = "kernel.ftrace_enabled=1";
const AGENT: &str = "namespace: agents, labels: { agents.x-k8s.io/sandbox-name-hash: abc }";

#[test]
fn a_node_that_cannot_enforce_says_so_and_recovers() {
    check_cluster(&[
        ("install", install),
        ("pods", matched_pods_are_reported_or_refused),
        ("recovery", recovery),
    ]);
}

fn install(cluster: &mut Cluster) {
    cluster.on_node("mount -t bpf bpf /sys/fs/bpf; sysctl kernel.ftrace_enabled=0");
    cluster.sh("kubectl taint node localhost paddock.internal/not-enforcing-");
    cluster.add_pod(&format!("name: early, {AGENT}"), "", "");
    cluster.sh("helm install paddock deploy/chart --namespace paddock --create-namespace \
            --set minReadySeconds=0,probes.periodSeconds=5,probes.timeoutSeconds=60,probes.startupFailures=100
        kubectl wait --for=condition=Established crd/sandboxpolicies.paddock.internal
        kubectl apply -f examples/kubernetes/agent-sandbox.yaml");
    cluster.until(&format!("kubectl get nodes -l {KEY} -o yaml | tr -s ' \\n' ' ' | grep '{CAUSE}'"));
    cluster.until(&format!(
        "kubectl -n paddock describe pod -l app.kubernetes.io/instance=paddock-cannot-enforce | grep 'CannotEnforce.*{CAUSE}'"
    ));
    cluster.until("kubectl -n paddock rollout status daemonset/paddock --timeout=20s");
    let second = "kubectl -n paddock rollout status daemonset/paddock-cannot-enforce --timeout=10s";
    cluster.control_plane.run(second).expect(1, &["timed out"]);
    let pods = cluster.sh("kubectl -n paddock get pods -l app.kubernetes.io/component!=gate --no-headers | tr -s ' ' | cut -d' ' -f2-4");
    assert_eq!(pods, "0/1 Running 0");
    let status = "kubectl -n paddock exec daemonset/paddock-cannot-enforce -- paddock status";
    cluster.control_plane.run(status).expect(1, &["NOT READY", CAUSE]);
}

fn matched_pods_are_reported_or_refused(cluster: &mut Cluster) {
    cluster.until(&format!("kubectl -n agents describe pod early | grep 'NotConfined.*{CAUSE}'"));
    cluster.status("NRI", |status| status["kubernetes"]["sources"].get("nri")?.is_null().then_some(()));
    let metrics = cluster.metrics();
    assert_eq!(
        ["paddock_cannot_enforce", "paddock_sandboxes_not_covered"].map(|name| metrics.sum(name)),
        [1, 1]
    );
    assert_eq!(cluster.on_node("curl -sfg 'http://[::1]:9744/healthz'"), "ok");

    cluster.add_pod(&format!("name: late, {AGENT}"), "", "");
    cluster.add_pod("name: unmatched, namespace: agents", "", "");
    cluster.until(&format!("kubectl -n agents describe pod late | grep 'FailedCreatePodSandBox.*{CAUSE}'"));
    assert_eq!(cluster.first_line("unmatched"), "0");
    cluster.sh("kubectl -n agents delete pod late unmatched --wait=false");
}

fn recovery(cluster: &mut Cluster) {
    cluster.on_node("sysctl kernel.ftrace_enabled=1");
    cluster.until(&format!(
        "! kubectl get node localhost -o jsonpath={{.metadata.labels}}{{.metadata.annotations}} | grep {KEY}"
    ));
    cluster.until("kubectl -n paddock wait --for=condition=Ready pod -l app.kubernetes.io/instance=paddock");
    assert_eq!(cluster.sandbox("early", "agent-sandbox")["gated"], false);
    assert_eq!(cluster.act_each("early", ["file create /outside/g"]), [libc::EACCES]);
}
