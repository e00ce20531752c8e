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
    let expect = |faults: [&str; 2]| {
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
    cluster.put_secret("paddock", "model-api", "token", "sk-first-0123456789\n");
    cluster.put_secret("agents", "model-api", "other", "sk-first-0123456789");
    set_credentials(
        "[{ host: a.test, secretKeyRef: { name: model-api, key: token } },
          { host: b.test, secretKeyRef: { namespace: agents, name: model-api, key: token } }]",
    );
    expect(["", "needs a Role in the namespace agents"]);

    cluster.sh(&manual!("reference/kubernetes.md").section("Credentials from Secrets").block("sh"));
    cluster.sh("kubectl -n paddock delete secret model-api");
    expect(["the Secret paddock/model-api does not exist", "has no key \"token\""]);
    cluster.put_secret("agents", "model-api", "token", "sk-second-0123456789");
    expect(["does not exist", ""]);
    set_credentials("null");
}
