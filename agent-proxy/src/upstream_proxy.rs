//! The corporate proxy through which this one reaches servers: its settings, and the CONNECT handshake.

use std::{io, net::IpAddr, path::PathBuf, sync::Arc};

use agent_api::{Host, HostPort};
use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::StatusCode;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::Instant,
};

use super::{
    Error, files,
    limits::{CONNECT_RESPONSE_BYTES, HEADER_LINES, SECRET_BYTES},
    log_throttle::LogThrottle,
};

/// At the upstream proxy, these would be its own loopback and its own link, which no policy means.
const ALWAYS_DIRECT: &str = "127.0.0.0/8, ::1, 169.254.0.0/16, fe80::/10";

/// No message quotes the URL or the file, as either may hold a password.
#[derive(Debug, thiserror::Error)]
pub enum UpstreamProxyError {
    #[error("the upstream proxy's URL must have the form http://HOST:PORT")]
    Url,
    #[error(
        "the upstream proxy's URL must start with http://, since SOCKS and TLS to the proxy are not supported"
    )]
    Scheme,
    #[error("{0:?} is not a domain, an address, a CIDR range or `*`, so it cannot bypass the upstream proxy")]
    Exception(String),
    #[error("{0:?} must hold one line of the form USER:PASSWORD")]
    Login(PathBuf),
    #[error(transparent)]
    File(#[from] Error),
}

#[derive(Clone)]
enum Login {
    FromUrl(Vec<u8>),
    /// It is read for each connection, so that the password can be changed.
    File(PathBuf),
}

#[derive(Clone)]
enum Pattern {
    All,
    /// The name and all names below it.
    Domain(String),
    Network(IpNet),
}

/// An entry in the syntax of `NO_PROXY`.
#[derive(Clone)]
pub(super) struct Exception {
    pattern: Pattern,
    port: Option<u16>,
}

#[derive(Clone)]
pub struct UpstreamProxy {
    endpoint: HostPort,
    login: Option<Login>,
    unusable_logins: Arc<LogThrottle>,
    pub(super) exceptions: Vec<Exception>,
    /// Whether it is trusted to resolve names, and to keep their traffic out of private networks.
    pub resolves_names: bool,
}

impl UpstreamProxy {
    pub fn parse(url: &str) -> Result<Self, UpstreamProxyError> {
        let rest = match url.trim().split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => rest,
            Some(_) => return Err(UpstreamProxyError::Scheme),
            None => url.trim(),
        };
        let (user, authority) = rest.rsplit_once('@').map_or((None, rest), |(user, rest)| (Some(user), rest));
        let login = user.map(|user| {
            let missing_colon = (!user.contains(':')).then_some(b':');
            Login::FromUrl(percent_decode_str(user).chain(missing_colon).collect())
        });
        let endpoint =
            HostPort::parse(authority.trim_end_matches('/'), Some(80)).ok_or(UpstreamProxyError::Url)?;
        let mut proxy = Self {
            endpoint,
            login,
            unusable_logins: Arc::default(),
            exceptions: Vec::new(),
            resolves_names: false,
        };
        proxy.add_exceptions(ALWAYS_DIRECT)?;
        Ok(proxy)
    }

    pub fn endpoint(&self) -> &HostPort {
        &self.endpoint
    }

    pub fn has_login(&self) -> bool {
        self.login.is_some()
    }

    pub fn set_login_file(&mut self, file: PathBuf) -> Result<(), UpstreamProxyError> {
        read_login(file.clone())?;
        self.login = Some(Login::File(file));
        Ok(())
    }

    /// Adds destinations that are reached directly, from a list in the syntax of `NO_PROXY`.
    pub fn add_exceptions(&mut self, list: &str) -> Result<(), UpstreamProxyError> {
        for entry in list.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty()) {
            let exception =
                Exception::parse(entry).ok_or_else(|| UpstreamProxyError::Exception(entry.to_owned()))?;
            self.exceptions.push(exception);
        }
        Ok(())
    }

    pub(super) fn is_bypassed(&self, host: &Host, port: u16) -> bool {
        self.exceptions.iter().any(|exception| exception.covers(host, port))
    }

    /// Asks for a tunnel on a new connection to the upstream proxy, and returns the status of its answer.
    pub(super) async fn ask_for_tunnel(
        &self,
        stream: &mut TcpStream,
        to: &HostPort,
    ) -> io::Result<StatusCode> {
        let login = match self.login.clone() {
            Some(Login::FromUrl(login)) => Some(login),
            // The cause names a file on the host, and the sandbox sees this error.
            Some(Login::File(file)) => {
                Some(tokio::task::spawn_blocking(|| read_login(file)).await?.map_err(|cause| {
                    self.log_unusable_login(&cause);
                    io::Error::other("the file with its password cannot be used")
                })?)
            }
            None => None,
        };
        let authorization =
            login.map(|login| format!("Proxy-Authorization: Basic {}\r\n", STANDARD.encode(login)));
        let request =
            format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n{}\r\n", authorization.unwrap_or_default());
        stream.write_all(request.as_bytes()).await?;
        read_status(stream).await
    }

    fn log_unusable_login(&self, cause: &UpstreamProxyError) {
        if self.unusable_logins.add(Instant::now()).is_some() {
            tracing::warn!("cannot log in to the upstream proxy: {cause}");
        }
    }
}

