//! Relays a WebSocket (RFC 6455). If its handshake had a credential, the server's frames are redacted.

use std::sync::Arc;

use agent_api::Origin;
use bytes::Buf;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{
    CallerSource, Report, allowance::Allowance, body::Unsearchable, limits::RELAY_BUFFER_BYTES,
    problem::Problem, redact::Redactor, session::Session, stream::Stream,
};

const FINAL: u8 = 0x80;
const RESERVED: u8 = 0x70;
const OPCODE: u8 = 0x0f;
const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PONG: u8 = 10;
const MASKED: u8 = 0x80;
const LONGEST_SHORT: u8 = 125;
const LENGTH_16: u8 = 126;
const LENGTH_64: u8 = 127;
const PROTOCOL_ERROR: u16 = 1002;

pub struct WebSocket {
    pub upgrade: OnUpgrade,
    pub origin: Origin,
    pub redactor: Option<Redactor>,
    pub allowance: Arc<Allowance>,
}

impl<K: CallerSource> Session<K> {
    pub async fn relay_websocket(&self, socket: WebSocket, mut client: Stream, report: Report) {
        let WebSocket { upgrade, origin, redactor, allowance: _held } = socket;
        let Ok(upstream) = upgrade.await.map(TokioIo::new) else { return };
        let outcome = relay(&mut client, upstream, redactor).await;
        // Any other error is one side leaving, which the other learns by the close.
        let Some(Ok(cause)) = outcome.err().map(io::Error::downcast::<Unsearchable>) else { return };
        self.report_failed(report, &Problem::unusable(&origin, &cause.into())).await;
        let reason = [
            &PROTOCOL_ERROR.to_be_bytes(),
            format!("paddock: the server's stream failed: {cause}").as_bytes(),
        ]
        .concat();
        let mut close = Vec::new();
        write_frame(&mut close, FINAL | CLOSE, &reason);
        client.close_gracefully(&close, self.proxy.limits.linger_timeout).await;
    }
}

/// Copies both ways until both have ended. If the server leaves first, its last frames still reach the client.
pub async fn relay(
    client: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
    redactor: Option<Redactor>,
) -> io::Result<()> {
    let ((mut from_client, to_client), (from_server, mut to_server)) = (io::split(client), io::split(server));
    let sending = async {
        if io::copy(&mut from_client, &mut to_server).await.is_err() {
            // Unread input would block the client, and make the close a reset.
            io::copy(&mut from_client, &mut io::sink()).await?;
        }
        _ = to_server.shutdown().await;
        Ok(())
    };
    tokio::try_join!(sending, copy_frames(from_server, to_client, redactor.map(Frames::new))).map(drop)
}

async fn copy_frames(
    mut server: impl AsyncRead + Unpin,
    mut client: impl AsyncWrite + Unpin,
    mut frames: Option<Frames>,
) -> io::Result<()> {
    let (mut input, mut output) = (vec![0; RELAY_BUFFER_BYTES], Vec::new());
    // A reset counts as the end. The client can tell the two apart by the close frame.
    while let Ok(length @ 1..) = server.read(&mut input).await {
        output.clear();
        let outcome = frames.as_mut().map(|frames| frames.push(&input[..length], &mut output));
        client.write_all(if outcome.is_some() { &output } else { &input[..length] }).await?;
        client.flush().await?;
        outcome.transpose().map_err(io::Error::other)?;
    }
    client.shutdown().await
}

/// The frame whose payload is arriving.
struct Payload {
    is_final: bool,
    is_control: bool,
    remaining: u64,
}

/// Redacts a server's frames as they stream, in memory that does not depend on their size.
///
/// The unfinished word at the end of a fragment moves to the next fragment. A message's last frame holds nothing back.
pub struct Frames {
    header: Vec<u8>,
    payload: Option<Payload>,
    /// The opcode for the next fragment that goes out, while a message is unfinished.
    next_opcode: Option<u8>,
    data: Redactor,
    /// A control frame may come between two fragments, and must not hide that they join up to a secret.
    control: Redactor,
}

