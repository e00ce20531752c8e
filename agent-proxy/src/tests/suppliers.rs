//! Secrets that the daemon supplies.

use std::sync::Arc;

use super::fixture::{Fixture, SECRET};
use crate::{SecretSource, SecretSupplier, SecretText, SuppliedSecret};

struct Fixed(Result<&'static str, &'static str>);

impl SecretSupplier for Fixed {
    fn id(&self) -> &str {
        "vault"
    }

    fn current(&self) -> SuppliedSecret<'_> {
        Box::pin(async { Ok(SecretText::parse(self.0?.as_bytes()).unwrap()) })
    }
}

fn supply(fixture: &Fixture, outcome: Result<&'static str, &'static str>) {
    fixture.state().credentials[0].source = SecretSource::Supplied(Arc::new(Fixed(outcome)));
}

#[tokio::test]
async fn a_supplied_secret_is_sent_and_its_previous_value_is_still_redacted() {
    let fixture = Fixture::with_credential().await;
    for secret in [SECRET, "sk-second-0123456789"] {
        supply(&fixture, Ok(secret));
        let (mut client, mut server, request) = fixture.exchange("GET /", "").await;
        assert_eq!(request.header("authorization"), [format!("Bearer {secret}")]);
        server.reply("", SECRET).await;
        assert_eq!(client.message().await.body, "*".repeat(SECRET.len()));
        assert_eq!(fixture.report().credentials, ["api"]);
    }
}

#[tokio::test]
async fn only_the_report_says_why_a_supplier_has_no_secret() {
    let fixture = Fixture::with_credential().await;
    supply(&fixture, Err("the Secret is gone"));
    let mut client = fixture.inspected("api.test").await;
    client.send(fixture.request("GET /", "")).await;
    assert_eq!(fixture.tls_server("api.test").await.rest().await, b"");
    assert_eq!(client.message().await.body, "paddock: the secret of credential \"api\" cannot be used\n");
    assert!(fixture.report().failure.unwrap().ends_with(": the Secret is gone"));
}
