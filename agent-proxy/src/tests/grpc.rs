//! gRPC, and other streams of length-prefixed messages.

use super::{
    compression::{deflate, gzip},
    fixture::{Fixture, SECRET, redacted},
    peer::with_timeout,
    streams::{Call, GRPC, expect, head, header_map, message, next, send},
};
use crate::{Inspection, limits::Limits};

const RESPONSE: (&str, &str) = ("content-type", "application/grpc");

async fn start(fixture: &Fixture) -> (h2::client::ResponseFuture, h2::SendStream<bytes::Bytes>, Call) {
    let headers = [GRPC[0], GRPC[1], ("grpc-accept-encoding", "gzip,snappy")];
    let (response, upload) = fixture.http2_client().await.start("POST /a.B/C", &headers, false).await;
    (response, upload, fixture.http2_server().await.call().await)
}

#[tokio::test]
async fn each_message_of_a_bidirectional_call_arrives_before_the_next_is_sent() {
    let fixture = Fixture::with_credential().await;
    let (response, mut upload, mut call) = start(&fixture).await;
    let headers = call.request.headers();
    assert_eq!([&headers["te"], &headers["grpc-accept-encoding"]], ["trailers", "identity"]);
    let mut body = call.respond(&[RESPONSE], false);
    let (_, mut received) = head(response).await;
    // A right guess at the secret's start is sent as soon as a wrong one.
    for (text, expected) in [("word", "word"), ("", ""), ("sk-Te", "sk-Te"), (SECRET, &redacted())] {
        send(&mut upload, message(0, text), false);
        expect(call.request.body_mut(), message(0, text)).await;
        message(0, text).chunks(3).for_each(|piece| send(&mut body, piece, false));
        expect(&mut received, message(0, expected)).await;
    }
    send(&mut body, [message(0, "whole"), vec![0, 0]].concat(), false);
    expect(&mut received, [message(0, "whole"), vec![0, 0]].concat()).await;

    let binary = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, format!("\x12{SECRET}"));
    let trailers = [("grpc-status", "16"), ("grpc-message", SECRET), ("grpc-status-details-bin", &binary)];
    body.send_trailers(header_map(&trailers)).unwrap();
    let expected = header_map(&[("grpc-status", "16"), ("grpc-message", &redacted())]);
    assert_eq!(with_timeout(received.trailers()).await.unwrap(), Some(expected));
}

#[tokio::test]
async fn a_trailers_only_response_stays_one_frame() {
    let fixture = Fixture::with_credential().await;
    let (response, _upload, mut call) = start(&fixture).await;
    call.respond(
        &[RESPONSE, ("grpc-encoding", "gzip"), ("grpc-status", "5"), ("grpc-message", SECRET)],
        true,
    );
    drop(call);
    let (response, body) = head(response).await;
    assert_eq!(
        response.headers,
        header_map(&[RESPONSE, ("grpc-status", "5"), ("grpc-message", &redacted())])
    );
    assert!(body.is_end_stream());
}

#[tokio::test]
async fn a_refused_call_gets_the_cause_as_its_status() {
    let fixture = Fixture::with_credential().await;
    let (response, _upload) = fixture.http2_client().await.start("POST /admin.B/C", &GRPC, false).await;
    let (response, body) = head(response).await;
    let cause = "paddock: denied; rule: no path; to allow it, add a line";
    assert_eq!(response.headers, header_map(&[RESPONSE, ("grpc-status", "7"), ("grpc-message", cause)]));
    assert!(response.status == 200 && body.is_end_stream());
    assert_eq!(fixture.report().status, Some(403));
}

#[tokio::test]
async fn compressed_messages_arrive_decoded_and_redacted() {
    let long = "0123456789".repeat(20_000);
    for (coding, compress) in [("gzip", gzip as fn(&[u8]) -> Vec<u8>), ("deflate", deflate)] {
        let fixture = Fixture::with_credential().await;
        let (response, _upload, mut call) = start(&fixture).await;
        let mut body = call.respond(&[RESPONSE, ("grpc-encoding", coding)], false);
        let (response, mut received) = head(response).await;
        assert_eq!(response.headers, header_map(&[RESPONSE]));
        for (text, size) in [(SECRET, 1), ("", 4), (&format!("{long}{SECRET}"), 10_000)] {
            let both = [message(1, compress(text.as_bytes())), message(0, "plain")].concat();
            both.chunks(size).for_each(|piece| send(&mut body, piece, false));
            let expected = [message(0, text.replace(SECRET, &redacted())), message(0, "plain")].concat();
            expect(&mut received, expected).await;
        }
    }
}

#[tokio::test]
async fn a_message_that_cannot_be_searched_ends_the_call_and_is_reported() {
    for (coding, payload, cause) in [
        ("identity", gzip(SECRET.as_bytes()), "names no encoding"),
        ("gzip", gzip(SECRET.as_bytes())[..30].to_vec(), "gzip data is corrupt"),
        ("gzip", gzip(&[0; 2 << 20]), "memory"),
    ] {
        let limits = Limits { decoding_bytes: 1 << 20, ..Limits::default() };
        let fixture = Fixture::limited(Inspection::Inspected, limits).await.add_credential();
        let (response, _upload, mut call) = start(&fixture).await;
        let mut body = call.respond(&[RESPONSE, ("grpc-encoding", coding)], false);
        let (_, mut received) = head(response).await;
        fixture.report();
        send(&mut body, message(1, payload), false);
        assert!(next(&mut received).await.unwrap().unwrap_err().is_reset());
        assert!(with_timeout(fixture.next_report()).await.failure.unwrap().contains(cause));
    }
}

#[tokio::test]
async fn an_http1_client_gets_the_trailers_of_an_http2_server() {
    let fixture = Fixture::with_credential().await;
    let mut client = fixture.inspected("api.test").await;
    client.send(fixture.request("POST /a.B/C", "Content-Type: application/grpc\r\nTE: trailers\r\n")).await;
    let mut call = fixture.http2_server().await.call().await;
    assert_eq!(call.request.headers()["te"], "trailers");
    let mut body = call.respond(&[RESPONSE], false);
    send(&mut body, message(0, "one"), false);
    body.send_trailers(header_map(&[("grpc-status", "0")])).unwrap();
    assert_eq!(client.message().await.body, "\0\0\0\0\x03onegrpc-status: 0\r\n");
}

#[tokio::test]
async fn the_messages_of_other_protocols_are_not_held_back() {
    for (media_type, message) in [
        ("application/connect+json", "\0\0\0\0\x02{}"),
        ("application/grpc-web+proto", "\0\0\0\0\x02hi"),
        ("application/vnd.amazon.eventstream", "\0\0\0\x10\0\0\0\0crc1crc2"),
    ] {
        let fixture = Fixture::with_credential().await;
        let (mut client, mut server, _) = fixture.exchange("POST /", "").await;
        server
            .send(format!(
                "HTTP/1.1 200 OK\r\nContent-Type: {media_type}\r\nTransfer-Encoding: chunked\r\n\r\n"
            ))
            .await;
        client.head().await;
        for _ in 0..2 {
            server.send_chunk(message).await;
            assert_eq!(client.chunk().await, message);
        }
    }
}