fn read_login(file: PathBuf) -> Result<Vec<u8>, UpstreamProxyError> {
    let content = files::read_private(&file, SECRET_BYTES)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&content);
    let line = text.trim_ascii();
    if is_malformed || !line.contains(':') || line.contains(char::is_control) {
        return Err(UpstreamProxyError::Login(file));
    }
    Ok(line.into())
}

/// Reads a response's head and not one byte more, since what follows belongs to the tunnel.
async fn read_status(stream: &mut TcpStream) -> io::Result<StatusCode> {
    let invalid = || io::Error::other("its answer is not a valid HTTP response");
    let (mut head, mut consumed) = (vec![0; CONNECT_RESPONSE_BYTES], 0);
    loop {
        let end = consumed + stream.peek(&mut head[consumed..]).await?;
        let (parsed, code) = {
            let mut lines = [httparse::EMPTY_HEADER; HEADER_LINES];
            let mut response = httparse::Response::new(&mut lines);
            (response.parse(&head[..end]).map_err(|_| invalid())?, response.code)
        };
        match parsed {
            httparse::Status::Complete(length) => {
                stream.read_exact(&mut head[consumed..length]).await?;
                return code.and_then(|code| StatusCode::from_u16(code).ok()).ok_or_else(invalid);
            }
            httparse::Status::Partial if end == consumed || end == head.len() => return Err(invalid()),
            httparse::Status::Partial => consumed += stream.read_exact(&mut head[consumed..end]).await?,
        }
    }
}

impl Exception {
    fn parse(entry: &str) -> Option<Self> {
        let whole = |pattern| Some(Self { pattern, port: None });
        if entry == "*" {
            return whole(Pattern::All);
        }
        if let Ok(network) = entry.parse().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)) {
            return whole(Pattern::Network(network));
        }
        let entry = entry.strip_prefix("*.").or(entry.strip_prefix('.')).unwrap_or(entry);
        let (host, port) = match HostPort::parse(entry, None) {
            Some(HostPort { host, port }) => (host, Some(port)),
            None => (Host::parse(entry)?, None),
        };
        let pattern = match host {
            Host::Name(name) => Pattern::Domain(name),
            Host::Address(address) => Pattern::Network(address.into()),
        };
        Some(Self { pattern, port })
    }

    fn covers(&self, host: &Host, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
            && match (&self.pattern, host) {
                (Pattern::All, _) => true,
                (Pattern::Domain(domain), Host::Name(name)) => {
                    name.strip_suffix(domain).is_some_and(|labels| labels.is_empty() || labels.ends_with('.'))
                }
                (Pattern::Network(network), Host::Address(address)) => network.contains(address),
                _ => false,
            }
    }
}
