//! Keeps a secret current from a Kubernetes Secret.

use agent_kubernetes::{Client, SecretUpdate, SecretWatch};
use agent_policy::SecretKeyRef;
use agent_proxy::SecretText;

use super::cache::Cache;

pub async fn keep_current(
    client: &Client,
    SecretKeyRef { namespace, name, key }: &SecretKeyRef,
    cache: &Cache,
) {
    let namespace = namespace.as_deref().unwrap_or(client.namespace());
    let mut watch = SecretWatch::start(client, namespace, name, key);
    while let Some(update) = watch.next().await {
        match update {
            SecretUpdate::Value(content) => match SecretText::parse(&content) {
                Ok(value) => cache.store(value),
                // Emptying a key is a way to withdraw it.
                Err(defect) => cache
                    .withdraw(format!("cannot use the key {key} of the Secret {namespace}/{name}: {defect}")),
            },
            SecretUpdate::Missing(cause) => cache.withdraw(cause),
            SecretUpdate::Unknown(cause) => cache.fail(cause),
        }
    }
}
