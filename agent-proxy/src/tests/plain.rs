//! Requests with an absolute URL, and the address rules.

use std::net::Ipv4Addr;

use agent_api::{HostPort, Origin, Target};
use agent_common::violation::Kind;

use super::fixture::{Fixture, allowed, refusal, sandbox};
use crate::{Inspection, Outcome, Report};

const GET: &str = "GET http://api.test:PORT/";

#[tokio::test]
async fn a_request_passes_without_its_hop_by_hop_headers_and_is_reported_without_its_query() {
    let fixture = Fixture::new(Inspection::Checked).await;
    let hops =
        "Proxy-Authorization: x\r\nProxy-Connection: x\r\nConnection: X-Hop\r\nX-Hop: 1\r\nUpgrade: h2c\r\n";
    let request =
        fixture.request("GET http://API.test.:PORT/a/../%62?key=1", &format!("{hops}X-Kept: 1\r\n"));
    let mut client = fixture.client(&request).await;
    let mut server = fixture.server().await;
    assert_eq!(
        server.head().await.head,
        fixture.fill("GET /b?key=1 HTTP/1.1\r\nHost: api.test:PORT\r\nX-Kept: 1\r\n")
    );
    server.reply("Keep-Alive: timeout=5\r\nProxy-Authenticate: Basic\r\n", "hello").await;
    let response = client.message().await;
    assert_eq!((&*response.head, &*response.body), ("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n", "hello"));
    let origin =
        Origin { endpoint: HostPort::parse(&fixture.fill("api.test:PORT"), None).unwrap(), is_tls: false };
    let expected = Report {
        target: Target::Request { method: "GET".to_owned(), origin, path: "/b".to_owned() },
        host: Some("api.test".to_owned()),
        outcome: allowed("path"),
        status: Some(200),
        ..Report::new(sandbox(1), None)
    };
    assert_eq!(fixture.report(), expected);
}

#[tokio::test]
async fn only_an_open_host_gets_a_path_as_it_was_written() {
    let fixture = Fixture::new(Inspection::Open).await;
    for path in ["//a//b/../%7e%2f", "/a%5Cb", "/a/..%2fb", "/100%", "/%ff%00"] {
        let mut client =
            fixture.client(&fixture.request(&format!("GET http://api.test:PORT{path}?sig=%2f"), "")).await;
        let mut server = fixture.server().await;
        assert_eq!(server.head().await.first_line(), format!("GET {path}?sig=%2f HTTP/1.1"));
        server.reply("", "").await;
        client.message().await.assert(200, "");
        assert_eq!(
            fixture.report().target.to_string(),
            fixture.fill(&format!("GET http://api.test:PORT{path}"))
        );
    }
    for inspection in [Inspection::Checked, Inspection::Inspected] {
        fixture.state().inspection = Some(inspection);
        fixture.ask(&fixture.request(&format!("{GET}a%5Cb"), "")).await.assert(400, "backslash");
    }
}

#[tokio::test]
async fn a_refusal_names_its_rule_and_comes_before_any_lookup() {
    let fixture = Fixture::new(Inspection::Open).await;
    let response = fixture.ask(&fixture.request("DELETE http://api.test:PORT/", "")).await;
    response.assert(403, "paddock: denied; rule: no path; to allow it, add a line\n");
    assert_eq!(fixture.report().outcome, Outcome::Denied(refusal(Kind::Unlisted, "no path")));
    fixture.state().inspection = None;
    for start in [GET, "CONNECT api.test:PORT"] {
        fixture.ask(&fixture.request(start, "")).await.assert(403, "no host");
        fixture.assert_denied("no host");
    }
    assert!(fixture.state().lookups.is_empty());
}

#[tokio::test]
async fn a_refused_address_is_not_reached_even_in_audit_mode() {
    let fixture = Fixture::new(Inspection::Open).await;
    for (kind, is_audited) in [(Kind::Unlisted, false), (Kind::Private, true), (Kind::Metadata, true)] {
        fixture.state().refused_addresses = vec![(Ipv4Addr::LOCALHOST, kind)];
        fixture.state().is_audited = is_audited;
        for start in
            [GET, "CONNECT api.test:PORT", "CONNECT 127.0.0.1:PORT", "CONNECT [::ffff:127.0.0.1]:PORT"]
        {
            fixture.ask(&format!("{start} HTTP/1.0\r\n\r\n")).await.assert(403, "no address");
            assert_eq!(fixture.report().outcome, Outcome::Denied(refusal(kind, "no address")));
        }
    }
    assert!(fixture.upstream.into_std().unwrap().accept().is_err());
}

