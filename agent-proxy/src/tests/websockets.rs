//! WebSockets to hosts with a credential, or with methods and paths.

use std::sync::Arc;

use proptest::{collection::vec, prelude::*};

use super::{
    fixture::{Fixture, SECRET, redacted},
    peer::{Peer, with_timeout},
    seeded,
};
use crate::{
    Inspection, Outcome,
    encodings::SecretEncodings,
    redact::Redactor,
    websocket::{Frames, relay},
};

const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
const TEXT: u8 = 0x81;
const BINARY: u8 = 0x82;
const CLOSE: u8 = 0x88;
const PING: u8 = 0x89;
const FIRST_FRAGMENT: u8 = 0x01;
const NEXT_FRAGMENT: u8 = 0x00;
const LAST_FRAGMENT: u8 = 0x80;

fn frame(first_byte: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let length = match payload.as_ref().len() {
        length @ ..126 => vec![length as u8],
        length @ ..65_536 => [&[126][..], &(length as u16).to_be_bytes()].concat(),
        length => [&[127][..], &length.to_be_bytes()].concat(),
    };
    [&[first_byte][..], &length, payload.as_ref()].concat()
}

async fn open(fixture: &Fixture) -> (Peer, Peer) {
    let offer = format!("{UPGRADE}Sec-WebSocket-Key: k\r\nSec-WebSocket-Extensions: permessage-deflate\r\n");
    let (mut client, mut server, request) = fixture.exchange("GET /socket", &offer).await;
    assert_eq!(request.header("authorization"), [format!("Bearer {SECRET}")]);
    assert_eq!(
        [request.header("sec-websocket-key"), request.header("sec-websocket-extensions")],
        [vec!["k"], vec![]]
    );
    let head = format!("HTTP/1.1 101 {SECRET}\r\n{UPGRADE}Sec-WebSocket-Protocol: {SECRET}\r\n\r\n");
    server.send([head.into_bytes(), frame(TEXT, SECRET)].concat()).await;
    let response = client.head().await;
    assert!(response.head.starts_with("HTTP/1.1 101 ") && !response.head.contains(SECRET), "{response:?}");
    assert_eq!(response.header("upgrade"), ["websocket"]);
    expect(&mut client, frame(TEXT, redacted())).await;
    assert_eq!(fixture.report().credentials, ["api"]);
    (client, server)
}

async fn expect(client: &mut Peer, expected: Vec<u8>) {
    assert_eq!(
        client.bytes(expected.len()).await.escape_ascii().to_string(),
        expected.escape_ascii().to_string()
    );
}

#[tokio::test]
async fn each_message_arrives_redacted_before_the_next_is_sent() {
    let fixture = Fixture::with_credential().await;
    let (mut client, mut server) = open(&fixture).await;
    client.send(b"\x81\x82maskhi").await;
    assert_eq!(server.bytes(8).await, b"\x81\x82maskhi");
    for (first_byte, text) in [
        (TEXT, "{\"unfinished\":word".to_owned()),
        (TEXT, String::new()),
        (BINARY, SECRET.repeat(10)),
        (TEXT, SECRET.repeat(5000)),
        (PING, SECRET.to_owned()),
        (CLOSE, format!("\x03\x7f{SECRET}")),
    ] {
        let expected = frame(first_byte, text.replace(SECRET, &redacted()));
        tokio::join!(server.send(frame(first_byte, &text)), expect(&mut client, expected));
    }
    server.close_sending().await;
    assert_eq!(client.rest().await, b"");
}

#[tokio::test]
async fn a_secret_is_redacted_across_fragments_and_never_completed_across_messages() {
    let fixture = Fixture::with_credential().await;
    let (mut client, mut server) = open(&fixture).await;
    let (start, end) = SECRET.split_at(9);
    server.send([frame(FIRST_FRAGMENT, format!("key {start}")), frame(PING, "p")].concat()).await;
    expect(&mut client, [frame(FIRST_FRAGMENT, "key "), frame(PING, "p")].concat()).await;
    server.send([frame(NEXT_FRAGMENT, end), frame(LAST_FRAGMENT, "")].concat()).await;
    expect(&mut client, frame(LAST_FRAGMENT, redacted())).await;
    for first_byte in [TEXT, PING] {
        for (sent, received) in [(start, start), (end, &redacted()[9..])] {
            server.send(frame(first_byte, sent)).await;
            expect(&mut client, frame(first_byte, received)).await;
        }
    }
}

#[tokio::test]
async fn a_frame_that_cannot_be_searched_closes_the_socket_with_the_cause() {
    let fixture = Fixture::with_credential().await;
    for (bytes, cause) in [
        (frame(0xc1, "deflated"), "uses an extension"),
        (b"\x81\x82maskhi".to_vec(), "masked frame"),
        (frame(0x83, "x"), "invalid frame"),
        (frame(LAST_FRAGMENT, "x"), "invalid frame"),
        (frame(PING, "x".repeat(126)), "invalid frame"),
        (b"\x81\x7f\xff\xff\xff\xff\xff\xff\xff\xff".to_vec(), "invalid frame"),
    ] {
        let (mut client, mut server) = open(&fixture).await;
        server.send([frame(TEXT, "good"), bytes].concat()).await;
        expect(&mut client, frame(TEXT, "good")).await;
        let close = client.rest().await;
        assert_eq!((&close[2..4], &close), (&1002_u16.to_be_bytes()[..], &frame(CLOSE, &close[2..])));
        assert!(String::from_utf8_lossy(&close).contains(cause));
        assert!(fixture.report().failure.unwrap().contains(cause));
    }
}

