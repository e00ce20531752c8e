//! The memory and the time that an HTTP/2 peer can take.

use std::{future::poll_fn, time::Duration};

use futures_util::FutureExt;
use h2::Reason;
use http_body_util::BodyExt;

use super::{
    fixture::Fixture,
    peer::{Peer, with_timeout},
    streams::{Client, Server, expect, head, header_map, next, send, text},
};
use crate::{Inspection, http2_inbox::Inbox, http2_outbox::Outbox, limits::Limits, stream::Activity};

const SHORT: Duration = Duration::from_secs(1);

#[tokio::test]
async fn a_response_that_the_client_has_not_read_keeps_its_slot() {
    let limits = Limits { connections_per_sandbox: 1, ..Limits::default() };
    let fixture = Fixture::limited(Inspection::Inspected, limits).await;
    let peer = fixture.inspected_offering("api.test", &["h2"]).await;
    let mut client =
        Client::with(h2::client::Builder::new().initial_window_size(4), peer, fixture.port).await;
    let response = client.get("/").await;
    let mut server = fixture.http2_server().await;
    server.call().await.reply("more than the window");
    let (_, mut unread) = head(response).await;
    client.ping().await;
    assert_eq!(head(client.get("/").await).await.0.status, 503);
    expect(&mut unread, "more than the window").await;

    // Neither HPACK's table nor a response without a body may keep the slot for good.
    for _ in 0..3 {
        client.ping().await;
        let response = client.get("/").await;
        server.call().await.respond(&[("x-same", "value")], true);
        assert_eq!(head(response).await.0.headers["x-same"], "value");
    }
}

#[tokio::test]
async fn cancelled_requests_do_not_pile_up_behind_a_servers_limit_on_streams() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.http2_client().await;
    let held = client.get("/held").await;
    let peer = fixture.server().await.accept_tls_for("api.test", &fixture.public_ca, &["h2"]).await.unwrap();
    let mut settings = h2::server::Builder::new();
    settings.max_concurrent_streams(1).max_pending_accept_reset_streams(100);
    let mut server = Server::with(&settings, peer).await;
    let mut body = server.call().await.respond(&[], false);
    let _open = head(held).await;
    for _ in 0..30 {
        let cancelled = client.get("/cancelled").await;
        // The first lets the proxy read the request, and the second lets it pass that on.
        client.ping().await;
        client.ping().await;
        drop(cancelled);
        fixture.until(|state| !state.reports.is_empty()).await;
        fixture.state().reports.clear();
    }
    send(&mut body, "", true);
    let _last = client.get("/last").await;
    let mut call = server.call().await;
    while call.request.uri().path() != "/last" {
        call = server.call().await;
    }
    // A client's streams have the odd numbers, and the queue has room for eight requests.
    assert_eq!(call.responder.stream_id().as_u32(), 1 + 2 * (8 + 1));
}

