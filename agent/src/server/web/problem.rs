//! A refusal or a failure, as one line of plain text.

use agent_api::Printable;
use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};

#[derive(Clone, Debug)]
pub struct Problem(pub StatusCode, pub String);

impl Problem {
    pub fn forbidden(cause: impl Into<String>) -> Self {
        Self(StatusCode::FORBIDDEN, cause.into())
    }

    pub fn missing(cause: impl Into<String>) -> Self {
        Self(StatusCode::NOT_FOUND, cause.into())
    }

    pub fn unavailable(cause: impl ToString) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, cause.to_string())
    }
}

impl From<agent_journal::Error> for Problem {
    fn from(error: agent_journal::Error) -> Self {
        Self::unavailable(error)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, format!("{}\n", Printable(&self.1))).into_response()
    }
}
