//! NRI's transport: two ttrpc connections multiplexed on one socket. Each chunk is prefixed with its connection's id.

use std::io;

use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

/// Connection ids. The runtime calls the plugin on `PLUGIN`, and the plugin calls the runtime on `RUNTIME`.
pub const PLUGIN: u32 = 1;
pub const RUNTIME: u32 = 2;
pub const REQUEST: u8 = 1;
pub const RESPONSE: u8 = 2;

/// The size of a ttrpc header: a length, a stream id, a message type and flags.
const HEADER_BYTES: usize = 10;
/// ttrpc's own limit.
const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// The size of the runtime's read buffer. It drops a plugin that sends a larger chunk.
const MAX_CHUNK_BYTES: usize = 4096;

pub struct Frame {
    pub connection: u32,
    pub stream_id: u32,
    pub body: Vec<u8>,
}

pub struct Multiplexer {
    socket: UnixStream,
    unread: [Vec<u8>; 2],
}

fn within_limit(length: u32, limit: usize) -> io::Result<usize> {
    Some(length as usize)
        .filter(|&length| length <= limit)
        .ok_or_else(|| io::Error::other("the peer does not speak the NRI protocol"))
}

impl Multiplexer {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, unread: Default::default() }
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
            for (connection, unread) in (PLUGIN..).zip(&mut self.unread) {
                let [length, stream_id, ..] = unread.as_chunks().0 else { continue };
                let (end, stream_id) = (
                    HEADER_BYTES + within_limit(u32::from_be_bytes(*length), MAX_MESSAGE_BYTES)?,
                    u32::from_be_bytes(*stream_id),
                );
                if unread.len() >= end {
                    let rest = unread.split_off(end);
                    let body = std::mem::replace(unread, rest).split_off(HEADER_BYTES);
                    return Ok(Frame { connection, stream_id, body });
                }
            }
            let connection = within_limit(self.socket.read_u32().await?.wrapping_sub(PLUGIN), 1)?;
            let length = within_limit(self.socket.read_u32().await?, HEADER_BYTES + MAX_MESSAGE_BYTES)?;
            let unread = &mut self.unread[connection];
            let start = unread.len();
            unread.resize(start + length, 0);
            self.socket.read_exact(&mut unread[start..]).await?;
        }
    }
}
