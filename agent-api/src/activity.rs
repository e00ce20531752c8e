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
//! | `grant`    | `grant`, `revoke`, `expire`            | `noted`   | what it opens              | `Grant`    |
//! | `grant`    | `ask`, `reject`                        | `noted`   | what was asked for         | `Grant`    |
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
        /// The arguments did not all fit in the ring buffer record.
        truncated: bool,
    },
    Exit {
        code: Option<u8>,
        signal: Option<u8>,
    },
    Policy {
        /// A hash of `policy`, so equal policies have equal digests.
        digest: String,
        /// The checked policy, in the form that the state directory stores.
        policy: Arc<serde_json::Value>,
    },
    Response {
        /// Who triggered the response: the operator, or a rule of the policy.
        by: String,
        note: Option<String>,
    },
    Grant {
        /// The id of the grant or the request.
        id: String,
        /// The operator. `None` for a request, and for a grant that has expired.
        by: Option<String>,
        /// The operator's comment, or the reason that a sandbox gave.
        note: Option<String>,
        /// The grant's deadline.
        until: Option<Timestamp>,
    },
    /// A period in which events were lost. It ends at the event's time.
    Gap {
        from: Timestamp,
    },
    /// Earlier file changes that are batched into this event. Used only on the way into the journal; see
    /// [`Event::expand`](super::Event::expand).
    Burst {
        earlier: Vec<Change>,
    },
}
