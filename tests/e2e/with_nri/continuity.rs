//! Enforcement continues while the daemon and the API server restart and a pod keeps attempting forbidden writes.

use paddock_tests::Cluster;

use super::{
    UPGRADE,
    pods::{FORBIDDEN, LABEL},
};

/// The daemon is stopped until the runtime has dropped it, and then killed. Its successor has no permission to read
/// pods, so it starts from its stored state, and only NRI can report the pod that has waited.
pub fn only_a_matched_pod_waits_for_the_daemon(cluster: &mut Cluster) {
    cluster.sh(&format!(
        "kubectl -n agents exec agent-0 -c main -- sh -c 'for round in $(seq 5000); do
            echo $(act {FORBIDDEN}) $(act file create /tmp/f); test -e /tmp/stop && break; sleep 0.5
        done >/tmp/rounds 2>&1 </dev/null &'
        kubectl patch clusterrolebinding paddock --type=merge -p 'subjects: []'"
    ));
    cluster.signal_daemon("STOP");
    cluster.add_pod("name: pooled, namespace: agents, labels: { pool: warm }", "restartPolicy: Never", "");
    cluster.add_pod(&format!("name: system, namespace: kube-system, labels: {{ {LABEL} }}"), "", "");
    cluster.await_held("pooled", "warm");
    assert_eq!(cluster.first_line("system -n kube-system"), "0");
    cluster.signal_daemon("KILL");
    let sources = cluster.status("NRI", |status| {
        Some(status["kubernetes"]["sources"].clone())
            .filter(|sources| sources.get("nri").is_some_and(|fault| fault.is_null()))
    });
    assert!(sources["pods"].to_string().contains("403"), "{sources}");
    assert_eq!(cluster.first_line("pooled"), "13");
    assert_eq!(cluster.sandbox("pooled", "warm")["gated"], true);
    assert_eq!(cluster.act_each("system -n kube-system", ["file create /outside/g"]), [0]);
    cluster.sh("kubectl -n kube-system delete pod system --wait=false");
    cluster.sh("kubectl patch clusterrolebinding paddock --type=merge -p 'subjects: [{ kind: ServiceAccount, name: paddock, namespace: paddock }]'");
    await_sources(cluster);
}

fn await_sources(cluster: &Cluster) {
    cluster.status("every source", |status| {
        status["kubernetes"]["sources"].as_object()?.values().all(|fault| fault.is_null()).then_some(())
    });
}

/// At this point the resource `agent-sandbox` is still invalid, and `pooled` has lost its label.
pub fn an_upgrade_and_an_outage_leave_no_gap(cluster: &mut Cluster) {
    let ui = "kubectl -n paddock exec daemonset/paddock -- paddock ui";
    let link = cluster.until(ui);
    cluster.sh(&format!("{UPGRADE} --set probes.periodSeconds=6"));
    cluster.await_paddock();
    // The token outlasts the pod. A port forward ends at the node's loopback, as these requests do.
    let token = link.strip_prefix("http://127.0.0.1:9744/#token=").expect("a link for a port forward");
    let codes = [token, "wrong"].map(|token| {
        cluster.on_node(&format!(
            "curl -so /dev/null -w %{{http_code}} -H 'Authorization: Bearer {token}' 127.0.0.1:9744/api/v1/events"
        ))
    });
    assert_eq!(codes, ["200", "401"]);
    assert!(cluster.sandbox("pooled", "claimed")["caveat"].to_string().contains("handOverTo"));
    await_sources(cluster);

    // A restarted API server cannot resume a watch from before its last write.
    cluster.sh("kubectl create configmap write");
    cluster.control_plane.kill_api_server();
    cluster.status("the outage", |status| status["kubernetes"]["sources"]["pods"].as_str().map(drop));
    assert_eq!(cluster.on_node("curl -so /dev/null -w %{http_code} 127.0.0.1:9744/readyz"), "200");
    cluster.control_plane.start_api_server();
    cluster.sh("kubectl delete sandboxpolicy own");
    await_sources(cluster);
    let status = cluster.status("the deletion", |status| {
        status["policies"].as_array()?.iter().all(|policy| policy["name"] != "own").then(|| status.clone())
    });
    assert!(status["kubernetes"]["watches_expired"].as_u64() > Some(0), "{status}");

    let rounds =
        cluster.until("kubectl -n agents exec agent-0 -c main -- sh -c 'echo >/tmp/stop; cat /tmp/rounds'");
    assert!(rounds.lines().count() > 10 && rounds.lines().all(|round| round == "13 0"), "{rounds}");
    assert_eq!(cluster.sandbox("agent-0", "agent-sandbox")["gated"], true);
}
