//! Posts JSON to one URL that the operator gave, over HTTP/1.1. Whether to try again is the caller's choice.

mod headers;
mod pause;
#[cfg(test)]
pub mod tests;
mod url;
mod worker;

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{HeaderMap, Request, StatusCode, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use rustls::pki_types::CertificateDer;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsConnector;

pub use self::{pause::pause, url::Url, worker::Worker};
const TIME_LIMIT: Duration = Duration::from_secs(10);
const ANSWER_BYTES: usize = 64 << 10;

/// None quotes a header's value or the URL's query, which may hold a token.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Setup(#[from] agent_proxy::Error),
    #[error("line {line} of {file:?} {flaw}")]
    Header { file: PathBuf, line: usize, flaw: &'static str },
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("cannot agree on TLS: {0}")]
    Tls(io::Error),
    #[error("no usable answer: {0}")]
    Http(#[from] hyper::Error),
    #[error("no answer in {} s", TIME_LIMIT.as_secs())]
    Silent,
}

#[derive(Debug)]
pub struct Answer {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    /// Empty if it was too long, or cut short.
    pub body: Bytes,
}

pub struct Poster {
    pub url: Url,
    headers_file: Option<PathBuf>,
    tls: Option<TlsConnector>,
}

impl Poster {
    /// `headers_file` has a `Name: value` on each line. It is read for each post, so a token can be rotated.
    pub fn new(url: Url, headers_file: Option<PathBuf>) -> Result<Self, Error> {
        Self::trusting(agent_proxy::system_roots, url, headers_file)
    }

    fn trusting(
        roots: impl FnOnce() -> Vec<CertificateDer<'static>>,
        url: Url,
        headers_file: Option<PathBuf>,
    ) -> Result<Self, Error> {
        let tls = url
            .tls_name
            .is_some()
            .then(|| connector(roots()))
            .transpose()
            .map_err(agent_proxy::Error::from)?;
        let poster = Self { url, headers_file, tls };
        poster.headers().map(|_| poster)
    }

    fn headers(&self) -> Result<HeaderMap, Error> {
        self.headers_file.as_deref().map_or(Ok(HeaderMap::new()), headers::read)
    }

    /// Each post has a connection of its own. No redirect is followed, as the headers would go along.
    pub async fn post(&self, json: Bytes) -> Result<Answer, Error> {
        let mut request = Request::post(self.url.target.clone())
            .header(header::HOST, &self.url.authority)
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::USER_AGENT, concat!("paddock/", env!("CARGO_PKG_VERSION")))
            .body(Full::new(json))
            .expect("its parts come from a parsed URL");
        request.headers_mut().extend(self.headers()?);
        let send = async {
            let stream =
                TcpStream::connect((&*self.url.host, self.url.port)).await.map_err(Error::Connect)?;
            match self.tls.as_ref().zip(self.url.tls_name.clone()) {
                Some((tls, name)) => {
                    exchange(tls.connect(name, stream).await.map_err(Error::Tls)?, request).await
                }
                None => exchange(stream, request).await,
            }
        };
        timeout(TIME_LIMIT, send).await.unwrap_or(Err(Error::Silent))
    }
}

pub fn connector(roots: Vec<CertificateDer<'static>>) -> Result<TlsConnector, rustls::Error> {
    Ok(Arc::new(agent_proxy::client_trusting(roots)?).into())
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
) -> Result<Answer, Error> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // Dropping it closes the connection.
    let mut driver = JoinSet::new();
    driver.spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, ANSWER_BYTES).collect().await.map(|body| body.to_bytes());
    let retry_after = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
    Ok(Answer {
        status: head.status,
        retry_after: retry_after.and_then(|text| delay(text, Timestamp::now())),
        body: body.unwrap_or_default(),
    })
}

/// A number of seconds, or a date.
fn delay(text: &str, now: Timestamp) -> Option<Duration> {
    text.parse().ok().map(Duration::from_secs).or_else(|| {
        let then = DateTimeParser::new().parse_timestamp(text).ok()?;
        Some(then.duration_since(now).try_into().unwrap_or_default())
    })
}
