//! One request to the collector, and what OTLP says its answer means.

use std::time::Duration;

use serde_json::Value;

use crate::http_client::{Endpoint, Reply};

const QUOTED_CHARACTERS: usize = 200;

/// The records need not be sent again.
pub struct Receipt {
    pub rejected: u64,
    pub complaint: Option<String>,
}

/// They must be.
#[derive(Debug)]
pub struct Setback {
    pub cause: String,
    pub retry_after: Option<Duration>,
}

impl<E: std::error::Error> From<E> for Setback {
    fn from(error: E) -> Self {
        Self { cause: error.to_string(), retry_after: None }
    }
}

pub async fn deliver(endpoint: &Endpoint, request: String, records: u64) -> Result<Receipt, Setback> {
    let Reply { status, retry_after, body } = endpoint.post(request.into()).await?;
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let quote = |message: &Value| match message.as_str() {
        Some(message) if !message.is_empty() => {
            // It is shown in the status, and may repeat the credential that it refuses.
            let mut message = message.to_owned();
            agent_api::redact_text(&mut message);
            format!(": {message:.QUOTED_CHARACTERS$}")
        }
        _ => String::new(),
    };
    let cause = format!("the collector answered {status}{}", quote(&body["message"]));
    match status.as_u16() {
        200..300 => {
            let partial = &body["partialSuccess"];
            // A 64-bit number may come as a string.
            let count = &partial["rejectedLogRecords"];
            let rejected = count.as_u64().or_else(|| count.as_str()?.parse().ok()).unwrap_or(0).min(records);
            let complaint = format!("the collector rejected some events{}", quote(&partial["errorMessage"]));
            Ok(Receipt { rejected, complaint: (rejected > 0).then_some(complaint) })
        }
        // OTLP would drop the events after a wrong token or path too, though nothing is wrong with them.
        ..=399 | 401..=408 | 429 | 502..=504 => Err(Setback { cause, retry_after }),
        _ => Ok(Receipt { rejected: records, complaint: Some(cause) }),
    }
}
