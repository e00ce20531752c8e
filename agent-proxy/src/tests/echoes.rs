//! Redaction of secrets that a server echoes in its response.

use super::fixture::{Fixture, SECRET};

const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

#[tokio::test]
async fn no_part_of_a_response_holds_the_secret() {
    let fixture = Fixture::with_credential().await;
    let secret = "Sk-Fits-In-A-Name";
    fixture.set_secret(secret);
    let (mut client, mut server, _) = fixture.exchange("GET /", "TE: trailers\r\n").await;
    let headers =
        format!("X-Echo: <{secret}>\r\nX-{secret}: 1\r\nTrailer: X-Late\r\nTransfer-Encoding: chunked");
    server.send(format!("HTTP/1.1 401 {secret}\r\n{headers}\r\n\r\n")).await;
    for piece in ["<Sk-Fi", "ts-In-A", "-Name>"] {
        server.send_chunk(piece).await;
    }
    server.send(format!("0\r\nX-Late: {secret}\r\n\r\n")).await;
    let (response, redacted) = (client.message().await, "*".repeat(secret.len()));
    assert_eq!(response.first_line(), "HTTP/1.1 401 Unauthorized");
    assert_eq!(response.header("x-echo"), [format!("<{redacted}>")]);
    assert!(!response.head.to_lowercase().contains("fits"), "{response:?}");
    assert_eq!(response.body.to_lowercase(), format!("<{redacted}>x-late: {redacted}\r\n"));
}

#[tokio::test]
async fn a_new_secret_is_used_at_once_and_the_old_one_is_still_redacted() {
    let fixture = Fixture::with_credential().await;
    let (mut client, mut server, _) = fixture.exchange("GET /", "").await;
    server.reply("", "").await;
    client.message().await;
    fixture.set_secret("the-next-one");
    client.send(fixture.request("GET /", "")).await;
    assert_eq!(server.head().await.header("authorization"), ["Bearer the-next-one"]);
    server.reply("", &format!("{SECRET} the-next-one")).await;
    assert_eq!(client.message().await.body, format!("{} ************", "*".repeat(SECRET.len())));
}

#[tokio::test]
async fn each_event_arrives_before_the_next_is_sent() {
    let fixture = Fixture::with_credential().await;
    let (mut client, mut server, _) = fixture.exchange("GET /events", "").await;
    server.send(CHUNKED).await;
    client.head().await.assert(200, "");
    for event in ["data: one\n\n", "data: two\n\n"] {
        server.send_chunk(event).await;
        assert_eq!(client.chunk().await, event);
    }
    server.send_chunk("data: unfinished").await;
    assert_eq!(client.chunk().await, "data: ");
    server.send_chunk("").await;
    assert_eq!(client.chunk().await, "unfinished");
}

#[tokio::test]
async fn a_gibibyte_streams_both_ways() {
    const PIECES: usize = 16_384;
    let piece = "0123456789abcde\n".repeat(4096);
    let length = format!("Content-Length: {}\r\n", PIECES * piece.len());
    let fixture = Fixture::with_credential().await;
    let (mut client, mut server, _) = fixture.exchange("PUT /large", &length).await;
    // Each chunk must arrive before the next is sent, which shows that the proxy does not buffer the body.
    for _ in 0..PIECES {
        assert!(tokio::join!(client.send(&piece), server.bytes(piece.len())).1 == piece.as_bytes());
    }
    server.send(format!("HTTP/1.1 200 OK\r\n{length}\r\n")).await;
    client.head().await.assert(200, "");
    for _ in 0..PIECES {
        assert!(tokio::join!(server.send(&piece), client.bytes(piece.len())).1 == piece.as_bytes());
    }
}
