//! Bodies that are streams of length-prefixed messages, as in gRPC.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use hyper::HeaderMap;
use tokio::sync::Semaphore;

use super::{
    body::{Filter, Unsearchable},
    decompress::{Coding, Decoder, Reservation},
    headers,
};

/// A flags byte and a 32-bit length. AWS's length comes first, and is followed by more than one byte of header.
const PREFIX_BYTES: usize = 5;
const COMPRESSED: u8 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    /// gRPC, gRPC-Web and Connect.
    Grpc,
    /// The event stream of AWS, which Bedrock uses.
    Aws,
}

impl Framing {
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        match headers::media_type(headers).as_str() {
            "application/grpc" | "application/grpc-web" | "application/connect" => Some(Self::Grpc),
            "application/vnd.amazon.eventstream" => Some(Self::Aws),
            _ => None,
        }
    }
}

/// The position in a stream of messages.
pub struct Position {
    framing: Framing,
    prefix: [u8; PREFIX_BYTES],
    prefix_read: usize,
    /// What is still to come of the current message, after its prefix.
    remaining: usize,
}

impl Position {
    pub fn new(framing: Framing) -> Self {
        Self { framing, prefix: [0; PREFIX_BYTES], prefix_read: 0, remaining: 0 }
    }

    pub fn is_between_messages(&self) -> bool {
        self.prefix_read == 0 && self.remaining == 0
    }

    /// Moves past bytes that must hold no compressed message.
    pub fn pass(&mut self, mut bytes: &[u8]) -> Result<(), Unsearchable> {
        while !bytes.is_empty() {
            if self.remaining > 0 {
                let length = self.remaining.min(bytes.len());
                self.remaining -= length;
                bytes.advance(length);
            } else if self.read_prefix(&mut bytes) && self.is_compressed() {
                return Err(Unsearchable::UndeclaredCoding);
            }
        }
        Ok(())
    }

    /// Consumes bytes of the next prefix, and returns whether it is now complete.
    fn read_prefix(&mut self, input: &mut impl Buf) -> bool {
        let end = PREFIX_BYTES.min(self.prefix_read + input.remaining());
        input.copy_to_slice(&mut self.prefix[self.prefix_read..end]);
        self.prefix_read = end;
        if end < PREFIX_BYTES {
            return false;
        }
        self.prefix_read = 0;
        self.remaining = match (self.framing, self.prefix) {
            (Framing::Grpc, [_, length @ ..]) => u32::from_be_bytes(length) as usize,
            (Framing::Aws, [total @ .., _]) => {
                (u32::from_be_bytes(total) as usize).saturating_sub(PREFIX_BYTES)
            }
        };
        true
    }

    fn is_compressed(&self) -> bool {
        self.framing == Framing::Grpc && self.prefix[0] & COMPRESSED != 0
    }
}

/// A message that is being decoded. It is kept whole, because its length must be sent first.
struct Decoded {
    bytes: Vec<u8>,
    memory: Reservation,
}

impl Decoded {
    fn extend(&mut self, more: &[u8]) -> Result<(), Unsearchable> {
        let capacity = (self.bytes.len() + more.len()).next_power_of_two();
        self.memory.grow_to(capacity)?;
        self.bytes.reserve_exact(capacity - self.bytes.len());
        self.bytes.extend_from_slice(more);
        Ok(())
    }
}

impl AsRef<[u8]> for Decoded {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Replaces each compressed gRPC message with an uncompressed one.
pub struct MessageDecoder {
    coding: Coding,
    quota: Arc<Semaphore>,
    position: Position,
    compressed: Option<(Decoder, Decoded)>,
}

impl MessageDecoder {
    pub fn new(coding: Coding, quota: &Arc<Semaphore>) -> Self {
        Self { coding, quota: Arc::clone(quota), position: Position::new(Framing::Grpc), compressed: None }
    }

    fn complete(&self, mut decoder: Decoder, mut message: Decoded) -> Result<Bytes, Unsearchable> {
        while let Some(more) = Some(decoder.step(&mut Bytes::new())?).filter(|more| !more.is_empty()) {
            message.extend(&more)?;
        }
        message.extend(&decoder.finish()?)?;
        let length = u32::try_from(message.bytes.len() - PREFIX_BYTES).map_err(|_| Unsearchable::Memory)?;
        message.bytes[0] = self.position.prefix[0] & !COMPRESSED;
        message.bytes[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        // The message keeps its reservation until the client has taken all of it.
        Ok(Bytes::from_owner(message))
    }
}

impl Filter for MessageDecoder {
    fn step(&mut self, input: &mut Bytes) -> Result<Bytes, Unsearchable> {
        let position = &mut self.position;
        if position.remaining == 0 {
            if !position.read_prefix(input) {
                return Ok(Bytes::new());
            }
            if !position.is_compressed() {
                return Ok(Bytes::copy_from_slice(&position.prefix));
            }
            let mut message = Decoded { bytes: Vec::new(), memory: Reservation::empty(&self.quota) };
            message.extend(&position.prefix)?;
            self.compressed = Some((Decoder::new(self.coding, &self.quota), message));
        }
        let available = position.remaining.min(input.len());
        let Some((mut decoder, mut message)) = self.compressed.take() else {
            position.remaining -= available;
            return Ok(input.split_to(available));
        };
        let mut unread = input.slice(..available);
        message.extend(&decoder.step(&mut unread)?)?;
        input.advance(available - unread.len());
        position.remaining -= available - unread.len();
        if position.remaining == 0 {
            return self.complete(decoder, message);
        }
        self.compressed = Some((decoder, message));
        Ok(Bytes::new())
    }

    fn finish(&mut self) -> Result<Bytes, Unsearchable> {
        if self.position.is_between_messages() { Ok(Bytes::new()) } else { Err(self.coding.corrupt()) }
    }
}
