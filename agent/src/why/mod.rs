//! The socket through which a sandbox asks about its own refusals and for grants, and both of its ends.
//!
//! The server sends a [`Greeting`], the client a `Question`, and the server a `Result` with the `Answer`, each as one
//! line of JSON.

mod answers;
mod caller;
mod client;
pub mod hook;
mod server;
pub mod text;

use std::io;

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

pub use self::{client::ask, server::start};

/// The socket's name in the directory that sandboxes share.
const SOCKET: &str = "why.sock";

/// The name that the client must give its process, or why it is refused. See `Caller`.
type Greeting = Result<String, String>;

async fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes()).await
}

/// Each side waits for the other's line before it sends its own, so nothing is left in the buffer.
async fn receive<T: DeserializeOwned>(stream: &mut UnixStream, max_bytes: u64) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::new(stream.take(max_bytes)).read_until(b'\n', &mut line).await?;
    Ok(serde_json::from_slice(&line)?)
}
