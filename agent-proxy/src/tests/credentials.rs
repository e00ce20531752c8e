//! Who gets a secret injected, and where it goes.

use std::{fs, time::Duration};

use agent_common::violation::{Action, Kind};
use base64::{Engine, engine::general_purpose::STANDARD};

use super::{
    fixture::{Fixture, HOUR, SECRET, presenting},
    peer::with_timeout,
};

#[tokio::test]
async fn the_secret_replaces_whatever_the_client_put_in_its_header() {
    let fixture = Fixture::with_credential().await;
    let headers = "Authorization: a\r\nAuthorization: b\r\nConnection: authorization\r\n\
        Accept-Encoding: gzip\r\nRange: bytes=0-3\r\nIf-Range: x\r\n";
    let (mut client, mut server, request) = fixture.exchange("GET /", headers).await;
    assert_eq!(request.header("authorization"), [format!("Bearer {SECRET}")]);
    assert_eq!(request.header("accept-encoding"), ["identity"]);
    assert_eq!(request.head.lines().count(), 4, "{request:?}");
    server.reply("", "").await;
    client.message().await.assert(200, "");
    assert_eq!(fixture.report().credentials, ["api"]);
}

#[tokio::test]
async fn a_key_in_another_header_is_removed_only_for_a_profiles_api() {
    for (is_only_key, passed) in [(false, 1), (true, 0)] {
        let fixture = Fixture::with_credential().await;
        fixture.state().credentials[0].is_only_key = is_only_key;
        let (_client, _server, request) = fixture.exchange("GET /", "X-Api-Key: theirs\r\n").await;
        assert_eq!(request.header("x-api-key").len(), passed);
        assert_eq!(request.header("authorization"), [format!("Bearer {SECRET}")]);
    }
}

#[tokio::test]
async fn a_user_name_selects_basic_authentication_and_its_echo_is_redacted() {
    let fixture = Fixture::with_credential().await;
    fixture.state().credentials[0].username = Some("git".to_owned());
    let (mut client, mut server, request) = fixture.exchange("GET /", "").await;
    let pair = STANDARD.encode(format!("git:{SECRET}"));
    assert_eq!(request.header("authorization"), [format!("Basic {pair}")]);
    server.reply("", &pair).await;
    assert_eq!(client.message().await.body, "*".repeat(pair.len()));
}

#[tokio::test]
async fn a_missing_token_is_asked_for_as_noise_and_a_bad_one_is_a_warning() {
    let fixture = Fixture::with_credential().await;
    for start in ["CONNECT api.test:PORT", "GET https://api.test:PORT/"] {
        let challenge = fixture.ask(&fixture.request(start, "")).await;
        challenge.assert(407, "token");
        assert_eq!(challenge.header("proxy-authenticate"), ["Basic realm=\"paddock\""]);
        assert_eq!(fixture.report().outcome.violation(), Some((Kind::NetworkNoise, Action::Denied)));
        for (token, cause) in [
            ("guess".to_owned(), "not made for this sandbox"),
            (fixture.keys.token("/sandboxes/2", HOUR), "not made for this sandbox"),
            (fixture.public_ca.token("/sandboxes/1", HOUR), "not made for this sandbox"),
            (fixture.keys.token("/sandboxes/1", Duration::ZERO), "expired"),
        ] {
            fixture.ask(&fixture.request(start, &presenting(&token))).await.assert(407, cause);
            fixture.assert_denied(cause);
        }
    }
    assert!(fixture.state().lookups.is_empty());
}

#[tokio::test]
async fn the_token_is_checked_for_each_request_in_a_tunnel() {
    let fixture = Fixture::with_credential().await;
    // With no credential yet, the expired token opens the tunnel.
    let credentials = std::mem::take(&mut fixture.state().credentials);
    let client =
        fixture.tunnel("api.test", &presenting(&fixture.keys.token("/sandboxes/1", Duration::ZERO))).await;
    let mut client = client.start_tls("api.test", &fixture.keys).await.unwrap();
    with_timeout(fixture.next_report()).await;
    fixture.state().credentials = credentials;
    client.send(fixture.request("GET /", "")).await;
    client.message().await.assert(407, "expired");
    fixture.assert_denied("expired");
}

