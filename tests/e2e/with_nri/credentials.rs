//! A pod with nothing but a label calls a TLS server with a key that it never holds.

use paddock_tests::{Cluster, manual};

const POD: &str = "kubectl -n agents exec assistant --";

/// Follows the guide. The mock returns the header that it got, and the proxy redacts only the real key, by as many
/// stars as it has characters.
pub fn a_label_is_enough_and_the_secret_rotates(cluster: &mut Cluster) {
    let guide = manual!("guides/credentials.md").section("In a cluster");
    cluster.sh(&format!("cd; echo sk-0123456789 >key\n{}", guide.block("bash")));
    cluster.apply(&guide.block("yaml").replace("\nspec:\n", "\nspec:\n  profiles: [codex]\n"));
    cluster.status("the policy", |status| {
        status["policies"].as_array()?.iter().any(|policy| policy["name"] == "assistant").then_some(())
    });
    cluster.add_pod("name: assistant, namespace: agents, labels: { role: assistant }", "", "");
    cluster.first_line("assistant");

    let call =
        format!(r#"{POD} sh -c 'curl -sS -H "Authorization: Bearer $API_KEY" https://api.test/v1/echo'"#);
    let echo_of = |key: &str| format!("you sent Bearer {}", "*".repeat(key.len()));
    assert_eq!(cluster.sh(&call), echo_of("sk-0123456789"));
    let environment = cluster.sh(&format!("{POD} cat /proc/1/environ"));
    assert!(environment.contains("API_KEY=paddock-placeholder"), "{environment}");
    assert!(!environment.to_lowercase().contains("proxy") && !environment.contains("sk-0"), "{environment}");
    let refused = "touch /etc/codex/own; grep -c -e --hook /etc/codex/requirements.toml; paddock why";
    let told = cluster.sh(&format!("{POD} sh -c '{refused}' 2>/dev/null"));
    assert!(told.starts_with("4\n") && told.contains(r#"denied create "/etc/codex/own""#), "{told}");

    let rotated = "sk-rotated-0123456789";
    cluster.put_secret("paddock", "paddock-credentials", "api", rotated);
    cluster.wait("the new key", || (cluster.sh(&call) == echo_of(rotated)).then_some(()));
    cluster.sh(
        "kubectl -n agents delete pod assistant --now --wait=false; kubectl delete sandboxpolicy assistant",
    );
}
