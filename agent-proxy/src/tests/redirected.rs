//! Connections that the kernel has redirected, which have no CONNECT and no token.

use std::{net::Ipv4Addr, time::Duration};

use agent_common::violation::Kind;

use super::{
    fixture::{Fixture, SECRET, allowed},
    peer::{build_client_hello, with_timeout},
};
use crate::{
    Host, Inspection, OriginalDestination, Outcome, client_hello::ACCESS_DENIED_ALERT, limits::Limits,
};

/// Nothing listens there.
const CLOSED: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

fn redirect(fixture: &Fixture, address: Ipv4Addr, resolved_for: &str) {
    let hosts = vec![Host::parse(resolved_for).unwrap()];
    fixture.state().original = Some(OriginalDestination { address: (address, fixture.port).into(), hosts });
}

#[tokio::test]
async fn a_request_gets_the_credential_without_a_token() {
    let fixture = Fixture::with_credential().await;
    redirect(&fixture, Ipv4Addr::LOCALHOST, "api.test");
    let mut client = fixture.client("").await.start_tls("api.test", &fixture.keys).await.unwrap();
    let tunnel = with_timeout(fixture.next_report()).await;
    assert_eq!((tunnel.target.to_string(), tunnel.outcome), (fixture.fill("api.test:PORT"), allowed("host")));
    client.send(fixture.request("GET /v1", "")).await;
    let mut server = fixture.tls_server("api.test").await;
    assert_eq!(server.head().await.header("authorization"), [format!("Bearer {SECRET}")]);
    server.reply("", "hello").await;
    client.message().await.assert(200, "hello");
}

#[tokio::test]
async fn plain_http_is_checked_and_gets_no_credential() {
    let fixture = Fixture::with_credential().await;
    redirect(&fixture, Ipv4Addr::LOCALHOST, "api.test");
    fixture.ask(&fixture.request("GET /v1", "")).await.assert(403, "takes no plain HTTP");
    fixture.state().credentials.clear();
    fixture.ask(&fixture.request("GET /admin", "")).await.assert(403, "no path");
    let mut client = fixture.client(&fixture.request("GET /v1", "")).await;
    fixture.server().await.reply("", "hello").await;
    client.message().await.assert(200, "hello");
}

#[tokio::test]
async fn the_sandboxs_address_is_used_only_for_the_host_that_resolved_to_it() {
    for (original, resolved_for, found, lookups) in [
        (Ipv4Addr::LOCALHOST, "api.test", CLOSED, 0),
        (CLOSED, "api.test", Ipv4Addr::LOCALHOST, 1),
        (Ipv4Addr::LOCALHOST, "other.test", Ipv4Addr::LOCALHOST, 1),
    ] {
        let fixture = Fixture::new(Inspection::Checked).await;
        fixture.state().addresses = vec![found];
        redirect(&fixture, original, resolved_for);
        let (mut client, hello) = (fixture.client("").await, build_client_hello("api.test"));
        client.send(&hello).await;
        assert_eq!(fixture.server().await.bytes(hello.len()).await, hello);
        assert!(lookups == 0 || fixture.state().lookups == ["api.test"]);
    }
}

#[tokio::test]
async fn the_sandboxs_address_must_pass_the_rules_too() {
    let fixture = Fixture::new(Inspection::Checked).await;
    fixture.state().refused_addresses = vec![(Ipv4Addr::LOCALHOST, Kind::Private)];
    redirect(&fixture, Ipv4Addr::LOCALHOST, "api.test");
    let mut client = fixture.client("").await;
    client.send(build_client_hello("api.test")).await;
    assert_eq!(client.rest().await, ACCESS_DENIED_ALERT);
    fixture.assert_denied("no address");
}

#[tokio::test]
async fn a_connection_that_names_no_host_is_denied_under_the_name_that_was_looked_up() {
    let fixture = Fixture::new(Inspection::Open).await;
    redirect(&fixture, Ipv4Addr::LOCALHOST, "api.test");
    let by_address = b"GET / HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".to_vec();
    for first_message in [b"SSH-2.0-client\r\n".to_vec(), build_client_hello("127.0.0.1"), by_address] {
        let mut client = fixture.client("").await;
        client.send(first_message).await;
        assert!(!client.rest().await.is_empty());
        assert_eq!(fixture.state().reports[0].host.as_deref(), Some("api.test"));
        fixture.assert_denied("must be TLS or HTTP, and name the host");
    }
}

#[tokio::test]
async fn a_connection_that_sends_nothing_is_no_violation() {
    let fixture = Fixture::new(Inspection::Inspected).await;
    redirect(&fixture, Ipv4Addr::LOCALHOST, "api.test");
    let mut client = fixture.client("").await;
    client.close_sending().await;
    assert_eq!(client.rest().await, b"");
    assert!(fixture.state().reports.is_empty());
}

#[tokio::test]
async fn audit_mode_reports_and_relays_another_protocol_until_the_policy_enforces() {
    let fixture = Fixture::new(Inspection::Checked).await;
    fixture.state().is_audited = true;
    redirect(&fixture, Ipv4Addr::LOCALHOST, "api.test");
    let mut client = fixture.client("SSH-2.0-client\r\n").await;
    let mut server = fixture.server().await;
    assert_eq!(server.bytes(7).await, b"SSH-2.0");
    assert!(matches!(fixture.report().outcome, Outcome::Audited(_)));
    fixture.change_policy(|state| state.is_audited = false);
    assert_eq!(client.rest().await, b"");
}

#[tokio::test]
async fn a_client_that_waits_for_the_server_to_speak_has_an_event() {
    let limits = Limits { handshake_timeout: Duration::from_millis(1), ..Limits::default() };
    let fixture = Fixture::limited(Inspection::Checked, limits).await;
    redirect(&fixture, Ipv4Addr::LOCALHOST, "api.test");
    fixture.ask("").await.assert(504, "must be TLS or HTTP");
    assert!(fixture.report().failure.is_some());
}
