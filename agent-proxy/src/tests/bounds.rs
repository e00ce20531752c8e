//! Clients and upstreams that are malformed, slow or too many.

use std::time::Duration;

use agent_api::{HostPort, Origin, Rule, Target};
use agent_common::violation::Kind;

use super::{
    fixture::{Fixture, sandbox},
    peer::{build_client_hello, with_timeout},
};
use crate::{Inspection, Outcome, Refusal, Report, admission::Admission, limits::Limits, problem::Problem};

const SHORT: Duration = Duration::from_millis(500);
const POST: &str = "POST http://api.test:PORT/";

#[tokio::test]
async fn a_malformed_request_gets_the_cause_and_is_reported_once() {
    let fixture = Fixture::new(Inspection::Open).await;
    for (request, status, cause) in [
        ("\u{1b}[2J\r\n\r\n".to_owned(), 400, "invalid HTTP method"),
        ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_owned(), 400, "version"),
        ("GET http://api.test/ HTTP/1.1\r\n\r\n".to_owned(), 400, "no Host header"),
        (fixture.request("GET /", ""), 400, "this is a proxy"),
        (fixture.request("GET ftp://api.test/", ""), 400, "only http and https"),
        (fixture.request("GET http://me:password@api.test:PORT/", ""), 400, "plain host name"),
        (fixture.request("CONNECT 2130706433:PORT", ""), 400, "plain host name"),
        (fixture.request("CONNECT api.test", ""), 400, "with a port"),
        (fixture.request("CONNECT other.test:PORT", ""), 403, "Host header names api.test"),
        (fixture.request(POST, "Host: other.test\r\n"), 400, "more than one Host"),
        (fixture.request(POST, "Content-Length: 1\r\nContent-Length: 2\r\n"), 400, "content-length"),
        (fixture.request(POST, "Transfer-Encoding : chunked\r\n"), 400, "header"),
        (fixture.request(POST, "Transfer-Encoding: gzip, chunked\r\n"), 400, "transfer coding"),
        (fixture.request(POST, "Transfer-Encoding: chunked\r\n") + "zz\r\n", 400, "wrongly chunked"),
        (
            fixture.request(&format!("{} http://api.test:PORT/", "M".repeat(33)), ""),
            400,
            "method is longer than 32",
        ),
        (fixture.request(&format!("{POST}{}", "p".repeat(8192)), ""), 414, "path is longer than 8192"),
        (fixture.request(POST, &"X: y\r\n".repeat(200)), 431, "too many lines"),
        (fixture.request(POST, &format!("X: {}\r\n", "y".repeat(200_000))), 431, "too large"),
    ] {
        let mut client = fixture.client(&request).await;
        client.message().await.assert(status, cause);
        assert!(!format!("{:?}", fixture.state().reports).contains("password"));
        fixture.assert_denied(cause);
        assert_eq!(client.rest().await, b"");
    }
}

#[tokio::test]
async fn the_longest_method_and_path_pass_with_a_longer_query() {
    let fixture = Fixture::new(Inspection::Checked).await;
    let (method, target) = ("M".repeat(32), format!("/{}?{}", "p".repeat(8191), "q".repeat(20_000)));
    let _client =
        fixture.client(&fixture.request(&format!("{method} http://api.test:PORT{target}"), "")).await;
    assert_eq!(fixture.server().await.head().await.first_line(), format!("{method} {target} HTTP/1.1"));
}

#[test]
fn a_report_clips_each_text_that_may_quote_the_client() {
    let (long, clipped) = ("é".repeat(5000), "é".repeat(512) + "…");
    let quoting = |text: &str, rule: &str| Refusal {
        kind: Kind::Unlisted,
        rule: Rule::Proxy(rule.to_owned()),
        remedy: Some(text.to_owned()),
    };
    let (whole, cut) = (quoting(&long, &long), quoting(&clipped, &("é".repeat(508) + "…")));
    let mut report = Report::new(sandbox(1), None);
    report.apply_verdict(Err(whole.clone()), true).unwrap();
    assert_eq!(report.outcome, Outcome::Audited(cut.clone()));
    report.fail(&Problem::Refused(whole));
    assert_eq!(report.outcome, Outcome::Denied(cut));
    let origin = Origin { endpoint: HostPort::parse("a.test:80", None).unwrap(), is_tls: false };
    report.set_target(Target::Request { method: "GET".to_owned(), origin, path: format!("/{long}") });
    assert_eq!(report.target.to_string(), format!("GET http://a.test/{}…", "é".repeat(503)));
    report.fail(&Problem::Upstream(long));
    assert_eq!(report.failure, Some(clipped));
}

