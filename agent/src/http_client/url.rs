//! A URL from the command line.

use std::{fmt, str::FromStr};

use hyper::Uri;
use rustls::pki_types::ServerName;

#[derive(Clone, Debug)]
pub struct Url {
    origin: String,
    path: String,
    query: Option<String>,
}

impl Url {
    /// Gives a URL without a path the service's usual one.
    pub fn or_path(self, usual: &str) -> Self {
        if self.path == "/" && self.query.is_none() { Self { path: usual.to_owned(), ..self } } else { self }
    }

    /// For a URL whose path may be a secret.
    pub fn origin(&self) -> String {
        self.origin.clone()
    }

    pub(super) fn is_https(&self) -> bool {
        self.origin.starts_with("https:")
    }

    pub(super) fn with_query(&self) -> String {
        self.query.as_ref().map_or_else(|| self.to_string(), |query| format!("{self}?{query}"))
    }
}

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a URL that starts with http:// or https://";
        let url: Uri = text.parse().map_err(|_| EXPECTED)?;
        let (Some(scheme @ ("http" | "https")), Some(authority)) = (url.scheme_str(), url.authority()) else {
            return Err(EXPECTED);
        };
        if authority.as_str().contains('@') {
            return Err("anyone can read a command line; put the password in the file of headers");
        }
        if authority.as_str() != authority.host() && matches!(authority.port_u16(), None | Some(0)) {
            return Err("a port is a number from 1 to 65535");
        }
        ServerName::try_from(authority.host().trim_matches(['[', ']']))
            .map_err(|_| "the host is neither a name nor an address")?;
        Ok(Self {
            origin: format!("{scheme}://{authority}"),
            path: url.path().to_owned(),
            query: url.query().map(str::to_owned),
        })
    }
}

/// Without the query, which may hold a token.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin, self.path)
    }
}
