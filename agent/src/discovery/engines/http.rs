//! GET requests over an engine's Unix socket.

use std::{io, path::Path, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, Response, StatusCode, body::Incoming, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::{net::UnixStream, time::timeout};

/// A listing of ten thousand containers fits.
const ANSWER_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no such socket")]
    Missing,
    #[error("it gave no answer in {} s", .0.as_secs())]
    Silent(Duration),
    #[error("it answered {0}")]
    Status(StatusCode),
    #[error("{0}")]
    Broken(String),
}

fn broken(cause: impl ToString) -> Error {
    Error::Broken(cause.to_string())
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(limit, work).await.unwrap_or(Err(Error::Silent(limit)))
}

pub async fn get(socket: &Path, route: &str) -> Result<Response<Incoming>, Error> {
    let stream = UnixStream::connect(socket).await.map_err(|error| {
        if error.kind() == io::ErrorKind::NotFound { Error::Missing } else { broken(error) }
    })?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
    // It ends when the response is dropped, and the response reports its errors.
    tokio::spawn(connection);
    let request = Request::get(route).header(header::HOST, "localhost").body(Empty::<Bytes>::new());
    let response = sender.send_request(request.map_err(broken)?).await.map_err(broken)?;
    if response.status().is_success() { Ok(response) } else { Err(Error::Status(response.status())) }
}

pub async fn get_json<T: DeserializeOwned>(socket: &Path, route: &str) -> Result<T, Error> {
    let body =
        Limited::new(get(socket, route).await?.into_body(), ANSWER_BYTES).collect().await.map_err(broken)?;
    parse(&body.to_bytes())
}

/// The error leaves out the text, which may hold a container's environment.
fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|error| {
        broken(format_args!("its answer is not what Docker's API gives, at byte {}", error.column()))
    })
}

/// A response of one JSON value a line.
pub struct Lines {
    body: Incoming,
    unread: Vec<u8>,
}

impl Lines {
    pub fn new(response: Response<Incoming>) -> Self {
        Self { body: response.into_body(), unread: Vec::new() }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        parse(&self.next_line().await?.ok_or_else(|| broken("it closed the connection"))?)
    }

    /// `None` at the response's proper end.
    pub async fn next_line(&mut self) -> Result<Option<Vec<u8>>, Error> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Ok(Some(self.unread.drain(..=end).collect()));
            }
            if self.unread.len() > ANSWER_BYTES {
                return Err(broken("it sent an endless line"));
            }
            let Some(frame) = self.body.frame().await else { return Ok(None) };
            self.unread.extend(frame.map_err(broken)?.data_ref().into_iter().flatten());
        }
    }
}
