//! The report on one request or tunnel, which is filled in as the request proceeds.

use std::sync::Arc;

use agent_api::{Operation, ProcessRef, Rule, SandboxRef, Target};
use agent_common::violation::{Action, Kind};

use super::{Decision, Refusal, limits::REPORTED_TEXT_BYTES, problem::Problem};

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub sandbox: SandboxRef,
    /// The process that opened the connection.
    pub process: Option<Arc<ProcessRef>>,
    /// `Request` or `Tunnel`.
    pub operation: Operation,
    pub target: Target,
    pub host: Option<String>,
    pub outcome: Outcome,
    /// The HTTP status. `None` if the client disconnected first, or if a tunnel failed after its 200.
    pub status: Option<u16>,
    /// The names of the credentials that were injected.
    pub credentials: Vec<String>,
    /// Why the request failed, if no rule refused it.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Allowed { rule: Rule },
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
    pub(super) fn new(sandbox: SandboxRef, process: Option<Arc<ProcessRef>>) -> Self {
        Self {
            sandbox,
            process,
            operation: Operation::Request,
            target: Target::Unread,
            host: None,
            outcome: Outcome::Allowed { rule: Rule::None },
            status: None,
            credentials: Vec::new(),
            failure: None,
        }
    }

    pub(super) fn set_target(&mut self, mut target: Target) {
        let length = target.to_string().len();
        if let Target::Request { path, .. } = &mut target {
            clip_end(path, length);
        }
        self.target = target;
    }

    /// Records a verdict, and fails unless the request may proceed. The first audited refusal is the one that is
    /// reported.
    pub(super) fn apply_verdict(&mut self, decision: Decision, is_audited: bool) -> Result<(), Problem> {
        let outcome = match decision {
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

/// Truncates `end`, the last part of a text of `length` bytes, so that the text fits the limit.
fn clip_end(end: &mut String, length: usize) {
    if length > REPORTED_TEXT_BYTES {
        end.truncate(end.floor_char_boundary(end.len().saturating_sub(length - REPORTED_TEXT_BYTES)));
        end.push('…');
    }
}

fn clip(mut text: String) -> String {
    let length = text.len();
    clip_end(&mut text, length);
    text
}

fn clip_refusal(Refusal { kind, mut rule, remedy }: Refusal) -> Refusal {
    let length = rule.to_string().len();
    if let Rule::Entry(_, end) | Rule::BuiltIn(end) | Rule::Proxy(end) = &mut rule {
        clip_end(end, length);
    }
    Refusal { kind, rule, remedy: remedy.map(clip) }
}
