//! Sample events, for the tests of this crate and of others.

#![expect(clippy::unwrap_used, reason = "only tests call this")]

use std::{collections::BTreeMap, sync::Arc};

use agent_common::{
    Named,
    violation::{Reason, Severity},
};
use jiff::Timestamp;

use crate::{Details, Disposition, Event, ProcessRef, Rule, SandboxId, SandboxRef, Target, v1};

/// The id that the samples give the sandbox of this name.
pub fn id(sandbox: &str) -> SandboxId {
    sandbox.bytes().fold(1_u64, |id, byte| id.wrapping_mul(257).wrapping_add(byte.into())).into()
}

/// Builds an event. `labels` is the action, the control and the operation, separated by spaces. `target` is written as
/// in a version 1 journal.
pub fn event(sandbox: &str, labels: &str, target: &str) -> Event {
    let [action, control, operation] = Vec::from_iter(labels.split(' ')).try_into().unwrap();
    let action = Disposition::from_name(action).unwrap();
    let process =
        ProcessRef { pid: 41, ppid: 40, uid: 1000, comm: "sh".to_owned(), started: 7, parent_started: 5 };
    v1::decode(Event {
        version: Event::VERSION,
        seq: 1,
        time: Timestamp::now(),
        node: "node.test".to_owned(),
        sandbox: SandboxRef {
            id: id(sandbox),
            name: format!("/sandboxes/{sandbox}"),
            policy: "agent".to_owned(),
            container: None,
            pod: None,
            labels: BTreeMap::new(),
        },
        process: (action != Disposition::Noted).then_some(process),
        control: Named::from_name(control).unwrap(),
        operation: Named::from_name(operation).unwrap(),
        action,
        reason: Reason::Other,
        severity: Severity::Warning,
        target: Target::Text(target.to_owned()),
        host: None,
        proxy: None,
        rule: Rule::None,
        remedy: None,
        count: 1,
        tool_call: None,
        details: None,
    })
}

/// The status of a ready daemon with no policy.
pub fn status() -> crate::Status {
    let status = serde_json::json!({
        "version": "", "node": "node.test", "ready": true, "proven_at": Timestamp::UNIX_EPOCH, "fork_counter": "",
        "controls": [], "hooks_repaired": 0, "policies": [], "sandboxes": [], "events_lost": {}, "activity_lost": 0,
        "engines": [], "not_covered": [], "gaps": [],
    });
    serde_json::from_value(status).expect("it has every field")
}

pub fn denied(sandbox: &str, target: &str) -> Event {
    event(sandbox, "denied file create", target)
}

pub fn allowed(sandbox: &str, target: &str) -> Event {
    event(sandbox, "allowed file write", target)
}

pub fn exec(sandbox: &str, args: &[&str]) -> Event {
    let details = Details::Exec { args: args.iter().map(|&arg| arg.to_owned()).collect(), truncated: false };
    Event { details: Some(details), ..event(sandbox, "allowed process exec", args[0]) }
}

pub fn policy(sandbox: &str, root: &str) -> Event {
    let policy = Arc::new(serde_json::json!({ "name": "agent", "write": [root] }));
    let details = Details::Policy { digest: format!("digest-{}", root.len()), policy };
    Event { details: Some(details), ..event(sandbox, "noted sandbox policy", "agent") }
}
