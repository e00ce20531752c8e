//! One end of a connection, which writes HTTP as text and reads it without hyper.

use std::{io, sync::Arc, time::Duration};

use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Host, Keys, authority::provider, stream::Duplex};

/// Turns a hang into a failure.
pub async fn with_timeout<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it never happened")
}

fn client_config(roots: RootCertStore) -> Arc<ClientConfig> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
}

/// Builds a ClientHello. If `host` is an IP address, it has no SNI.
pub fn build_client_hello(host: &str) -> Vec<u8> {
    let config = client_config(RootCertStore::empty());
    let mut bytes = Vec::new();
    ClientConnection::new(config, host.to_owned().try_into().unwrap())
        .unwrap()
        .write_tls(&mut bytes)
        .unwrap();
    bytes
}

#[derive(Debug)]
pub struct Message {
    pub head: String,
    /// The body, followed by any trailers.
    pub body: String,
}

impl Message {
    pub fn first_line(&self) -> &str {
        self.head.lines().next().unwrap()
    }

    pub fn header(&self, wanted: &str) -> Vec<&str> {
        let headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.filter(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value).collect()
    }

    #[track_caller]
    pub fn assert(&self, status: u16, text: &str) {
        assert!(self.head[9..].starts_with(&status.to_string()) && self.body.contains(text), "{self:?}");
    }
}

pub struct Peer(pub BufReader<Box<dyn Duplex>>);

impl Peer {
    pub fn new(stream: impl Duplex) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    pub async fn start_tls(self, host: &str, trusted: &Keys) -> io::Result<Self> {
        self.start_tls_offering(host, trusted, &[]).await
    }

    /// Fails the test unless the server chooses the first of the protocols.
    pub async fn start_tls_offering(
        self,
        host: &str,
        trusted: &Keys,
        protocols: &[&str],
    ) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add(trusted.authority.certificate.clone()).unwrap();
        let mut config = Arc::unwrap_or_clone(client_config(roots));
        config.alpn_protocols = protocols.iter().map(|&protocol| protocol.into()).collect();
        let connector = TlsConnector::from(Arc::new(config));
        let stream = with_timeout(connector.connect(host.to_owned().try_into().unwrap(), self.0)).await?;
        assert_eq!(stream.get_ref().1.alpn_protocol(), protocols.first().map(|protocol| protocol.as_bytes()));
        Ok(Self::new(stream))
    }

    pub async fn accept_tls(self, host: &str, issuer: &Keys) -> io::Result<Self> {
        self.accept_tls_for(host, issuer, &["http/1.1"]).await
    }

    pub async fn accept_tls_for(self, host: &str, issuer: &Keys, protocols: &[&str]) -> io::Result<Self> {
        let mut config =
            Arc::unwrap_or_clone(issuer.authority.server_for(&Host::parse(host).unwrap()).unwrap());
        config.alpn_protocols = protocols.iter().map(|&protocol| protocol.into()).collect();
        with_timeout(TlsAcceptor::from(Arc::new(config)).accept(self.0)).await.map(Self::new)
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        with_timeout(self.0.write_all(bytes.as_ref())).await.unwrap();
        with_timeout(self.0.flush()).await.unwrap();
    }

    pub async fn send_chunk(&mut self, data: impl AsRef<[u8]>) {
        let data = data.as_ref();
        self.send([format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat()).await;
    }

    pub async fn reply(&mut self, headers: &str, body: &str) {
        self.send(format!("HTTP/1.1 200 OK\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len())).await;
    }

    pub async fn close_sending(&mut self) {
        self.0.shutdown().await.unwrap();
    }

    pub async fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        with_timeout(self.0.read_exact(&mut bytes)).await.unwrap();
        bytes
    }

    /// Reads until the other end closes or resets the connection.
    pub async fn rest(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        _ = with_timeout(self.0.read_to_end(&mut bytes)).await;
        bytes
    }

    async fn line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(with_timeout(self.0.read_line(&mut line)).await.unwrap(), 0, "the connection was closed");
        line
    }

    pub async fn head(&mut self) -> Message {
        let mut head = String::new();
        loop {
            match self.line().await.as_str() {
                "\r\n" => return Message { head, body: String::new() },
                line => head.push_str(line),
            }
        }
    }

    /// Reads one chunk. The terminating chunk is empty.
    pub async fn chunk(&mut self) -> String {
        let length = usize::from_str_radix(self.line().await.trim(), 16).unwrap();
        let chunk = String::from_utf8(self.bytes(length).await).unwrap();
        if length > 0 {
            self.line().await;
        }
        chunk
    }

    pub async fn message(&mut self) -> Message {
        let mut message = self.head().await;
        if let [length] = message.header("content-length")[..] {
            message.body = String::from_utf8(self.bytes(length.parse().unwrap()).await).unwrap();
        } else if message.header("transfer-encoding") == ["chunked"] {
            while let Some(chunk) = Some(self.chunk().await).filter(|chunk| !chunk.is_empty()) {
                message.body += &chunk;
            }
            message.body += &self.head().await.head;
        }
        message
    }
}