#[tokio::test]
async fn a_server_that_uses_an_extension_unasked_gets_no_socket() {
    let fixture = Fixture::with_credential().await;
    let (mut client, mut server, _) = fixture.exchange("GET /socket", UPGRADE).await;
    server
        .send(format!("HTTP/1.1 101 Go\r\n{UPGRADE}Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n"))
        .await;
    client.message().await.assert(502, "extension that was not offered");
}

#[tokio::test]
async fn a_socket_needs_get_and_post_and_a_client_can_fall_back_without_a_violation() {
    let (with_key, without) = (Fixture::with_credential().await, Fixture::new(Inspection::Inspected).await);
    for (fixture, path, status) in [
        (&with_key, "/admin", 426),
        (&with_key, "/read-only", 426),
        (&without, "/read-only", 426),
        (&without, "/admin", 403),
    ] {
        let mut client = fixture.inspected("api.test").await;
        client.send(fixture.request(&format!("GET {path}"), UPGRADE)).await;
        client.message().await.assert(status, "to allow it, add a line");
        let report = fixture.report();
        assert_eq!(report.outcome.violation().is_some(), status == 403);
        assert!(report.credentials.is_empty() && fixture.lookups() == 0);
    }
    with_key.state().is_audited = true;
    let (mut client, mut server, _) = with_key.exchange("GET /read-only", UPGRADE).await;
    server.send(format!("HTTP/1.1 101 Go\r\n{UPGRADE}\r\n")).await;
    client.head().await.assert(101, "");
    assert!(matches!(with_key.report().outcome, Outcome::Audited(_)));
}

#[tokio::test]
async fn a_socket_is_closed_when_its_credential_is_withdrawn() {
    let fixture = Fixture::with_credential().await;
    let (mut client, mut server) = open(&fixture).await;
    fixture.change_policy(|state| state.credentials.clear());
    assert_eq!([client.rest().await, server.rest().await], [b""; 2]);
    with_timeout(fixture.until(|state| !state.reports.is_empty())).await;
    fixture.assert_denied("withdrawn");
}

#[tokio::test]
async fn the_last_frames_reach_a_client_that_writes_after_the_server_has_left() {
    let redactor = Redactor::new(vec![Arc::new(SecretEncodings::of([SECRET]))]);
    for redactor in [Some(redactor), None] {
        // The client's pipe is too small for the frames, so most of them are still in the proxy when its write fails.
        let ((client, near), (server, far)) = (tokio::io::duplex(16), tokio::io::duplex(4096));
        let last = [frame(TEXT, "x".repeat(1000)), frame(CLOSE, "")].concat();
        Peer::new(server).send(&last).await;
        let relaying = tokio::spawn(relay(near, far, redactor));
        let mut client = Peer::new(client);
        client.send([0; 100]).await;
        assert_eq!(client.rest().await, last);
        drop(client);
        with_timeout(relaying).await.unwrap().unwrap();
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn fragments_and_reads_do_not_affect_a_message(
        parts in vec(prop::sample::select(&[SECRET, " ", "x", "sk-Test"][..]), 0..5),
        fragment in 1..40_usize,
        read in 1..40_usize,
    ) {
        let (text, mut input) = (parts.concat(), frame(FIRST_FRAGMENT, ""));
        for piece in text.as_bytes().chunks(fragment) {
            input.extend([frame(NEXT_FRAGMENT, piece), frame(PING, "")].concat());
        }
        input.extend(frame(LAST_FRAGMENT, "end"));
        let mut frames = Frames::new(Redactor::new(vec![Arc::new(SecretEncodings::of([SECRET]))]));
        let mut output = Vec::new();
        input.chunks(read).for_each(|piece| frames.push(piece, &mut output).unwrap());

        let (mut rest, mut first_bytes, mut message) = (&output[..], Vec::new(), Vec::new());
        while let Some(&[first_byte, length]) = rest.split_off(..2) {
            message.extend_from_slice(rest.split_off(..usize::from(length)).unwrap());
            first_bytes.extend((first_byte != PING).then_some(first_byte));
        }
        prop_assert_eq!(String::from_utf8(message).unwrap(), text.replace(SECRET, &redacted()) + "end");
        let mut expected = vec![NEXT_FRAGMENT; first_bytes.len()];
        expected[0] |= FIRST_FRAGMENT;
        *expected.last_mut().unwrap() |= LAST_FRAGMENT;
        prop_assert_eq!(first_bytes, expected);
    }
}
