//! Peeks at the first bytes in a tunnel for a TLS ClientHello, without consuming them. rustls does the parsing.

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;

use super::{Host, limits::CLIENT_HELLO_BYTES, problem::Problem, stream::Stream};

/// The first bytes of a handshake record, in any version of TLS.
pub const RECORD_START: [u8; 2] = [22, 3];
/// A fatal TLS `access_denied` alert.
pub const ACCESS_DENIED_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

#[derive(Debug, PartialEq, Eq)]
pub enum FirstMessage {
    /// The client closed its side without sending anything.
    Nothing,
    /// A TLS ClientHello, with its SNI.
    Hello(Option<Host>),
    Other,
}

pub async fn read(client: &mut Stream) -> Result<FirstMessage, Problem> {
    let mut seen = Vec::new();
    let first_message = read_into(&mut seen, client).await;
    client.put_back(&seen);
    first_message
}

async fn read_into(seen: &mut Vec<u8>, client: &mut Stream) -> Result<FirstMessage, Problem> {
    let unreadable = || Problem::malformed("the TLS ClientHello cannot be read, or is older than TLS 1.2");
    let mut acceptor = Acceptor::default();
    let mut buffer = vec![0; 4096];
    while seen.len() < CLIENT_HELLO_BYTES {
        let length = client.read(&mut buffer).await.unwrap_or(0);
        if length == 0 {
            return if seen.is_empty() { Ok(FirstMessage::Nothing) } else { Err(unreadable()) };
        }
        let mut piece = &buffer[..length];
        seen.extend(piece);
        if seen.iter().zip(RECORD_START).any(|(&byte, expected)| byte != expected) {
            return Ok(FirstMessage::Other);
        }
        while !piece.is_empty() {
            if !matches!(acceptor.read_tls(&mut piece), Ok(1..)) {
                return Err(unreadable());
            }
            if let Some(accepted) = acceptor.accept().map_err(|_| unreadable())? {
                let name = accepted.client_hello().server_name().map(Host::parse);
                return name.map(|host| host.ok_or_else(unreadable)).transpose().map(FirstMessage::Hello);
            }
        }
    }
    Err(Problem::malformed(format_args!("the TLS ClientHello is longer than {CLIENT_HELLO_BYTES} bytes")))
}
