//! Sample events, for the tests of this crate and of others.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use crate::{Details, Event, ProcessRef, SandboxRef};

/// `act` is the action, the control and the operation.
pub fn event(sandbox: &str, act: &str, target: &str) -> Event {
    let [action, control, operation] =
        act.split(' ').map(str::to_owned).collect::<Vec<_>>().try_into().unwrap();
    let process =
        ProcessRef { pid: 41, ppid: 40, uid: 1000, comm: "sh".to_owned(), started: 7, parent_started: 5 };
    Event {
        version: Event::VERSION,
        seq: 1,
        time: Timestamp::now(),
        node: "node.test".to_owned(),
        sandbox: SandboxRef {
            id: format!("id-{sandbox}"),
            name: format!("/sandboxes/{sandbox}"),
            policy: "agent".to_owned(),
            container: None,
            pod: None,
            labels: BTreeMap::new(),
        },
        process: (action != Event::NOTED).then_some(process),
        control,
        operation,
        action,
        reason: "other".to_owned(),
        severity: "warning".to_owned(),
        target: target.to_owned(),
        host: None,
        proxy: None,
        rule: String::new(),
        remedy: None,
        count: 1,
        details: None,
    }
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
