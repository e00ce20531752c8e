//! What became of one request or tunnel. It is filled in as the request goes along.

use agent_api::SandboxRef;
use agent_common::violation::{Action, Kind};

use super::{Refusal, Ruling, limits::REPORTED_TEXT_BYTES, problem::Problem};

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub sandbox: SandboxRef,
    /// `request` or `tunnel`.
    pub operation: &'static str,
    /// `GET https://api.test/v1/x` or `api.test:443`. Never a query, a user or a header.
    pub target: String,
    pub host: Option<String>,
    pub outcome: Outcome,
    /// None if the client left first, or if a tunnel failed after its 200.
    pub status: Option<u16>,
    /// The names of those that were injected.
    pub credentials: Vec<String>,
    /// Why it came to nothing though no rule refused it.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Allowed { rule: String },
    Denied(Refusal),
    Audited(Refusal),
}

impl Outcome {
    pub fn violation(&self) -> Option<(Kind, Action)> {
        match self {
            Self::Allowed { .. } => None,
            Self::Denied(refusal) => Some((refusal.kind, Action::Denied)),
            Self::Audited(refusal) => Some((refusal.kind, Action::Audited)),
        }
    }
}

impl Report {
    pub(super) fn new(sandbox: SandboxRef) -> Self {
        Self {
            sandbox,
            operation: "request",
            target: "(unread)".to_owned(),
            host: None,
            outcome: Outcome::Allowed { rule: String::new() },
            status: None,
            credentials: Vec::new(),
            failure: None,
        }
    }

    pub(super) fn aim(&mut self, target: String) {
        self.target = clip(target);
    }

    /// Notes a ruling, and fails unless the request may go on. The first audited refusal stands.
    pub(super) fn weigh(&mut self, ruling: Ruling, is_audited: bool) -> Result<(), Problem> {
        let outcome = match ruling {
            Ok(rule) => Outcome::Allowed { rule },
            Err(refusal) if is_audited => Outcome::Audited(clip_refusal(refusal)),
            Err(refusal) => return Err(Problem::Refused(refusal)),
        };
        if matches!(self.outcome, Outcome::Allowed { .. }) {
            self.outcome = outcome;
        }
        Ok(())
    }

    pub(super) fn fail(&mut self, problem: &Problem) {
        self.status = problem.status().map(|status| status.as_u16());
        match (problem.refusal(), problem) {
            (Some(refusal), _) => self.outcome = Outcome::Denied(clip_refusal(refusal)),
            (None, Problem::Secret { cause, .. }) => self.failure = Some(clip(format!("{problem}: {cause}"))),
            (None, _) => self.failure = Some(clip(problem.to_string())),
        }
    }
}

fn clip(text: String) -> String {
    if text.len() <= REPORTED_TEXT_BYTES {
        return text;
    }
    format!("{}…", &text[..text.floor_char_boundary(REPORTED_TEXT_BYTES)])
}

fn clip_refusal(Refusal { kind, rule, remedy }: Refusal) -> Refusal {
    Refusal { kind, rule: clip(rule), remedy: remedy.map(clip) }
}
