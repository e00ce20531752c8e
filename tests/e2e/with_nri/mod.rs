//! The chart on a node with NRI, the cgroupfs driver and the start-up taint.

mod continuity;
mod credentials;
mod pods;
mod policies;
mod secrets;

use paddock_tests::{Cluster, HowTo, SITES_CA, TOOLS, check_cluster, manual, site};
use serde_json::Value;

const UPGRADE: &str = "helm upgrade paddock deploy/chart --namespace paddock --reuse-values";

#[test]
fn the_chart_confines_pods_from_its_install_to_its_removal() {
    check_cluster(&[
        ("install", install),
        ("containers", pods::every_container_is_confined_and_named),
        ("injection", pods::every_container_gets_the_authority_and_the_placeholder),
        ("network", pods::cluster_addresses_are_refused_while_dns_and_probes_work),
        ("events", pods::serious_violations_become_a_few_events_on_the_pod),
        ("bystanders", policies::paddocks_own_pods_are_left_alone),
        ("quick_start", follow_the_quick_start),
        ("resources", policies::an_invalid_resource_is_described_and_the_last_good_one_stays),
        ("absence", continuity::only_a_matched_pod_waits_for_the_daemon),
        ("labels", policies::labels_confine_and_hand_over_but_never_release),
        ("outages", continuity::an_upgrade_and_an_outage_leave_no_gap),
        ("load", load),
        ("secrets", secrets::a_secret_is_followed_as_far_as_a_role_allows),
        ("credentials", credentials::a_label_is_enough_and_the_secret_rotates),
        ("removal", removal),
    ]);
}

fn install(cluster: &mut Cluster) {
    // As systemd would, except on a node that is a container.
    cluster.on_node("grep -q paddock.node=1 /proc/cmdline || mount -t bpf bpf /sys/fs/bpf");
    // The Prometheus Operator's CRDs are not available here. These substitutes accept any fields.
    for (kind, plural) in [("PodMonitor", "podmonitors"), ("PrometheusRule", "prometheusrules")] {
        cluster.apply(&format!(
            "{{ apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{ name: {plural}.monitoring.coreos.com }},
              spec: {{ group: monitoring.coreos.com, scope: Namespaced, names: {{ kind: {kind}, plural: {plural} }}, versions: [{{ name: v1,
              served: true, storage: true, schema: {{ openAPIV3Schema: {{ type: object, x-kubernetes-preserve-unknown-fields: true }} }} }}] }} }}"
        ));
    }
    cluster.apply(&pods::agent());
    cluster.until("kubectl -n agents get events | grep 'untolerated taint'");
    let command = quick_start().block("sh");
    let command =
        command.lines().find(|line| line.starts_with("helm install")).expect("the manual's command");
    cluster.control_plane.run(&format!("{command} --set nri.enable=false")).expect(1, &["schema", "enable"]);
    cluster.sh("kubectl create namespace paddock");
    cluster.put_secret("paddock", "files", "ca.pem", &cluster.on_node(&format!("cat {SITES_CA}")));
    cluster.sh(&format!(
        "{command} -f - <<'END'
        secret: files
        caKey: ca.pem
        startupTaint: {{ enabled: true }}
        podMonitor: {{ enabled: true }}
        prometheusRule: {{ enabled: true }}
        dashboards: {{ enabled: true }}
        clusterNetworks: [{}/28]
        minReadySeconds: 0
        probes: {{ periodSeconds: 5, timeoutSeconds: 60, startupFailures: 100, livenessFailures: 100 }}
        policies: {{ filed.yaml: {{ version: 1, name: filed, match: [pod: {{ labels: {{ role: filed }} }}] }} }}
END
        kubectl wait --for=condition=Established crd/sandboxpolicies.paddock.internal
        kubectl apply -f examples/kubernetes
        kubectl patch sandboxpolicy agent-sandbox --type=merge \
            -p 'spec: {{ network: {{ default: deny }}, credentials: [{{ host: api.test, env: API_KEY, file: /etc/paddock/secrets/key }}] }}'",
        site(128)
    ));
    cluster.await_paddock();
    cluster.until("kubectl -n agents wait --for=condition=Ready pod/agent-0");
    let read = |what: &str| cluster.sh(&format!("kubectl -n paddock get {what}"));
    cluster
        .status("the gate", |status| status["kubernetes"]["warnings"].as_array()?.is_empty().then_some(()));
    assert!(!read("daemonset -o json").contains("privileged"));
    assert!(read("prometheusrule/paddock -o json").contains("PaddockEnforcementLost"));
    assert_eq!(read("configmap -l grafana_dashboard=1 -o name").lines().count(), 3);
    assert_eq!(read("podmonitor/paddock -o jsonpath={..port}"), "http");
}

