//! What a sandbox may ask about itself, and the answer.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Event, RequestState, Scope, ScopeKind, clip};

const TEXT_BYTES: usize = 200;
const REMEDY_BYTES: usize = 400;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    Recent,
    /// The sandbox's events belong to this tool call from now on.
    CallBegan {
        id: String,
        tool: String,
        command: String,
    },
    /// Asks for the refusals of a tool call.
    CallEnded {
        id: String,
        has_failed: bool,
    },
    /// No tool call is running. An agent does not report the end of one that its user declined.
    TurnEnded,
    /// Requests a grant from an operator. Without a scope, it is for the latest refusal.
    Ask {
        scope: Option<Scope>,
        seconds: u64,
        reason: String,
    },
    /// Asks what has become of the request with this id.
    StateOf(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// The oldest comes first.
    pub refusals: Vec<Refusal>,
    /// The policy's write roots.
    pub writable: Vec<String>,
    /// The policy's hosts and address ranges.
    pub reachable: Vec<String>,
    /// What the sandbox may request with `paddock ask`.
    #[serde(default)]
    pub may_ask: Vec<ScopeKind>,
    /// The answer to `Ask` or `StateOf`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Receipt>,
}

/// What a sandbox is told of its request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub id: String,
    pub scope: Scope,
    #[serde(flatten)]
    pub state: RequestState,
}

/// A denied event, with each text shortened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub time: Timestamp,
    pub operation: String,
    pub target: String,
    pub program: Option<String>,
    pub rule: String,
    pub remedy: Option<String>,
    pub count: u64,
    /// Whether programs usually carry on after it.
    pub is_noise: bool,
    pub tool_call_id: Option<String>,
    /// What `paddock ask` would request for it.
    #[serde(default)]
    pub scope: Option<Scope>,
}

impl Refusal {
    pub fn of(event: &Event) -> Self {
        let mut event = event.clone();
        super::redact(&mut event);
        let target = match (event.target.text(), &event.host) {
            (target, Some(host)) if !target.contains(host) => format!("{target} ({host})").into(),
            (target, _) => target,
        };
        // Part of a remedy would be a wrong one.
        let too_long = || "see `paddock events` outside the sandbox".to_owned();
        Self {
            time: event.time,
            scope: Scope::of_refusal(&event),
            operation: event.operation.to_string(),
            target: clip(&target, TEXT_BYTES).into(),
            program: event.process.map(|process| process.comm),
            rule: clip(&event.rule.to_string(), TEXT_BYTES).into(),
            remedy: event.remedy.map(|remedy| if remedy.len() > REMEDY_BYTES { too_long() } else { remedy }),
            count: event.count,
            is_noise: event.severity == agent_common::violation::Severity::Noise,
            tool_call_id: event.tool_call.map(|call| call.id.clone()),
        }
    }
}
