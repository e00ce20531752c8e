//! HTTP/2 towards the client, the server or both.

use std::future::poll_fn;

use h2::Reason;

use super::{
    fixture::{Fixture, HOUR, SECRET, allowed, redacted},
    peer::with_timeout,
    streams::{Client, Server, expect, head, next, send, text},
};
use crate::{Inspection, limits::Limits};

#[tokio::test]
async fn concurrent_streams_share_one_connection_and_each_is_checked_and_redacted() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.http2_client().await;
    let headers = [("authorization", "mine"), ("x-original-url", "/admin")];
    let (first, _) = client.start("GET /a/../one?q", &headers, true).await;
    let (second, refused) = (client.get("/two").await, client.get("/admin").await);
    let mut server = fixture.http2_server().await;
    let mut calls = [server.call().await, server.call().await];
    calls.sort_by_key(|call| call.request.uri().path().to_owned());
    let [mut one, two] = calls;
    assert_eq!(one.request.uri().to_string(), fixture.fill("https://api.test:PORT/one?q"));
    assert_eq!(one.request.headers()["authorization"], format!("Bearer {SECRET}"));
    assert_eq!(one.request.headers().len(), 2, "{:?}", one.request);
    two.reply("two");
    assert_eq!(text(second).await, (200, "two".to_owned()));
    let (status, cause) = text(refused).await;
    assert!(status == 403 && cause.contains("no path"), "{cause}");

    let mut body = one.respond(&[("x-echo", SECRET)], false);
    let (response, mut received) = head(first).await;
    assert_eq!(response.headers["x-echo"], redacted());
    send(&mut body, format!("< {}", &SECRET[..9]), false);
    expect(&mut received, "< ").await;
    send(&mut body, &SECRET[9..], true);
    expect(&mut received, redacted()).await;
    assert_eq!(fixture.state().reports.len(), 3);
    assert_eq!(fixture.lookups(), 1);
    client.connection.abort();
    server.assert_closed().await;
}

#[tokio::test]
async fn every_stream_must_name_the_tunnels_host() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.http2_client().await;
    for (line, headers, status, cause) in [
        ("GET https://other.test:PORT/", &[][..], 403, "in a tunnel to"),
        ("GET https://api.test/", &[], 403, "in a tunnel to"),
        ("GET http://api.test:PORT/", &[], 403, "in a tunnel to"),
        ("GET /", &[("host", "other.test")], 403, "Host header names other.test"),
        ("GET /v1/..%2fadmin", &[], 400, "hides"),
        ("TRACE /", &[], 403, "TRACE"),
        ("CONNECT api.test:PORT", &[], 400, "does not nest"),
    ] {
        let answer = text(client.start(line, headers, true).await.0).await;
        assert!(answer.0 == status && answer.1.contains(cause), "{line}: {answer:?}");
        fixture.assert_denied(cause);
    }
    assert_eq!(fixture.lookups(), 0);
}

#[tokio::test]
async fn a_get_may_end_with_an_empty_frame_but_has_no_body() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.http2_client().await;
    let (response, mut body) = client.start("GET /", &[], false).await;
    send(&mut body, "GET /admin HTTP/1.1\r\n\r\n", true);
    assert_eq!(text(response).await.0, 403);
    fixture.assert_denied("no body");
    let (_response, mut body) = client.start("GET /", &[], false).await;
    send(&mut body, "", true);
    let request = fixture.tls_server("api.test").await.head().await;
    assert_eq!(request.head.lines().count(), 4, "{request:?}");
}

#[tokio::test]
async fn an_http1_server_gets_a_connection_for_each_concurrent_stream_and_they_are_reused() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.http2_client().await;
    let headers = [("cookie", "a=1"), ("cookie", "b=2"), ("te", "trailers")];
    let (first, mut upload) = client.start("POST /one", &headers, false).await;
    send(&mut upload, "up", true);
    let mut one = fixture.tls_server("api.test").await;
    let request = one.message().await;
    assert_eq!((request.first_line(), &*request.body), ("POST /one HTTP/1.1", "up"));
    assert_eq!([request.header("cookie"), request.header("te")], [["a=1; b=2"], ["trailers"]]);
    assert_eq!(request.header("host"), [fixture.fill("api.test:PORT")]);

    let second = client.get("/two").await;
    let mut two = fixture.tls_server("api.test").await;
    two.head().await;
    two.reply("Connection: close\r\n", "two").await;
    assert_eq!(text(second).await.1, "two");
    one.send(format!(
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\none\r\n0\r\nX-Late: {SECRET}\r\n\r\n"
    ))
    .await;
    let (_, mut body) = head(first).await;
    expect(&mut body, "one").await;
    assert_eq!(with_timeout(body.trailers()).await.unwrap().unwrap()["x-late"], redacted());
    let _third = client.get("/three").await;
    assert_eq!(one.head().await.first_line(), "GET /three HTTP/1.1");
}

