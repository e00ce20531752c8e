//! What the journal holds besides violations. Each is an `Event` too:
//!
//! | `control`  | `operation`                            | `action`  | `target`                   | `details`  |
//! | ---------- | -------------------------------------- | --------- | -------------------------- | ---------- |
//! | `process`  | `fork`; `process` is the child         | `allowed` | its name                   |            |
//! | `process`  | `exec`                                 | `allowed` | the program's path         | `Exec`     |
//! | `process`  | `exit`                                 | `allowed` | its name                   | `Exit`     |
//! | `file`     | each change that could be refused      | `allowed` | as for a refusal           |            |
//! | `network`  | `lookup`, `connect`, `send`, `answer`  | `allowed` | as for a refusal           |            |
//! | `sandbox`  | `start`, `end`                         | `noted`   | its cgroup's path          |            |
//! | `sandbox`  | `policy`, at its start and each change | `noted`   | the policy's name          | `Policy`   |
//! | `response` | `freeze`, `isolate`, `kill`, `release` | `noted`   | its cgroup's path          | `Response` |
//! | `journal`  | `gap`; `count` is 0 if unknown         | `noted`   | the stage that lost events | `Gap`      |
//!
//! A gap that may concern any sandbox has a sandbox whose id is empty.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Change;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Details {
    Exec {
        args: Vec<String>,
        /// They did not all fit their record.
        truncated: bool,
    },
    Exit {
        code: Option<u8>,
        signal: Option<u8>,
    },
    Policy {
        /// Equal for equal policies.
        digest: String,
        /// The checked policy, as the state folder keeps it.
        policy: Arc<serde_json::Value>,
    },
    Response {
        /// The operator, or the policy's rule.
        by: String,
        note: Option<String>,
    },
    /// It lasts until the event's time.
    Gap {
        from: Timestamp,
    },
    /// Only on the way into the journal. See [`Event::expand`](super::Event::expand).
    Burst {
        earlier: Vec<Change>,
    },
}
