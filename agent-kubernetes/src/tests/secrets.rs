//! The watch of one Secret.

use base64::{Engine, engine::general_purpose::STANDARD};

use super::*;

const SECRETS: &str = "secrets";

fn secret(version: u32, key: &str, value: &str) -> Value {
    let mut secret = object("model", version);
    secret["data"] = json!({ key: STANDARD.encode(value) });
    secret
}

async fn start() -> (MockApiServer, SecretWatch) {
    let server = MockApiServer::start().await;
    let watch = SecretWatch::start(&server.client(), "team", "model", "key");
    (server, watch)
}

async fn next(watch: &mut SecretWatch) -> String {
    match tokio::time::timeout(std::time::Duration::from_secs(120), watch.next()).await.unwrap().unwrap() {
        SecretUpdate::Value(value) => String::from_utf8(value).unwrap(),
        SecretUpdate::Missing(cause) => format!("missing: {cause}"),
        SecretUpdate::Unknown(cause) => format!("unknown: {cause}"),
    }
}

#[tokio::test]
async fn only_the_named_secret_is_asked_for_and_each_change_arrives() {
    let (mut server, mut watch) = start().await;
    let check = |request: testing::MockRequest| {
        assert_eq!(request.uri.path(), "/api/v1/namespaces/team/secrets");
        assert_eq!(request.parameter("fieldSelector"), Some("metadata.name%3Dmodel"));
        request
    };
    check(server.request(SECRETS).await)
        .list(&json!({ "resourceVersion": "1" }), &[secret(1, "key", "first")]);
    let events = check(server.request(SECRETS).await).watch();
    assert_eq!(next(&mut watch).await, "first");
    for (kind, object, expected) in [
        ("MODIFIED", secret(2, "key", "second"), "second"),
        (
            "MODIFIED",
            secret(3, "KEY", "third"),
            r#"missing: the Secret team/model has no key "key"; its keys are ["KEY"]"#,
        ),
        ("DELETED", secret(4, "key", "third"), "missing: the Secret team/model does not exist"),
        ("ADDED", secret(5, "key", "fourth"), "fourth"),
    ] {
        events.send(kind, object);
        assert_eq!(next(&mut watch).await, expected);
    }
}

#[tokio::test]
async fn a_refusal_withdraws_the_value_and_an_outage_does_not() {
    let (mut server, mut watch) = start().await;
    // A Role that allows only the list must not yield a value whose deletion would go unnoticed.
    server.request(SECRETS).await.list(&json!({ "resourceVersion": "1" }), &[secret(1, "key", "first")]);
    server.request(SECRETS).await.respond(403, failure(403, "cannot watch"));
    assert_eq!(
        next(&mut watch).await,
        "missing: Paddock's service account needs a Role in the namespace team that lets it list and watch the Secret model: \
         the API server answered 403 Forbidden: cannot watch"
    );
    let events = server.list_and_watch(SECRETS, &[secret(1, "key", "first")]).await;
    assert_eq!(next(&mut watch).await, "first");

    drop(events);
    server.request(SECRETS).await.respond(503, failure(503, "later"));
    assert!(next(&mut watch).await.starts_with("unknown: cannot watch the Secret team/model: "));
    let _events = server.request(SECRETS).await.watch();
    assert_eq!(next(&mut watch).await, "first");
}

#[tokio::test]
async fn a_refusal_in_the_daemons_own_namespace_names_the_charts_value() {
    let mut server = MockApiServer::start().await;
    let client = server.client();
    let mut watch = SecretWatch::start(&client, client.namespace(), "model", "key");
    server.request(SECRETS).await.respond(403, failure(403, "cannot list"));
    let cause = next(&mut watch).await;
    assert!(cause.starts_with("missing: "), "{cause}");
    assert!(cause.contains("add model to the chart's `credentialSecrets` value"), "{cause}");
}