#[tokio::test]
async fn each_allowed_address_of_one_lookup_is_tried() {
    let fixture = Fixture::new(Inspection::Open).await;
    let [refused, closed] = [2, 3].map(|last| Ipv4Addr::new(127, 0, 0, last));
    let bystander = std::net::TcpListener::bind((refused, fixture.port)).unwrap();
    bystander.set_nonblocking(true).unwrap();
    fixture.state().addresses = vec![refused, closed, Ipv4Addr::LOCALHOST];
    fixture.state().refused_addresses = vec![(refused, Kind::Private)];
    let _client = fixture.client(&fixture.request(GET, "")).await;
    assert_eq!(fixture.server().await.head().await.first_line(), "GET / HTTP/1.1");
    assert_eq!(fixture.state().lookups, ["api.test"]);
    assert!(bystander.accept().is_err());
}

#[tokio::test]
async fn audit_mode_reports_what_it_would_refuse_and_lets_it_through() {
    for rule in ["no host", "no path", "no address"] {
        let fixture = Fixture::new(Inspection::Open).await;
        fixture.state().is_audited = true;
        fixture.state().inspection = (rule != "no host").then_some(Inspection::Open);
        fixture.state().refused_addresses = vec![(Ipv4Addr::LOCALHOST, Kind::Unlisted)];
        let path = if rule == "no path" { "admin" } else { "" };
        let mut client = fixture.client(&fixture.request(&format!("{GET}{path}"), "")).await;
        let mut server = fixture.server().await;
        server.head().await;
        server.reply("", "through").await;
        client.message().await.assert(200, "through");
        assert_eq!(fixture.report().outcome, Outcome::Audited(refusal(Kind::Unlisted, rule)));
    }
}

#[tokio::test]
async fn a_chunked_upload_continues_when_allowed_and_loses_its_length_and_trailers() {
    let fixture = Fixture::new(Inspection::Open).await;
    let headers =
        "Expect: 100-continue\r\nContent-Length: 3\r\nTransfer-Encoding: chunked\r\nTrailer: X-Late\r\n";
    let mut client = fixture.client(&fixture.request("POST http://api.test:PORT/", headers)).await;
    client.head().await.assert(100, "");
    client.send("4\r\npack\r\n0\r\nX-Late: 1\r\n\r\n").await;
    let mut server = fixture.server().await;
    let request = server.message().await;
    assert_eq!((request.header("content-length"), &*request.body), (vec![], "pack"));
    server.reply("", "taken").await;
    client.message().await.assert(200, "taken");
    fixture.ask(&fixture.request("DELETE http://api.test:PORT/", headers)).await.assert(403, "no path");
}

#[tokio::test]
async fn a_client_that_has_closed_its_side_gets_a_response_that_ends_with_the_connection() {
    let fixture = Fixture::new(Inspection::Open).await;
    let mut client = fixture.client(&fixture.request(GET, "")).await;
    client.close_sending().await;
    let mut server = fixture.server().await;
    server.head().await;
    server.send("HTTP/1.0 200 OK\r\n\r\nold style").await;
    drop(server);
    client.message().await.assert(200, "old style");
}

#[tokio::test]
async fn an_upstream_that_fails_gives_a_502_and_no_violation() {
    let fixture = Fixture::new(Inspection::Open).await;
    fixture
        .ask("GET http://missing.test/ HTTP/1.0\r\n\r\n")
        .await
        .assert(502, "looking up missing.test:80 failed");
    let report = fixture.report();
    assert_eq!((report.outcome, report.status), (allowed("path"), Some(502)));
    for (answer, cause) in [
        ("nonsense\r\n\r\n", "no valid response"),
        ("HTTP/1.1 101 Go\r\nUpgrade: websocket\r\n\r\n", "not asked for"),
        ("HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", "transfer coding"),
    ] {
        let mut client = fixture.client(&fixture.request(GET, "")).await;
        let mut server = fixture.server().await;
        server.head().await;
        server.send(answer).await;
        client.message().await.assert(502, cause);
        assert!(fixture.report().failure.unwrap().contains(cause));
    }
}