impl Frames {
    pub fn new(redactor: Redactor) -> Self {
        Self {
            header: Vec::new(),
            payload: None,
            next_opcode: None,
            data: redactor.clone(),
            control: redactor,
        }
    }

    /// Takes the next bytes, and appends what can be sent. After an error, the output ends between two frames.
    pub fn push(&mut self, mut input: &[u8], output: &mut Vec<u8>) -> Result<(), Unsearchable> {
        loop {
            if let Some(mut payload) = self.payload.take() {
                let (piece, rest) = input.split_at(payload.remaining.min(input.len() as u64) as usize);
                payload.remaining -= piece.len() as u64;
                self.pass(&payload, piece, output);
                (self.payload, input) = ((payload.remaining > 0).then_some(payload), rest);
            }
            let Ok(byte) = input.try_get_u8() else { return Ok(()) };
            self.header.push(byte);
            if let Some(length) = payload_length(&self.header)? {
                self.payload = Some(self.begin(self.header[0], length, output)?);
                self.header.clear();
            }
        }
    }

    fn begin(&mut self, first_byte: u8, length: u64, output: &mut Vec<u8>) -> Result<Payload, Unsearchable> {
        let (is_final, opcode) = (first_byte & FINAL != 0, first_byte & OPCODE);
        let next_opcode = match (opcode, self.next_opcode) {
            _ if first_byte & RESERVED != 0 => {
                return Err(Unsearchable::WebSocket("a frame that uses an extension"));
            }
            (CLOSE..=PONG, _) if is_final && length <= LONGEST_SHORT.into() => {
                write_header(output, first_byte, length);
                return Ok(Payload { is_final, is_control: true, remaining: length });
            }
            (TEXT | BINARY, None) => opcode,
            (CONTINUATION, Some(next_opcode)) => next_opcode,
            _ => return Err(Unsearchable::WebSocket("an invalid frame")),
        };
        if is_final {
            write_header(output, FINAL | next_opcode, length + self.data.held_back() as u64);
        }
        self.next_opcode = (!is_final).then_some(next_opcode);
        Ok(Payload { is_final, is_control: false, remaining: length })
    }

    fn pass(&mut self, payload: &Payload, piece: &[u8], output: &mut Vec<u8>) {
        let redactor = if payload.is_control { &mut self.control } else { &mut self.data };
        let is_last = payload.is_final && payload.remaining == 0;
        let released = if is_last { redactor.end_message(piece) } else { redactor.push(piece) };
        if payload.is_final {
            output.extend_from_slice(&released);
        } else if let Some(opcode) = self.next_opcode.as_mut().filter(|_| !released.is_empty()) {
            write_frame(output, std::mem::replace(opcode, CONTINUATION), &released);
        }
    }
}

/// The length in a frame's header, or `None` if the header is incomplete.
fn payload_length(header: &[u8]) -> Result<Option<u64>, Unsearchable> {
    Ok(match *header {
        [_, MASKED..=u8::MAX] => return Err(Unsearchable::WebSocket("a masked frame")),
        [_, LENGTH_64, 0x80..=u8::MAX] => return Err(Unsearchable::WebSocket("an invalid frame")),
        [_, length @ ..=LONGEST_SHORT] => Some(length.into()),
        [_, LENGTH_16, high, low] => Some(u16::from_be_bytes([high, low]).into()),
        [_, LENGTH_64, ref length @ ..] => length.try_into().ok().map(u64::from_be_bytes),
        _ => None,
    })
}

fn write_header(output: &mut Vec<u8>, first_byte: u8, length: u64) {
    let bytes = length.to_be_bytes();
    let (second_byte, extended) = match (u8::try_from(length), u16::try_from(length)) {
        (Ok(short @ ..=LONGEST_SHORT), _) => (short, &[][..]),
        (_, Ok(_)) => (LENGTH_16, &bytes[6..]),
        _ => (LENGTH_64, &bytes[..]),
    };
    output.extend([first_byte, second_byte]);
    output.extend(extended);
}

pub fn write_frame(output: &mut Vec<u8>, first_byte: u8, payload: &[u8]) {
    write_header(output, first_byte, payload.len() as u64);
    output.extend_from_slice(payload);
}
