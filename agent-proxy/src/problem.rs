//! The reasons why the proxy answers a request itself, and its error responses.

use std::error::Error as _;

use agent_api::{Origin, Printable, Rule};
use agent_common::violation::Kind;
use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Response, StatusCode,
    header::{self, HeaderValue},
};

use super::{Error, Refusal, body::BodyError, limits::PATH_BYTES, token};

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("denied; rule: {}{}", .0.rule, remedy(.0))]
    Refused(Refusal),
    #[error(
        "this connection was not identified as coming from a sandbox that may use the proxy; if it does come from one, try again"
    )]
    UnknownCaller,
    #[error("malformed request: {0}")]
    Malformed(String),
    #[error("the request's head is too large, or has too many lines")]
    TooLarge,
    #[error("the path is longer than {PATH_BYTES} bytes")]
    LongPath,
    #[error("the client took too long to send {0}")]
    ClientTimeout(&'static str),
    #[error("this host needs the sandbox's token, as the password in the proxy's URL")]
    NoToken,
    #[error(transparent)]
    BadToken(#[from] token::TokenError),
    /// The refusal is of one of the two methods.
    #[error("a WebSocket needs both GET and POST to be allowed, so use ordinary requests{}", remedy(.0))]
    NoWebSocket(Refusal),
    #[error("this sandbox has too many connections open")]
    SandboxConnectionLimit,
    #[error("the proxy has too many connections open")]
    ProxyConnectionLimit,
    /// The cause names a file, a program or a Kubernetes Secret, so only the report has it.
    #[error("the secret of credential {name:?} cannot be used")]
    Secret { name: String, cause: Box<Error> },
    #[error("{0}")]
    Upstream(String),
    #[error("{0} did not accept the request, which can safely be sent again")]
    NotProcessed(String),
    #[error("{0} took too long")]
    Timeout(String),
    #[error("the client disconnected before the response")]
    Disconnected,
}

/// An extension that marks the proxy's own error response, which HTTP/2 may have to send in another form.
#[derive(Clone)]
pub struct OwnResponse {
    pub text: String,
    pub may_retry: bool,
}

fn remedy(refusal: &Refusal) -> String {
    refusal.remedy.as_ref().map(|remedy| format!("; to allow it, {remedy}")).unwrap_or_default()
}

/// A refusal by the proxy itself, which no policy line lifts.
fn built_in(reason: impl std::fmt::Display) -> Refusal {
    Refusal { kind: Kind::NetworkOther, rule: Rule::Proxy(reason.to_string()), remedy: None }
}

impl Problem {
    pub fn forbidden(reason: impl std::fmt::Display) -> Self {
        Self::Refused(built_in(reason))
    }

    pub fn malformed(cause: impl ToString) -> Self {
        Self::Malformed(cause.to_string())
    }

    /// A response that cannot be passed on. The text names the kind of fault, and quotes nothing that the server sent.
    pub fn unusable(origin: &Origin, error: &BodyError) -> Self {
        if let BodyError::Unsearchable(cause) = error {
            return Self::Upstream(format!(
                "the response from {origin} cannot be searched for the secret: {cause}"
            ));
        }
        let cause = match error {
            // The text of an HTTP/2 error includes the debug data of the server's GOAWAY.
            BodyError::Reset(cause) => {
                Some(cause.reason().map_or_else(|| format!(": {cause}"), |reason| format!(": {reason}")))
            }
            _ => error.source().and_then(|error| error.source()).map(|cause| format!(": {cause}")),
        };
        Self::Upstream(format!("{origin} sent no valid response: {error}{}", cause.unwrap_or_default()))
    }

    pub fn status(&self) -> Option<StatusCode> {
        Some(match self {
            Self::Refused(_) | Self::UnknownCaller => StatusCode::FORBIDDEN,
            Self::Malformed(_) => StatusCode::BAD_REQUEST,
            Self::TooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::LongPath => StatusCode::URI_TOO_LONG,
            Self::ClientTimeout(_) => StatusCode::REQUEST_TIMEOUT,
            Self::NoToken | Self::BadToken(_) => StatusCode::PROXY_AUTHENTICATION_REQUIRED,
            // Codex falls back on HTTPS at once only after this status.
            Self::NoWebSocket(_) => StatusCode::UPGRADE_REQUIRED,
            Self::SandboxConnectionLimit | Self::ProxyConnectionLimit => StatusCode::SERVICE_UNAVAILABLE,
            Self::Secret { .. } | Self::Upstream(_) | Self::NotProcessed(_) => StatusCode::BAD_GATEWAY,
            Self::Timeout(_) => StatusCode::GATEWAY_TIMEOUT,
            Self::Disconnected => return None,
        })
    }

    /// The violation to report, or `None` if the sandbox did nothing wrong. A missing token is only noise, because
    /// some clients send theirs only after a 407 challenge.
    pub fn refusal(&self) -> Option<Refusal> {
        match self {
            Self::Refused(refusal) => Some(refusal.clone()),
            Self::NoToken => Some(Refusal { kind: Kind::NetworkNoise, ..built_in(self) }),
            Self::NoWebSocket(_)
            | Self::NotProcessed(_)
            | Self::ProxyConnectionLimit
            | Self::Secret { .. }
            | Self::Upstream(_)
            | Self::Timeout(_)
            | Self::Disconnected => None,
            _ => Some(built_in(self)),
        }
    }

    fn text(&self) -> String {
        format!("paddock: {}\n", Printable(&self.to_string()))
    }

    /// The error response. It closes the connection, since what the client sends next may be the rest of this request.
    pub fn response(&self) -> Response<Full<Bytes>> {
        let mut response = Response::new(Full::from(self.text()));
        *response.status_mut() = self.status().unwrap_or(StatusCode::BAD_REQUEST);
        let challenge = (response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED)
            .then_some((header::PROXY_AUTHENTICATE, "Basic realm=\"paddock\""));
        let always = [(header::CONTENT_TYPE, "text/plain; charset=utf-8"), (header::CONNECTION, "close")];
        for (name, value) in always.into_iter().chain(challenge) {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        let may_retry = matches!(self, Self::NotProcessed(_));
        response.extensions_mut().insert(OwnResponse { text: self.text(), may_retry });
        response
    }

    /// The response as bytes, for when there is no request for hyper to answer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (response, text) = (self.response(), self.text());
        let mut bytes = format!("HTTP/1.1 {}\r\n", response.status()).into_bytes();
        for (name, value) in response.headers() {
            bytes.extend([name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"].concat());
        }
        bytes.extend(format!("content-length: {}\r\n\r\n{text}", text.len()).bytes());
        bytes
    }
}
