//! Compressed responses to requests with a credential.

use std::{io::Write, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use flate2::{
    Compression,
    write::{DeflateEncoder, GzEncoder, ZlibEncoder},
};
use proptest::{collection::vec, prelude::*};
use tokio::sync::Semaphore;

use super::{
    fixture::{Fixture, SECRET, redacted},
    peer::{Peer, with_timeout},
    seeded,
};
use crate::{
    body::{Filter, Unsearchable},
    decompress::{Coding, Decoder},
    limits::DECODED_PIECE_BYTES,
};

/// The two parts of `events`, from Node's Brotli encoder with a flush between them.
const BROTLI_EVENTS: [&str; 2] =
    ["CxsA+I3UYq0xbrXbsC/VMZ5+sDRDOZiMM0BSEEmoKgtO4Kv7o3n9s6gFjCmX2sbaZwA=", "wQGAX4IsmAkjDA=="];
/// 32 MiB of newlines, with a window of 16 MiB.
const BROTLI_BOMB: &str = "z///fwAkFOKxQHLv//P//x+ABEAcFoDu/T8=";

fn events() -> [String; 2] {
    [format!("data: {SECRET} {SECRET}\n\n"), format!("data: {SECRET}")]
}

/// Compresses the parts as one stream, with a flush after each. Returns what was sent for each part.
macro_rules! flushed {
    ($encoder:ident, $parts:expr) => {{
        let mut encoder = $encoder::new(Vec::new(), Compression::default());
        let mut parts = Vec::from_iter($parts.iter().map(|part| {
            encoder.write_all(part.as_ref()).and_then(|()| encoder.flush()).unwrap();
            std::mem::take(encoder.get_mut())
        }));
        parts.last_mut().unwrap().extend(encoder.finish().unwrap());
        parts
    }};
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    flushed!(GzEncoder, [bytes]).concat()
}

pub fn deflate(bytes: &[u8]) -> Vec<u8> {
    flushed!(ZlibEncoder, [bytes]).concat()
}

fn compressed_events() -> [(&'static str, Vec<Vec<u8>>); 6] {
    let in_gzip = flushed!(GzEncoder, events());
    [
        ("deflate", flushed!(ZlibEncoder, events())),
        ("deflate", flushed!(DeflateEncoder, events())),
        ("br", BROTLI_EVENTS.map(|part| STANDARD.decode(part).unwrap()).into()),
        ("x-gzip", events().map(|event| gzip(event.as_bytes())).into()),
        ("gzip, identity, deflate", flushed!(ZlibEncoder, in_gzip)),
        ("GZIP", in_gzip),
    ]
}

async fn start_stream(fixture: &Fixture, media_type: &str, coding: &str) -> (Peer, Peer) {
    let (mut client, mut server, _) = fixture.exchange("GET /", "Accept-Encoding: gzip, br\r\n").await;
    let headers = format!("Content-Type: {media_type}\r\nContent-Encoding: {coding}");
    server.send(format!("HTTP/1.1 200 OK\r\n{headers}\r\nTransfer-Encoding: chunked\r\n\r\n")).await;
    assert!(client.head().await.header("content-encoding").is_empty());
    fixture.report();
    (client, server)
}

async fn reply(server: &mut Peer, coding: &str, body: &[u8]) {
    let headers = format!("Content-Encoding: {coding}\r\nContent-MD5: x\r\nContent-Length: {}", body.len());
    server.send([format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n").as_bytes(), body].concat()).await;
}

/// Decodes as a body does. Fails the test if one step returns more than a few buffers.
fn decode(coding: Coding, pieces: &[&[u8]], quota: usize) -> Result<Vec<u8>, Unsearchable> {
    let (mut decoder, mut decoded) = (Decoder::new(coding, &Arc::new(Semaphore::new(quota))), Vec::new());
    for mut input in pieces.iter().map(|piece| Bytes::copy_from_slice(piece)) {
        while let Some(output) =
            Some(decoder.step(&mut input)?).filter(|it| !it.is_empty() || !input.is_empty())
        {
            assert!(output.len() <= 4 * DECODED_PIECE_BYTES);
            decoded.extend_from_slice(&output);
        }
    }
    let before_the_end = decoded.len();
    decoded.extend_from_slice(&decoder.finish()?);
    assert_eq!(decoded.len(), before_the_end, "output was delayed");
    Ok(decoded)
}

#[tokio::test]
async fn each_compressed_event_arrives_redacted_before_the_next_is_sent() {
    let fixture = Fixture::with_credential().await;
    let media_types = ["text/event-stream; charset=utf-8", "application/x-ndjson"].into_iter().cycle();
    for ((coding, parts), media_type) in compressed_events().into_iter().zip(media_types) {
        let (mut client, mut server) = start_stream(&fixture, media_type, coding).await;
        for (index, event) in events().iter().enumerate() {
            for piece in parts[index].chunks(7) {
                server.send_chunk(piece).await;
            }
            if index == 1 {
                server.send_chunk("").await;
            }
            let mut received = String::new();
            while received.len() < event.len() {
                received += &client.chunk().await;
            }
            assert_eq!(received, event.replace(SECRET, &redacted()), "{coding}");
        }
        assert_eq!(client.chunk().await, "");
    }
}

#[tokio::test]
async fn nothing_in_a_response_shows_its_compressed_size() {
    let fixture = Fixture::with_credential().await;
    let (mut client, mut server, _) = fixture.exchange("GET /", "").await;
    let text = String::from_iter((0..16_000_u64).map(|line| format!("{:07}\n", line.pow(3) % 9_999_991)));
    reply(&mut server, "gzip", &gzip(text.as_bytes())).await;
    assert_eq!(client.head().await.head.to_lowercase(), "http/1.1 200 ok\r\ntransfer-encoding: chunked\r\n");
    for piece in text.as_bytes().chunks(DECODED_PIECE_BYTES) {
        assert!(client.chunk().await.as_bytes() == piece);
    }
    assert_eq!((&*client.chunk().await, &*client.head().await.head), ("", ""));
    client.send(fixture.request("HEAD /", "")).await;
    server.head().await;
    server.send("HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 77\r\n\r\n").await;
    assert_eq!(client.head().await.head, "HTTP/1.1 200 OK\r\n");
}

#[tokio::test]
async fn the_chunks_of_a_response_do_not_show_how_well_each_had_compressed() {
    let fixture = Fixture::with_credential().await;
    let (mut client, mut server) = start_stream(&fixture, "application/json", "gzip").await;
    let text = String::from_iter((0..10_000_u64).map(|line| format!("{:07}\n", line.pow(3) % 9_999_991)));
    for piece in gzip(text.as_bytes()).chunks(1000).chain([&[][..]]) {
        server.send_chunk(piece).await;
    }
    for piece in text.as_bytes().chunks(DECODED_PIECE_BYTES) {
        assert!(client.chunk().await.as_bytes() == piece);
    }
    assert_eq!(client.chunk().await, "");
}

#[tokio::test]
async fn a_response_that_cannot_be_decoded_gets_a_502_with_the_cause() {
    let fixture = Fixture::with_credential().await;
    for (coding, cause) in [
        ("zstd", "compressed with zstd, and the proxy decodes only"),
        (SECRET, "compressed with an unknown encoding"),
        ("gzip, gzip, gzip", "more than twice"),
        ("gzip", "its gzip data is corrupt"),
        ("deflate", "its deflate data is corrupt"),
        ("br", "its br data is corrupt"),
    ] {
        let (mut client, mut server, _) = fixture.exchange("GET /", "").await;
        reply(&mut server, coding, SECRET.as_bytes()).await;
        let response = client.message().await;
        response.assert(502, cause);
        assert!(!format!("{response:?}").to_lowercase().contains(&SECRET.to_lowercase()));
        assert!(fixture.report().failure.unwrap().contains(cause));
    }
}

#[tokio::test]
async fn a_stream_that_is_cut_short_does_not_look_complete_and_is_reported() {
    let fixture = Fixture::with_credential().await;
    for (coding, parts) in compressed_events() {
        let (mut client, mut server) = start_stream(&fixture, "text/event-stream", coding).await;
        server.send_chunk(parts.concat().split_last().unwrap().1).await;
        server.send_chunk("").await;
        assert!(!client.rest().await.ends_with(b"0\r\n\r\n"), "{coding}");
        assert!(with_timeout(fixture.next_report()).await.failure.unwrap().contains("cut short"));
    }
}

#[tokio::test]
async fn without_a_credential_a_response_stays_compressed() {
    let fixture = Fixture::new(crate::Inspection::Inspected).await;
    let (mut client, mut server, request) = fixture.exchange("GET /", "Accept-Encoding: zstd\r\n").await;
    reply(&mut server, request.header("accept-encoding")[0], b"packed").await;
    let response = client.message().await;
    assert_eq!((response.header("content-encoding"), &*response.body), (vec!["zstd"], "packed"));
}

#[test]
fn a_bomb_is_decoded_in_small_steps_and_a_large_window_counts_against_the_quota() {
    let (zeros, brotli) = (vec![0; 8 << 20], STANDARD.decode(BROTLI_BOMB).unwrap());
    assert!(decode(Coding::Gzip, &[&gzip(&zeros)], 0).unwrap() == zeros);
    assert!(decode(Coding::Deflate, &[&deflate(&zeros)], 0).unwrap() == zeros);
    assert_eq!(decode(Coding::Brotli, &[&brotli], 16 << 20).map(|bytes| bytes.len()), Ok(32 << 20));
    assert_eq!(decode(Coding::Brotli, &[&brotli], 8 << 20).err(), Some(Unsearchable::Memory));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_cut_decodes_the_same_and_any_damage_ends(
        text in vec(b'a'..b'd', 0..3000),
        size in 1..200_usize,
        damage: (prop::sample::Index, u8),
    ) {
        for (coding, mut bytes) in [(Coding::Gzip, gzip(&text)), (Coding::Deflate, deflate(&text))] {
            prop_assert_eq!(decode(coding, &Vec::from_iter(bytes.chunks(size)), 0), Ok(text.clone()));
            prop_assert!(decode(coding, &[&bytes, b"trailing bytes"], 0).is_err());
            *damage.0.get_mut(&mut bytes) ^= damage.1;
            let decoded = decode(coding, &Vec::from_iter(bytes.chunks(size)), 0);
            prop_assert!(decoded.is_err() || decoded == Ok(text.clone()));
        }
    }
}
