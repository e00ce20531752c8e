//! What can go wrong with a request.

use std::{error::Error as StdError, iter, path::PathBuf, sync::Arc, time::Duration};

use hyper::StatusCode;
use hyper_util::client::legacy;

/// No error quotes a header's value, a URL or a body, because those may hold a token or a container's environment.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Setup(Arc<agent_proxy::Error>),
    #[error("line {line} of {file:?} {problem}")]
    Header { file: PathBuf, line: usize, problem: &'static str },
    #[error("the URL is not valid")]
    Url,
    #[error("there is no such socket")]
    NoSocket,
    #[error("{0} is not running, and connecting would start it")]
    Stopped(String),
    #[error(
        "it is Docker Desktop, whose containers run outside this system and cannot be confined from here; install \
         Docker Engine or Podman beside Paddock"
    )]
    DockerDesktop,
    #[error("cannot connect: {0}")]
    Connect(String),
    #[error("the TLS handshake failed: {0}")]
    Tls(String),
    #[error("no response within {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("cannot read the response: {0}")]
    Response(String),
    #[error("the server answered {0}")]
    Status(StatusCode),
    #[error("the response is not the expected JSON, at byte {0}")]
    Json(usize),
}

impl From<agent_proxy::Error> for Error {
    fn from(error: agent_proxy::Error) -> Self {
        Self::Setup(Arc::new(error))
    }
}

impl From<legacy::Error> for Error {
    fn from(error: legacy::Error) -> Self {
        let of_connector = error.source().and_then(|source| source.downcast_ref::<Self>());
        of_connector.cloned().unwrap_or_else(|| Self::Response(root_cause(&error)))
    }
}

/// The innermost error's message. hyper's outer errors name only the step, such as "client error (SendRequest)".
pub fn root_cause(error: &(dyn StdError + 'static)) -> String {
    iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