#[tokio::test]
async fn over_its_quota_for_http2_a_sandbox_gets_http1() {
    let limits = Limits { http2_connections_per_sandbox: 1, ..Limits::default() };
    let fixture = Fixture::limited(Inspection::Inspected, limits).await;
    let _http1 = fixture.inspected_offering("api.test", &["http/1.1"]).await;
    let _http2 = fixture.http2_client().await;
    // The helper asserts that the first protocol is chosen. The proxy would otherwise prefer the second.
    let mut client = fixture.inspected_offering("api.test", &["http/1.1", "h2"]).await;
    client.send("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await;
    with_timeout(fixture.until(|state| !state.reports.is_empty())).await;
    assert!(format!("{:?}", fixture.report()).contains("too many connections"));
}

#[tokio::test]
async fn headers_count_as_unsent_until_they_are_dropped() {
    let (outbox, mut headers) = (Outbox::new(&Activity::new()), header_map(&[("x-empty", "")]));
    outbox.count_headers(&mut headers).await;
    assert!(outbox.emptied().now_or_never().is_none());
    drop(headers);
    with_timeout(outbox.emptied()).await;
}

#[tokio::test]
async fn small_frames_are_copied_into_one_buffer_while_nobody_reads_them() {
    let (near, far) = tokio::io::duplex(1 << 20);
    let mut client = Client::over(Peer::new(near), 443).await;
    let mut server = Server::over(Peer::new(far)).await;
    let (_response, mut upload) = client.start("POST /", &[], false).await;
    let call = server.call().await;
    let (head, mut body) = call.request.into_parts();
    let flow = body.flow_control().clone();
    let (mut inbox, copier) = Inbox::new(body, &head.headers, &Activity::new());
    (0..100).for_each(|index| send(&mut upload, [b'x'; 256], index == 99));
    with_timeout(copier).await;
    assert_eq!(flow.used_capacity(), 25_600);
    assert_eq!(inbox.frame().await.unwrap().unwrap().into_data().unwrap().len(), 25_600);
    assert_eq!(flow.used_capacity(), 0);
}

#[tokio::test]
async fn bodies_larger_than_every_window_pass_both_ways() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.http2_client().await;
    let lines = String::from_iter((0..100_000).map(|line| format!("{line:07}\n")));
    let (response, mut upload) = client.start("POST /", &[("content-length", "800000")], false).await;
    send(&mut upload, &lines, true);
    let mut server = fixture.http2_server().await;
    let mut call = server.call().await;
    assert_eq!(call.request.headers()["content-length"], "800000");
    expect(call.request.body_mut(), &lines).await;
    call.reply(&lines);
    assert!(text(response).await == (200, lines));
}

#[tokio::test]
async fn the_server_windows_of_one_sandbox_add_up_to_64_mib() {
    let fixture = Fixture::with_credential().await;
    let response = fixture.http2_client().await.get("/").await;
    let mut server = fixture.http2_server().await;
    let mut body = server.call().await.respond(&[], false);
    let _unread = head(response).await;
    body.reserve_capacity(4 << 20);
    assert_eq!(body.capacity() * Limits::default().connections_per_sandbox, 64 << 20);
}

#[tokio::test]
async fn pings_do_not_keep_a_stalled_stream_open() {
    let limits = Limits { idle_timeout: SHORT, ..Limits::default() };
    let fixture = Fixture::limited(Inspection::Inspected, limits).await;
    let mut client = fixture.http2_client().await;
    let begun = client.get("/begun").await;
    let mut server = fixture.http2_server().await;
    let mut body = server.call().await.respond(&[], false);
    let unanswered = client.get("/unanswered").await;
    let (unsent, _upload) = client.start("POST /unsent", &[], false).await;
    let pings = async {
        for _ in 0..1000 {
            client.ping().await;
            tokio::time::sleep(SHORT / 20).await;
        }
    };
    let timeouts = async {
        assert_eq!([text(unanswered).await.0, text(unsent).await.0], [504, 408]);
        let error = next(&mut head(begun).await.1).await.unwrap().unwrap_err();
        assert_eq!(error.reason(), Some(Reason::CANCEL));
        with_timeout(poll_fn(|cx| body.poll_reset(cx))).await.unwrap();
    };
    tokio::select! {
        () = pings => panic!("the streams stayed open"),
        () = timeouts => {}
    }
}

#[tokio::test]
async fn a_connection_without_a_complete_request_is_closed() {
    let limits = Limits { head_timeout: SHORT, linger_timeout: SHORT / 10, ..Limits::default() };
    let fixture = Fixture::limited(Inspection::Inspected, limits).await;
    // The second has SETTINGS, and HEADERS that await a CONTINUATION.
    let starts: [&[u8]; 2] = [
        b"PRI * HTTP/2.0\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x01\x01\0\0\0\0\x01\x82",
    ];
    let mut client = fixture.inspected_offering("api.test", &["h2"]).await;
    client.send(starts[0]).await;
    client.rest().await;
    with_timeout(fixture.until(|state| !state.reports.is_empty())).await;
    fixture.assert_denied("preface");
    let mut client = fixture.inspected_offering("api.test", &["h2"]).await;
    client.send(starts[1]).await;
    client.rest().await;

    let mut client = fixture.http2_client().await;
    let (response, _body) = client.start("GET /", &[], false).await;
    assert_eq!(text(response).await.0, 408);
    with_timeout(client.connection).await.unwrap().unwrap();
}
