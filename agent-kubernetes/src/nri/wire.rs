//! NRI's transport: two ttrpc connections that share one socket, each piece behind the number of its own.

use std::io;

use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

/// The runtime calls the plugin on the first, and is called on the second.
pub const PLUGIN: u32 = 1;
pub const RUNTIME: u32 = 2;
pub const REQUEST: u8 = 1;
pub const RESPONSE: u8 = 2;

/// A length, a call's number, its kind and flags.
const HEADER_BYTES: usize = 10;
/// ttrpc's own limit.
const MESSAGE_BYTES: usize = 4 << 20;

pub struct Frame {
    pub connection: u32,
    pub call: u32,
    pub body: Vec<u8>,
}

pub struct Wire {
    socket: UnixStream,
    unread: [Vec<u8>; 2],
}

fn within_limit(length: u32, limit: usize) -> io::Result<usize> {
    Some(length as usize)
        .filter(|&length| length <= limit)
        .ok_or_else(|| io::Error::other("it does not speak NRI"))
}

impl Wire {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, unread: Default::default() }
    }

    pub async fn send(
        &mut self,
        connection: u32,
        call: u32,
        kind: u8,
        message: &impl Message,
    ) -> io::Result<()> {
        let body = message.encode_to_vec();
        let words =
            [connection, (HEADER_BYTES + body.len()) as u32, body.len() as u32, call].map(u32::to_be_bytes);
        self.socket.write_all(&[words.as_flattened(), &[kind, 0], &body].concat()).await
    }

    pub async fn receive(&mut self) -> io::Result<Frame> {
        loop {
            for (connection, unread) in (PLUGIN..).zip(&mut self.unread) {
                let [length, call, ..] = unread.as_chunks().0 else { continue };
                let (end, call) = (
                    HEADER_BYTES + within_limit(u32::from_be_bytes(*length), MESSAGE_BYTES)?,
                    u32::from_be_bytes(*call),
                );
                if unread.len() >= end {
                    let rest = unread.split_off(end);
                    let body = std::mem::replace(unread, rest).split_off(HEADER_BYTES);
                    return Ok(Frame { connection, call, body });
                }
            }
            let connection = within_limit(self.socket.read_u32().await?.wrapping_sub(PLUGIN), 1)?;
            let length = within_limit(self.socket.read_u32().await?, HEADER_BYTES + MESSAGE_BYTES)?;
            let unread = &mut self.unread[connection];
            let start = unread.len();
            unread.resize(start + length, 0);
            self.socket.read_exact(&mut unread[start..]).await?;
        }
    }
}