#[tokio::test]
async fn a_token_that_expires_inside_a_tunnel_gets_no_more_secrets() {
    let fixture = Fixture::with_credential().await;
    let (mut client, mut server, _) = fixture.exchange("GET /", "").await;
    server.reply("", "").await;
    client.message().await.assert(200, "");
    assert_eq!(fixture.report().credentials, ["api"]);
    fixture.state().time_skipped = 2 * HOUR;
    client.send(fixture.request("GET /", "")).await;
    client.message().await.assert(407, "expired");
    fixture.assert_denied("expired");
    assert_eq!(server.rest().await, b"");
}

#[tokio::test]
async fn a_redirect_is_not_followed_and_the_next_host_gets_no_secret() {
    let fixture = Fixture::with_credential().await;
    let token = presenting(&fixture.keys.token("/sandboxes/1", HOUR));
    let mut client = fixture.client(&fixture.request("GET https://api.test:PORT/", &token)).await;
    let mut server = fixture.tls_server("api.test").await;
    assert!(server.head().await.head.contains(SECRET));
    server
        .send(format!(
            "HTTP/1.1 302 Found\r\nLocation: https://other.test/?{SECRET}\r\nContent-Length: 0\r\n\r\n"
        ))
        .await;
    assert_eq!(
        client.message().await.header("location"),
        [format!("https://other.test/?{}", "*".repeat(SECRET.len()))]
    );
    assert_eq!(fixture.state().lookups, ["api.test"]);
    client
        .send(
            fixture.fill(&format!(
                "GET https://other.test:PORT/ HTTP/1.1\r\nHost: other.test:PORT\r\n{token}\r\n"
            )),
        )
        .await;
    let request = fixture.tls_server("other.test").await.head().await;
    assert_eq!(request.head, fixture.fill("GET / HTTP/1.1\r\nHost: other.test:PORT\r\n"));
}

#[tokio::test]
async fn an_upstream_with_an_invalid_certificate_gets_nothing() {
    let fixture = Fixture::with_credential().await;
    for (host, issuer) in [("other.test", &fixture.public_ca), ("api.test", &*fixture.keys)] {
        let mut client = fixture.inspected("api.test").await;
        client.send(fixture.request("GET /", "")).await;
        assert!(fixture.server().await.accept_tls(host, issuer).await.is_err());
        client.message().await.assert(502, "invalid peer certificate");
        assert!(fixture.report().credentials.is_empty());
    }
}

#[tokio::test]
async fn requests_that_would_expose_the_secret_are_refused_even_in_audit_mode() {
    let fixture = Fixture::with_credential().await;
    fixture.state().is_audited = true;
    let token = presenting(&fixture.keys.token("/sandboxes/1", HOUR));
    for (start, header, cause) in [
        ("GET http://api.test:PORT/", "", "plain HTTP"),
        ("TRACE https://api.test:PORT/", "", "TRACE"),
        ("GET https://api.test:PORT/", "Upgrade: h2c\r\n", "upgrade"),
        ("POST https://api.test:PORT/", "Upgrade: websocket\r\n", "upgrade"),
        ("GET http://api.test:PORT/", "Upgrade: websocket\r\n", "plain HTTP"),
    ] {
        fixture.ask(&fixture.request(start, &format!("{token}{header}"))).await.assert(403, cause);
        fixture.assert_denied(cause);
    }
    let mut client = fixture.tunnel("api.test", &token).await;
    client.send(fixture.request("GET /", "")).await;
    client.message().await.assert(403, "plain HTTP");
    assert!(fixture.state().lookups.is_empty());
}

#[tokio::test]
async fn a_missing_secret_stops_the_request_and_only_the_report_names_the_file() {
    let fixture = Fixture::with_credential().await;
    let file = fixture.directory.path().join("secret").display().to_string();
    fs::remove_file(&file).unwrap();
    let mut client = fixture.inspected("api.test").await;
    client.send(fixture.request("GET /", "")).await;
    assert_eq!(fixture.tls_server("api.test").await.rest().await, b"");
    assert_eq!(client.message().await.body, "paddock: the secret of credential \"api\" cannot be used\n");
    assert!(fixture.report().failure.unwrap().contains(&file));
}
