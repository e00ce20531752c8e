//! Credentials from Kubernetes Secrets, with the real API server's RBAC.

use paddock_tests::{Cluster, manual};

/// The pod `pooled` runs under `claimed`.
pub fn a_secret_is_followed_as_far_as_a_role_allows(cluster: &mut Cluster) {
    let set_credentials = |list: &str| {
        cluster.sh(&format!(
            "kubectl patch sandboxpolicy claimed --type=merge -p 'spec: {{ credentials: {list} }}'"
        ))
    };
    // An empty `fault` waits for a secret that can be sent.
    let expect = |faults: [&str; 3]| {
        cluster.status(&format!("the faults {faults:?}"), |status| {
            let policy = status["policies"].as_array()?.iter().find(|it| it["name"] == "claimed")?;
            let mut pairs = policy["credentials"].as_array()?.iter().zip(faults);
            let holds = pairs.all(|(it, fault)| match fault {
                "" => it["available"] == true && it["fault"].is_null(),
                fault => {
                    it["available"] == false && it["fault"].as_str().is_some_and(|it| it.contains(fault))
                }
            });
            holds.then_some(())
        })
    };
    cluster.put_secret("paddock", "paddock-credentials", "token", "sk-first-0123456789\n");
    cluster.put_secret("paddock", "unrelated", "token", "sk-first-0123456789");
    cluster.put_secret("agents", "model-api", "other", "sk-first-0123456789");
    set_credentials(
        "[{ host: a.test, secretKeyRef: { name: paddock-credentials, key: token } },
          { host: b.test, secretKeyRef: { namespace: agents, name: model-api, key: token } },
          { host: c.test, secretKeyRef: { name: unrelated, key: token } }]",
    );
    let unlisted = "add unrelated to the chart's `credentialSecrets` value";
    expect(["", "needs a Role in the namespace agents", unlisted]);

    cluster.sh(&manual!("reference/kubernetes.md").section("Credentials from Secrets").block("sh"));
    cluster.sh("kubectl -n paddock delete secret paddock-credentials unrelated");
    expect(["the Secret paddock/paddock-credentials does not exist", "has no key \"token\"", unlisted]);
    cluster.put_secret("agents", "model-api", "token", "sk-second-0123456789");
    expect(["does not exist", "", unlisted]);
    set_credentials("null");
}
