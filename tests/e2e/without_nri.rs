//! The plain manifests on a node with the systemd driver and no NRI, until a reboot turns NRI on.

use paddock_tests::{Cluster, HowTo, TOOLS, check_cluster};

const AGENT: &str = "namespace: agents, labels: { agents.x-k8s.io/sandbox-name-hash: abc }";

#[test]
fn the_manifests_confine_pods_or_report_an_unconfined_start() {
    check_cluster(&[
        ("install", install),
        ("classes", each_qos_class_is_registered_before_its_pod_starts),
        ("absence", with_the_daemon_down_a_job_is_reported_and_the_hook_blocks_a_pods_start),
        ("reboot", after_a_reboot_with_nri_each_pod_waits_for_the_daemon),
    ]);
}

fn install(cluster: &mut Cluster) {
    // Emulation is slow to load the programs.
    cluster.sh(
        "sed 's/failureThreshold: .*/failureThreshold: 100/' deploy/kubernetes.yaml | kubectl apply -f -
        kubectl wait --for=condition=Established crd/sandboxpolicies.paddock.internal
        kubectl apply -f examples/kubernetes/agent-sandbox.yaml",
    );
    cluster.apply(&HowTo::fail_closed("Kubernetes").block("yaml"));
    cluster.await_paddock();
}

fn each_qos_class_is_registered_before_its_pod_starts(cluster: &mut Cluster) {
    let classes = [
        ("guaranteed", "resources: { limits: { cpu: 500m, memory: 64Mi } }", "/kubepods.slice/kubepods-pod"),
        ("burstable", "resources: { requests: { cpu: 10m } }", "/kubepods-burstable-pod"),
        ("besteffort", "", "/kubepods-besteffort-pod"),
    ];
    classes
        .iter()
        .for_each(|(name, resources, _)| cluster.add_pod(&format!("name: {name}, {AGENT}"), "", resources));
    for (name, _, slice) in classes {
        assert_eq!(cluster.first_line(name), "13");
        let sandbox = cluster.sandbox(name, "agent-sandbox");
        assert!(sandbox["gated"] == true && sandbox["name"].to_string().contains(slice), "{sandbox}");
    }
    // Without NRI the container's name comes from the pod's status.
    cluster.until("kubectl -n agents wait --for=condition=Ready pod/burstable");
    assert_eq!(cluster.act_each("burstable", ["file mkdir /outside/d"]), [13]);
    let event = cluster.wait("the event", || {
        Some(cluster.on_node("paddock events --json --target /outside/d")).filter(|it| !it.is_empty())
    });
    assert!(event.contains(r#""name":"main""#) && event.contains(r#""name":"burstable""#), "{event}");
    cluster.try_on_node("paddock status").expect(
        0,
        &["nri is NOT being watched", "turn NRI on", "can start unconfined while the daemon is away"],
    );
    cluster.sh("kubectl -n agents delete pod guaranteed besteffort --wait=false");
}

fn with_the_daemon_down_a_job_is_reported_and_the_hook_blocks_a_pods_start(cluster: &mut Cluster) {
    let select = |os: &str| {
        format!(
            "kubectl -n paddock patch daemonset paddock -p 'spec: {{ template: {{ spec: {{ nodeSelector: {{ kubernetes.io/os: {os} }} }} }} }}'"
        )
    };
    cluster.sh(&select("none"));
    cluster.until("test -z \"$(kubectl -n paddock get pods -l app.kubernetes.io/instance=paddock -o name)\"");
    cluster.apply(&format!(
        "{{ apiVersion: v1, kind: Pod, metadata: {{ name: job, {AGENT} }},
           spec: {{ restartPolicy: Never, containers: [{{ name: main, image: '{TOOLS}', command: [act, file, create, /outside/f] }}] }} }}"
    ));
    cluster.add_pod(&format!("name: hooked, {AGENT}"), "runtimeClassName: paddock", "");
    cluster.until("kubectl -n agents wait --for=jsonpath={.status.phase}=Succeeded pod/job");
    assert_eq!(cluster.first_line("job"), "0");
    cluster.until("kubectl -n agents describe pod hooked | grep 'the daemon is not running'");

    cluster.sh(&select("linux"));
    assert_eq!(cluster.first_line("hooked"), "13");
    assert_eq!(cluster.sandbox("hooked", "agent-sandbox")["gated"], true);
    let open_files = |pod| cluster.until(&format!("kubectl -n agents exec {pod} -- sh -c 'ulimit -Hn'"));
    assert_eq!(open_files("hooked"), open_files("burstable"));
    let gaps = cluster
        .status("the gap", |status| status["gaps"].as_array().filter(|gaps| !gaps.is_empty()).cloned());
    assert!(gaps.len() == 1 && gaps[0]["pod"]["name"] == "job", "{gaps:?}");
    assert_eq!(cluster.metrics().sum("paddock_unguarded_starts_total"), 1);
}

/// The gate's pod gets an image without the gate, so only the copy that the runtime starts can hold `burstable`.
fn after_a_reboot_with_nri_each_pod_waits_for_the_daemon(cluster: &mut Cluster) {
    cluster.sh("kubectl -n agents label pod burstable agents.x-k8s.io/sandbox-name-hash-");
    cluster.until("kubectl -n agents describe pod burstable | grep HandOverRefused");
    let id = |pod: &str| {
        format!(
            "kubectl -n agents get pod {pod} -o 'jsonpath={{.status.containerStatuses[?(@.ready)].containerID}}'"
        )
    };
    let before = ["burstable", "hooked"].map(|pod| (pod, cluster.sh(&id(pod))));
    cluster.sh(&format!("kubectl -n paddock set image pod -l app.kubernetes.io/component=gate gate={TOOLS}"));
    cluster.reboot();
    for (pod, earlier) in before {
        cluster.until(&format!("{} | grep -v {earlier} | grep .", id(pod)));
        assert_eq!(cluster.first_line(pod), "13", "{pod}");
        assert_eq!(cluster.sandbox(pod, "agent-sandbox")["gated"], true, "{pod}");
    }
    cluster.await_held("burstable", "agent-sandbox");
    assert_eq!(cluster.metrics().sum("paddock_unguarded_starts_total"), 0);
}