#[tokio::test]
async fn an_http1_client_reaches_a_server_that_has_only_http2() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.inspected("api.test").await;
    client.send(fixture.request("POST /", "Transfer-Encoding: chunked\r\n") + "2\r\nup\r\n0\r\n\r\n").await;
    assert!(fixture.server().await.accept_tls_for("api.test", &fixture.public_ca, &["h2"]).await.is_err());
    let mut server = fixture.http2_server().await;
    let mut call = server.call().await;
    expect(call.request.body_mut(), "up").await;
    call.reply(SECRET);
    client.message().await.assert(200, &redacted());
    client.send(fixture.request("GET /again", "")).await;
    assert_eq!(server.call().await.request.uri().path(), "/again");
}

#[tokio::test]
async fn cleartext_http2_in_a_tunnel_is_checked_and_gets_no_secret() {
    let fixture = Fixture::new(Inspection::Inspected).await;
    let mut client = Client::over(fixture.tunnel("api.test", "").await, fixture.port).await;
    assert_eq!(text(client.get("http://api.test:PORT/admin").await).await.0, 403);
    let response = client.get("http://api.test:PORT/").await;
    Server::over(fixture.server().await).await.call().await.reply("plain");
    assert_eq!(text(response).await.1, "plain");
    let fixture = fixture.add_credential();
    assert!(text(client.get("http://api.test:PORT/").await).await.1.contains("takes no plain HTTP"));
    assert_eq!(fixture.lookups(), 1);
}

#[tokio::test]
async fn a_request_that_the_server_did_not_process_is_sent_again() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.http2_client().await;
    let slow = client.get("/slow").await;
    let mut first = fixture.http2_server().await;
    let slow_call = first.call().await;
    let refused = client.get("/refused").await;
    first.call().await.responder.send_reset(Reason::REFUSED_STREAM);
    let mut second = fixture.http2_server().await;
    second.call().await.reply("again");
    assert_eq!(text(refused).await.1, "again");
    slow_call.reply("slow");
    assert_eq!(text(slow).await.1, "slow");

    // Its body is gone, so only the client can send this one again.
    let (response, mut upload) = client.start("POST /", &[], false).await;
    send(&mut upload, "up", false);
    let mut call = second.call().await;
    expect(call.request.body_mut(), "up").await;
    call.responder.send_reset(Reason::REFUSED_STREAM);
    assert_eq!(with_timeout(response).await.unwrap_err().reason(), Some(Reason::REFUSED_STREAM));
}

#[tokio::test]
async fn after_goaway_new_streams_get_a_new_connection_and_open_ones_go_on() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.http2_client().await;
    let response = client.get("/slow").await;
    let mut old = fixture.http2_server().await;
    let mut call = old.call().await;
    old.go_away.send(()).unwrap();
    // These bytes follow the GOAWAY, so the proxy has seen that by the time they arrive.
    let mut body = call.respond(&[], false);
    send(&mut body, "one\n", false);
    let (_, mut received) = head(response).await;
    expect(&mut received, "one\n").await;
    let response = client.get("/new").await;
    fixture.http2_server().await.call().await.reply("new");
    assert_eq!(text(response).await.1, "new");
    send(&mut body, "two\n", true);
    expect(&mut received, "two\n").await;
}

#[tokio::test]
async fn the_debug_data_of_a_goaway_is_not_quoted() {
    let fixture = Fixture::with_credential().await;
    let response = fixture.http2_client().await.get("/").await;
    let mut server =
        fixture.server().await.accept_tls_for("api.test", &fixture.public_ca, &["h2"]).await.unwrap();
    const HEADERS: u8 = 1;
    server.bytes(24).await;
    let mut header = [0; 9].to_vec();
    while header[3] != HEADERS {
        header = server.bytes(9).await;
        server.bytes(u16::from_be_bytes([header[1], header[2]]).into()).await;
    }
    let (settings, go_away) = ([0, 0, 0, 4, 0, 0, 0, 0, 0], [0, 0, 8 + SECRET.len() as u8, 7, 0, 0, 0, 0, 0]);
    server.send([&settings[..], &go_away, &[0, 0, 0, 0, 0, 0, 0, 2], SECRET.as_bytes()].concat()).await;
    let (status, cause) = text(response).await;
    assert!(status == 502 && cause.contains("internal error") && !cause.contains(SECRET), "{cause}");
    assert_eq!(fixture.report().status, Some(502));
}

#[tokio::test]
async fn a_reset_is_passed_on_in_each_direction_and_is_no_violation() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.http2_client().await;
    let (_response, mut upload) = client.start("POST /", &[], false).await;
    let mut server = fixture.http2_server().await;
    let mut call = server.call().await;
    upload.send_reset(Reason::CANCEL);
    assert!(next(call.request.body_mut()).await.unwrap().unwrap_err().is_reset());
    let report = with_timeout(fixture.next_report()).await;
    assert_eq!((report.outcome, report.status), (allowed("path"), None));

    let response = client.get("/").await;
    let mut body = server.call().await.respond(&[], false);
    let (_, mut received) = head(response).await;
    body.send_reset(Reason::ENHANCE_YOUR_CALM);
    assert_eq!(next(&mut received).await.unwrap().unwrap_err().reason(), Some(Reason::ENHANCE_YOUR_CALM));
}

