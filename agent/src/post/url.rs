//! Where posts go.

use std::{fmt, str::FromStr};

use hyper::Uri;
use rustls::pki_types::ServerName;

#[derive(Clone, Debug)]
pub struct Url {
    pub(super) authority: String,
    /// Without brackets.
    pub(super) host: String,
    pub(super) port: u16,
    /// Only for https.
    pub(super) tls_name: Option<ServerName<'static>>,
    /// The path and the query.
    pub(super) target: Uri,
}

impl Url {
    /// Gives a URL without a path the service's usual one.
    pub fn or_path(self, usual: &'static str) -> Self {
        if self.target == "/" { Self { target: Uri::from_static(usual), ..self } } else { self }
    }
}

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a URL that starts with http:// or https://";
        let url: Uri = text.parse().map_err(|_| EXPECTED)?;
        let (is_tls, authority) = match (url.scheme_str(), url.authority()) {
            (Some(scheme @ ("http" | "https")), Some(authority)) => (scheme == "https", authority),
            _ => return Err(EXPECTED),
        };
        if authority.as_str().contains('@') {
            return Err("anyone can read a command line; put the password in the file of headers");
        }
        let port = match authority.port_u16() {
            Some(port @ 1..) => port,
            _ if authority.as_str() != authority.host() => return Err("a port is a number from 1 to 65535"),
            _ if is_tls => 443,
            _ => 80,
        };
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let name =
            ServerName::try_from(host.clone()).map_err(|_| "the host is neither a name nor an address")?;
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        Ok(Self {
            authority: authority.to_string(),
            tls_name: is_tls.then_some(name),
            target: format!("{}{query}", url.path()).parse().map_err(|_| EXPECTED)?,
            host,
            port,
        })
    }
}

impl Url {
    /// For a URL whose path may be a secret.
    pub fn origin(&self) -> String {
        format!("{}://{}", if self.tls_name.is_some() { "https" } else { "http" }, self.authority)
    }
}

/// Without the query, which may hold a token.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin(), self.target.path())
    }
}
