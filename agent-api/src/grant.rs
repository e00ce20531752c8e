//! Grants, which widen one sandbox until a deadline, and the requests in which a sandbox asks for one.

use std::{fmt, time::Duration};

use agent_common::{
    dns,
    violation::{Control, Reason},
};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Category, Event, Operation, Origin, SandboxRef, Target, json_line, parse_duration};

const LONGEST_GRANT: Duration = Duration::from_hours(24);
/// A refused DNS query does not say which port was wanted.
const HTTPS_PORT: u16 = 443;

/// What a grant opens, as it is written after `--allow`, `--read` or `--write`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Allow(String),
    Read(String),
    Write(String),
}

/// What a sandbox may ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ScopeKind {
    Network,
    Read,
    Write,
}

impl Scope {
    pub fn kind(&self) -> ScopeKind {
        match self {
            Self::Allow(_) => ScopeKind::Network,
            Self::Read(_) => ScopeKind::Read,
            Self::Write(_) => ScopeKind::Write,
        }
    }

    pub fn target(&self) -> &str {
        let (Self::Allow(target) | Self::Read(target) | Self::Write(target)) = self;
        target
    }

    /// Describes it with its path in quotes, as a sandbox may have chosen one that reads like the rest of a line.
    pub fn quoted(&self) -> String {
        match self {
            Self::Allow(_) => self.to_string(),
            Self::Read(path) => format!("read {}", json_line(path)),
            Self::Write(path) => format!("write {}", json_line(path)),
        }
    }

    /// The narrowest grant that could allow what an event refused.
    pub fn of_refusal(event: &Event) -> Option<Self> {
        let is_by_name = event.reason == Reason::Unlisted;
        Some(match (&event.target, event.control) {
            (Target::DnsName(name), _) => Self::Allow(format!("{name}:{HTTPS_PORT}")),
            // Nobody wants the resolver itself, and a query that it never got has no recorded name.
            (Target::Address(to, _), _) if [0, dns::PORT].contains(&to.port()) => return None,
            (Target::Address(to, _), _) => match event.host.as_ref().filter(|_| is_by_name) {
                Some(name) => Self::Allow(format!("{name}:{}", to.port())),
                None => Self::Allow(to.to_string()),
            },
            (Target::Tunnel(to) | Target::Request { origin: Origin { endpoint: to, .. }, .. }, _) => {
                Self::Allow(to.to_string())
            }
            (Target::Path(path) | Target::Paths(_, path), Category::Control(Control::File)) => {
                match event.operation {
                    Operation::Read => Self::Read(path.clone()),
                    _ => Self::Write(path.clone()),
                }
            }
            _ => return None,
        })
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allow(to) => write!(f, "connect to {to}"),
            Self::Read(path) => write!(f, "read {path}"),
            Self::Write(path) => write!(f, "write {path}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantStatus {
    pub id: String,
    pub sandbox: SandboxRef,
    pub scope: Scope,
    pub until: Timestamp,
    pub by: String,
    pub note: Option<String>,
    /// Why the kernel does not apply it now, as after a reload that makes its path secret.
    pub fault: Option<String>,
}

/// A request that waits for an operator. The sandbox chose its scope, its duration and its reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AccessRequest {
    /// The grant that approves it gets the same id.
    pub id: String,
    pub sandbox: SandboxRef,
    pub scope: Scope,
    pub seconds: u64,
    pub reason: String,
    pub time: Timestamp,
}

/// What has become of a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum RequestState {
    Pending,
    Approved { until: Timestamp },
    Rejected { note: Option<String> },
}

pub fn check_grant_duration(duration: Duration) -> Result<Duration, &'static str> {
    let is_valid = (Duration::from_secs(1)..=LONGEST_GRANT).contains(&duration);
    is_valid.then_some(duration).ok_or("a grant lasts from 1s to 24h; for longer, change the policy")
}

pub fn parse_grant_duration(text: &str) -> Result<Duration, &'static str> {
    check_grant_duration(parse_duration(text)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_lasts_from_a_second_to_a_day() {
        for (text, seconds) in [("1s", 1), ("10m", 600), ("24h", 86_400), ("1d", 86_400)] {
            assert_eq!(parse_grant_duration(text), Ok(Duration::from_secs(seconds)));
        }
        for text in ["0s", "999ms", "24h1s", "2d"] {
            assert!(parse_grant_duration(text).unwrap_err().contains("from 1s to 24h"), "{text}");
        }
        for text in ["", "10", "-5m", "soon"] {
            assert!(parse_grant_duration(text).unwrap_err().contains("expected a duration"), "{text}");
        }
    }
}