/// Checks the node's requests against the API server's audit log.
fn load(cluster: &mut Cluster) {
    let requests = || {
        Vec::from_iter(
            cluster
                .control_plane
                .file("audit.log")
                .lines()
                .map(|line| serde_json::from_str::<Value>(line).expect("JSON")),
        )
    };
    let all = requests();
    let of_pods = Vec::from_iter(all.iter().filter(|request| request["objectRef"]["resource"] == "pods"));
    let is_for_node = |request: &&Value| {
        request["requestURI"].to_string().contains("fieldSelector=spec.nodeName%3Dlocalhost&")
    };
    assert!(!of_pods.is_empty() && of_pods.iter().all(is_for_node), "{of_pods:#?}");
    let mut counts = std::collections::BTreeMap::new();
    for request in &all {
        *counts
            .entry(format!("{} {}", request["verb"], request["objectRef"]["resource"]).replace('"', ""))
            .or_insert(0) += 1;
    }
    println!("measured: requests of three daemons, with two outages: {counts:?}");

    // A quiet watch may be renewed at any time.
    let asked = || requests().iter().filter(|request| request["verb"] != "watch").count();
    let before = asked();
    cluster.sh(
        "for round in $(seq 20); do kubectl -n agents annotate pod agent-0 --overwrite round=$round; done
        kubectl -n agents label pod agent-0 seen=yes",
    );
    cluster.status("the last change", |status| status.to_string().contains(r#""seen":"yes""#).then_some(()));
    let metrics = cluster.metrics();
    assert_eq!(asked(), before);
    assert!(metrics.sum("paddock_kubernetes_requests_total verb=watch") >= 3);
    let series = |has: &dyn Fn(&str) -> bool| {
        metrics.0.lines().filter(|line| !line.starts_with('#') && has(line)).count()
    };
    let of_sandbox = |line: &str| line.starts_with("paddock_sandbox_");
    println!(
        "measured: series: {} of the node, {} of a policy, {} of a pod with one container, {} of the busiest pod",
        series(&|line| !line.contains("policy=\"")),
        series(&|line| line.contains(r#"policy="claimed""#) && !of_sandbox(line)),
        series(&|line| line.contains(r#"pod="pooled""#)),
        series(&|line| line.contains(r#"pod="agent-0""#)),
    );
}

fn quick_start() -> HowTo {
    manual!("getting-started/kubernetes.md").replace("busybox", TOOLS)
}

/// `install` has taken the first step. This comes before the daemon is killed, which leaves a gap among the events.
fn follow_the_quick_start(cluster: &mut Cluster) {
    let follow = |heading| {
        quick_start()
            .section(heading)
            .follow_with(|script| cluster.control_plane.run(&format!("cd\n{script}")))
    };
    follow("2. Apply a policy");
    cluster.until("kubectl -n demo get serviceaccount default");
    follow("3. Start a pod");
    follow("4. See what happened");
}

fn removal(cluster: &mut Cluster) {
    assert_eq!(cluster.act_each("agent-0", [pods::FORBIDDEN]), [libc::EACCES]);
    cluster.sh(&manual!("guides/upgrade.md").section("Remove Paddock from a cluster").block("sh"));
    assert_eq!(
        cluster.on_node(
            "ls /sys/fs/bpf /sys/fs/cgroup /opt/nri/plugins | grep -c paddock || true; bpftool link show"
        ),
        "0"
    );
    assert_eq!(cluster.act_each("agent-0", [pods::FORBIDDEN]), [0]);
}
