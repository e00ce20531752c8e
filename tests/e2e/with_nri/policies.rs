//! Which pods a policy matches, and how an invalid policy is handled.

use libc::EACCES;
use paddock_tests::Cluster;

use super::pods::{FORBIDDEN, LABEL};

fn policy(name: &str, spec: &str) -> String {
    format!(
        "{{ apiVersion: paddock.internal/v1, kind: SandboxPolicy, metadata: {{ name: {name} }}, spec: {spec} }}"
    )
}

pub fn paddocks_own_pods_are_left_alone(cluster: &mut Cluster) {
    cluster.apply(&policy("own", "{ match: [pod: { namespace: paddock }] }"));
    let own = cluster.status("the policy", |status| {
        status["policies"].as_array()?.iter().find(|it| it["name"] == "own").cloned()
    });
    assert_eq!(own["pod_matches"][0]["sandboxes"], 0);
}

pub fn an_invalid_resource_is_described_and_the_last_good_one_stays(cluster: &mut Cluster) {
    let patch =
        |spec: &str| format!("kubectl patch sandboxpolicy agent-sandbox --type=merge -p 'spec: {spec}'");
    cluster.control_plane.run(&patch("{ mode: lax }")).expect(1, &["spec.mode", "Unsupported value"]);
    cluster.sh(&patch("{ files: { write: [/outside], secrets: [/tmp] } }"));
    let described = cluster
        .until("kubectl describe sandboxpolicy agent-sandbox | grep -A3 'Message:.*spec.files.secrets'");
    assert!(
        described.contains("The last good spec stays in force")
            && described.contains("did you mean `secret`"),
        "{described}"
    );
    assert_eq!(cluster.act_each("agent-0", [FORBIDDEN, "file create /tmp/f"]), [EACCES, 0]);
    assert!(cluster.metrics().0.contains("paddock_policy_rejected 1"));
}

/// The pod `pooled` began under `warm`.
pub fn labels_confine_and_hand_over_but_never_release(cluster: &mut Cluster) {
    let label = |pod: &str, change: &str| {
        cluster.sh(&format!("kubectl -n agents label pod {pod} --overwrite {change}"))
    };
    let fetch =
        || cluster.control_plane.run("kubectl -n agents exec pooled -- wget -qO /dev/null pkg.test").code;
    label("pooled", &format!("pool- {}", LABEL.replace(": ", "=")));
    cluster.until("kubectl -n agents describe pod pooled | grep 'HandOverRefused.*stays under policy warm'");
    assert_eq!(fetch(), Some(1));
    label("pooled", "pool=claimed agents.x-k8s.io/sandbox-name-hash-");
    cluster.sandbox("pooled", "claimed");
    assert_eq!(fetch(), Some(0));
    label("pooled", "pool-");

    label("late", "role=filed");
    assert_eq!(cluster.sandbox("late", "filed")["gated"], false);
    cluster.until("kubectl -n agents describe pod late | grep NotGated");
    assert_eq!(
        [cluster.act_each("late", [FORBIDDEN]), cluster.act_each("pooled", [FORBIDDEN])],
        [[EACCES]; 2]
    );
}