#[tokio::test]
async fn garbage_after_a_good_request_gets_one_answer_of_its_own() {
    let fixture = Fixture::new(Inspection::Open).await;
    let mut client = fixture.client(&(fixture.request(POST, "") + "\0\r\n\r\n")).await;
    let mut server = fixture.server().await;
    server.head().await;
    server.reply("", "good").await;
    client.message().await.assert(200, "good");
    client.message().await.assert(400, "malformed");
    assert_eq!(client.rest().await, b"");
    assert_eq!(fixture.state().reports.len(), 2);
}

#[tokio::test]
async fn a_slow_head_gets_a_408_and_an_unused_connection_is_no_violation() {
    let fixture =
        Fixture::limited(Inspection::Open, Limits { head_timeout: SHORT, ..Limits::default() }).await;
    fixture.ask("").await.assert(408, "a request");
    fixture.ask("GET http://api.test/ HT").await.assert(408, "the request's head");
    fixture.assert_denied("too long");
}

#[tokio::test]
async fn a_slow_client_hello_gets_a_408() {
    let fixture =
        Fixture::limited(Inspection::Checked, Limits { handshake_timeout: SHORT, ..Limits::default() }).await;
    let mut client = fixture.tunnel("api.test", "").await;
    client.send(&build_client_hello("api.test")[..20]).await;
    client.message().await.assert(408, "first message");
    fixture.assert_denied("too long");
}

#[tokio::test]
async fn a_slow_lookup_or_handshake_gets_a_504() {
    let fixture =
        Fixture::limited(Inspection::Open, Limits { connect_timeout: SHORT, ..Limits::default() }).await;
    fixture
        .ask("CONNECT slow.test:1 HTTP/1.1\r\n\r\n")
        .await
        .assert(504, "looking up slow.test:1 took too long");
    fixture.ask(&fixture.request("GET https://api.test:PORT/", "")).await.assert(504, "took too long");
}

#[tokio::test]
async fn a_stalled_request_is_blamed_on_the_side_that_stalled() {
    let fixture =
        Fixture::limited(Inspection::Open, Limits { idle_timeout: SHORT, ..Limits::default() }).await;
    fixture.ask(&fixture.request(POST, "Content-Length: 9\r\n")).await.assert(408, "the request's body");
    fixture.assert_denied("too long");
    fixture.ask(&fixture.request(POST, "")).await.assert(504, "the response from");
    assert_eq!(fixture.report().status, Some(504));
}

#[tokio::test]
async fn an_idle_tunnel_is_closed_at_both_ends() {
    let limits = Limits { idle_timeout: SHORT, linger_timeout: SHORT, ..Limits::default() };
    let fixture = Fixture::limited(Inspection::Open, limits).await;
    let mut client = fixture.tunnel("127.0.0.1", "").await;
    assert_eq!(fixture.server().await.rest().await, b"");
    assert_eq!(client.rest().await, b"");
    assert_eq!(with_timeout(fixture.next_report()).await.status, Some(200));
}

#[tokio::test]
async fn a_sandbox_at_its_limit_gets_a_503_and_another_is_served() {
    let fixture =
        Fixture::limited(Inspection::Inspected, Limits { connections_per_sandbox: 1, ..Limits::default() })
            .await;
    let _first = fixture.inspected("api.test").await;
    fixture.ask(&fixture.request(POST, "")).await.assert(503, "this sandbox has too many");
    fixture.assert_denied("too many");
    fixture.state().sandbox = Some(2);
    fixture.tunnel("api.test", "").await;
}

#[tokio::test]
async fn a_rejection_by_a_full_proxy_is_not_a_violation() {
    let fixture =
        Fixture::limited(Inspection::Inspected, Limits { connections: 1, ..Limits::default() }).await;
    let _first = fixture.inspected("api.test").await;
    fixture.state().sandbox = Some(2);
    fixture.ask(&fixture.request(POST, "")).await.assert(503, "the proxy has too many");
    let report = fixture.report();
    assert_eq!((report.outcome.violation(), report.status), (None, Some(503)));
    assert!(report.failure.unwrap().contains("the proxy has too many"));
}

#[test]
fn busy_sandboxes_leave_capacity_for_others_and_a_closed_connection_frees_its_slot() {
    let limits = Limits { connections: 16, reserve_threshold: 2, ..Limits::default() };
    let admission = Admission::default();
    let take_all =
        |sandbox| std::iter::from_fn(|| admission.admit(sandbox, &limits).ok()).collect::<Vec<_>>();
    let slots = [1, 2, 3, 4].map(take_all);
    assert_eq!(slots.each_ref().map(Vec::len), [12, 2, 2, 0]);
    drop(slots);
    assert_eq!(take_all(4).len(), 12);
}