#[tokio::test]
async fn a_policy_change_ends_both_directions_of_only_the_streams_that_it_refuses() {
    for has_response_ended in [false, true] {
        let fixture = Fixture::with_credential().await;
        let mut client = fixture.http2_client().await;
        let (response, mut upload) = client.start("POST /ended", &[], false).await;
        let mut server = fixture.http2_server().await;
        let mut call = server.call().await;
        let _body = call.respond(&[], has_response_ended);
        let _received = head(response).await;
        fixture.report();
        send(&mut upload, "before", false);
        expect(call.request.body_mut(), "before").await;
        let kept = client.get("/kept").await;
        let kept_call = server.call().await;

        fixture.change_policy(|state| state.refused_path = Some("/ended"));
        assert!(next(call.request.body_mut()).await.unwrap().unwrap_err().is_reset());
        with_timeout(poll_fn(|cx| upload.poll_reset(cx))).await.unwrap();
        with_timeout(fixture.until(|state| !state.reports.is_empty())).await;
        fixture.assert_denied("no path");
        kept_call.reply("kept");
        assert_eq!(text(kept).await.1, "kept");
    }
}

#[tokio::test]
async fn a_get_that_is_kept_open_does_not_outlast_its_rule() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.http2_client().await;
    let (response, _body) = client.start("GET /later", &[], false).await;
    assert_eq!(text(client.get("/admin").await).await.0, 403);
    fixture.report();
    fixture.change_policy(|state| state.refused_path = Some("/later"));
    assert!(with_timeout(response).await.unwrap_err().is_reset());
}

#[tokio::test]
async fn streams_count_as_the_sandboxs_connections() {
    let limits = Limits { connections_per_sandbox: 2, ..Limits::default() };
    let fixture = Fixture::limited(Inspection::Inspected, limits).await;
    let mut client = fixture.http2_client().await;
    let first = client.get("/").await;
    let mut server = fixture.http2_server().await;
    let one = server.call().await;
    let _second = (client.get("/").await, server.call().await);
    let (status, cause) = text(client.get("/").await).await;
    assert!(status == 503 && cause.contains("this sandbox has too many"), "{cause}");
    fixture.assert_denied("too many");
    fixture.ask("").await.assert(503, "this sandbox has too many");
    one.reply("");
    text(first).await;
    let _third = client.get("/third").await;
    assert_eq!(server.call().await.request.uri().path(), "/third");
}

#[tokio::test]
async fn streams_that_are_reset_still_count_and_too_many_close_the_connection() {
    let limits =
        Limits { connections_per_sandbox: 5, request_burst: 1, request_interval: HOUR, ..Limits::default() };
    let fixture = Fixture::limited(Inspection::Inspected, limits).await;
    let mut client = fixture.http2_client().await;
    let mut streams = Vec::new();
    for _ in 0..5 {
        streams.push(client.start("POST /", &[], false).await);
    }
    client.ping().await;
    streams.iter_mut().for_each(|(_, upload)| upload.send_reset(Reason::CANCEL));
    client.ping().await;
    assert!(with_timeout(client.get("/").await).await.is_err());
    _ = with_timeout(client.connection).await;
    assert_eq!(fixture.lookups(), 0);
}

#[tokio::test]
async fn a_client_that_breaks_the_protocol_is_reported() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.inspected_offering("api.test", &["h2"]).await;
    // SETTINGS, and then DATA on stream 0.
    client.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0").await;
    client.rest().await;
    with_timeout(fixture.until(|state| !state.reports.is_empty())).await;
    fixture.assert_denied("PROTOCOL_ERROR");
}

#[tokio::test]
async fn a_client_that_expects_100_continue_gets_it_only_for_an_allowed_request() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.http2_client().await;
    let headers = [("expect", "100-Continue")];
    let (mut refused, _upload) = client.start("POST /admin", &headers, false).await;
    assert!(with_timeout(poll_fn(|cx| refused.poll_informational(cx))).await.is_none());
    assert_eq!(head(refused).await.0.status, 403);

    let (mut response, mut upload) = client.start("POST /", &headers, false).await;
    let mut server = fixture.tls_server("api.test").await;
    let interim = with_timeout(poll_fn(|cx| response.poll_informational(cx))).await;
    assert_eq!(interim.unwrap().unwrap().status(), 100);
    send(&mut upload, "up", true);
    assert_eq!(server.message().await.body, "up");
    server.reply("", "done").await;
    assert_eq!(text(response).await, (200, "done".to_owned()));
}
