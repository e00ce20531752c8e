//! NRI's transport: two ttrpc connections multiplexed on one socket. Each chunk is prefixed with its connection's id.

use std::{io, time::Duration};

use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

/// Connection ids. The runtime calls the plugin on `PLUGIN`, and the plugin calls the runtime on `RUNTIME`.
pub const PLUGIN: u32 = 1;
pub const RUNTIME: u32 = 2;
pub const REQUEST: u8 = 1;
pub const RESPONSE: u8 = 2;

/// The size of a ttrpc header: a length, a stream id, a message type and flags.
const HEADER_BYTES: usize = 10;
/// ttrpc's own limit. Older runtimes send larger messages all the same.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// Those runtimes abandon a message of more than 16 MiB part way, and never send on that connection again.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const READ_BYTES: usize = 64 << 10;
/// The size of the runtime's read buffer. It drops a plugin that sends a larger chunk.
const MAX_CHUNK_BYTES: usize = 4096;

pub struct Frame {
    pub connection: u32,
    pub stream_id: u32,
    pub body: Vec<u8>,
    /// The message was too large, and `body` is only its start.
    pub is_truncated: bool,
}

/// The bytes of one connection that have yet to become a `Frame`.
#[derive(Default)]
struct Unread {
    bytes: Vec<u8>,
    /// How many bytes of the first message have been dropped.
    dropped: usize,
}

impl Unread {
    fn take_frame(&mut self, connection: u32) -> Option<Frame> {
        let [length, stream_id, ..] = self.bytes.as_chunks().0 else { return None };
        let (length, stream_id) = (u32::from_be_bytes(*length) as usize, u32::from_be_bytes(*stream_id));
        let end = HEADER_BYTES + length - self.dropped;
        if self.bytes.len() < end {
            self.dropped += self.bytes.len().saturating_sub(HEADER_BYTES + MAX_MESSAGE_BYTES);
            self.bytes.truncate(HEADER_BYTES + MAX_MESSAGE_BYTES);
            return None;
        }
        let rest = Self { bytes: self.bytes.split_off(end), dropped: 0 };
        let mut body = std::mem::replace(self, rest).bytes.split_off(HEADER_BYTES);
        body.truncate(MAX_MESSAGE_BYTES);
        Some(Frame { connection, stream_id, body, is_truncated: length > MAX_MESSAGE_BYTES })
    }
}

pub struct Multiplexer {
    socket: UnixStream,
    unread: [Unread; 2],
    /// The current chunk: its index in `unread`, and how many of its bytes are still to come.
    chunk: (usize, usize),
    pub stall_timeout: Duration,
}

impl Multiplexer {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, unread: Default::default(), chunk: (0, 0), stall_timeout: STALL_TIMEOUT }
    }

    pub async fn send(
        &mut self,
        connection: u32,
        stream_id: u32,
        kind: u8,
        message: &impl Message,
    ) -> io::Result<()> {
        let body = message.encode_to_vec();
        let header = [body.len() as u32, stream_id].map(u32::to_be_bytes);
        for chunk in [header.as_flattened(), &[kind, 0], &body].concat().chunks(MAX_CHUNK_BYTES) {
            let prefix = [connection, chunk.len() as u32].map(u32::to_be_bytes);
            self.socket.write_all(&[prefix.as_flattened(), chunk].concat()).await?;
        }
        Ok(())
    }

    pub async fn receive(&mut self) -> io::Result<Frame> {
        loop {
            if let Some(frame) =
                (PLUGIN..).zip(&mut self.unread).find_map(|(id, unread)| unread.take_frame(id))
            {
                return Ok(frame);
            }
            if self.unread.iter().all(|unread| unread.bytes.is_empty()) {
                self.read_more().await?;
            } else {
                let stalled = |_| io::Error::other("the runtime stopped in the middle of a message");
                timeout(self.stall_timeout, self.read_more()).await.map_err(stalled)??;
            }
        }
    }

    async fn read_more(&mut self) -> io::Result<()> {
        if self.chunk.1 == 0 {
            let index = self.socket.read_u32().await?.wrapping_sub(PLUGIN) as usize;
            if index >= self.unread.len() {
                return Err(io::Error::other("the peer does not speak the NRI protocol"));
            }
            self.chunk = (index, self.socket.read_u32().await? as usize);
        }
        let (bytes, length) = (&mut self.unread[self.chunk.0].bytes, self.chunk.1.min(READ_BYTES));
        let start = bytes.len();
        bytes.resize(start + length, 0);
        self.chunk.1 -= self.socket.read_exact(&mut bytes[start..]).await?;
        Ok(())
    }
}
