//! Puts one violation into words.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use agent_common::{
    files::Access,
    hook::Hook,
    network::Endpoint,
    record::{Text, Violation},
    violation::{Action, Control},
};
use jiff::Timestamp;

use crate::{
    model::{self, Event, ProcessRef, SandboxRef},
    policy::{Compiled, Protocol, Refused},
    sys,
};

/// Up to the first zero byte.
pub fn string(bytes: &[u8]) -> String {
    model::from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default())
}

pub fn event(record: &Violation, node: &str, sandbox: &str, policy: Option<&Compiled>) -> Option<Event> {
    let (hook, action) = (Hook::from_index(record.hook)?, Action::from_index(record.action)?);
    let (control, reason, severity) = record.verdict.kind()?.labels();
    let access = if record.access == Access::Read as u8 { Access::Read } else { Access::Write };
    let paths = [path(&record.texts[0]), path(&record.texts[1])];
    let shown = |index: usize| model::from_bytes(&paths[index]);

    let target = match hook {
        Hook::Link | Hook::Rename => format!("{} -> {}", shown(0), shown(1)),
        Hook::PtraceAccess | Hook::PtraceMe => {
            format!("{} (pid {})", string(&record.texts[0].bytes), record.number)
        }
        Hook::Bpf => format!("command {}", record.number),
        Hook::NewFileSystem | Hook::Remount => format!("a {} file system", string(&record.texts[0].bytes)),
        Hook::Fork => format!("past the limit of {}", record.number),
        _ if control == Control::Network => endpoint(&record.endpoint),
        _ => shown(0),
    };
    let refused = match control {
        Control::File => Refused::File(&paths[usize::from(record.refused_text != 0)], access),
        Control::Network => Refused::Network(record.endpoint),
        Control::Fork => Refused::Fork(record.number),
        _ => Refused::Other,
    };
    let process = &record.process;
    let age = sys::time_since_boot().saturating_sub(Duration::from_nanos(record.time));
    Some(Event {
        version: Event::VERSION,
        seq: 0,
        time: Timestamp::now() - age,
        node: node.to_owned(),
        sandbox: SandboxRef {
            id: record.sandbox.to_string(),
            name: sandbox.to_owned(),
            policy: string(&record.policy_name),
        },
        control: control.name().to_owned(),
        operation: if access == Access::Read { "read" } else { hook.facts().operation }.to_owned(),
        action: action.name().to_owned(),
        reason: reason.name().to_owned(),
        severity: severity.name().to_owned(),
        target,
        rule: Compiled::rule_text(policy, record.verdict.rule()),
        remedy: refused.remedy(policy, record.verdict),
        count: 1,
        process: (process.pid != 0).then(|| ProcessRef {
            pid: process.pid,
            ppid: process.parent_pid,
            uid: process.uid,
            comm: string(&process.comm),
        }),
    })
}

/// A path whose top is unknown, or did not fit, starts with `...`.
fn path(text: &Text) -> Vec<u8> {
    let names = text.bytes[..Text::CAPACITY.min(text.length as usize)].rsplit(|&byte| byte == 0);
    let names: Vec<_> = names.filter(|name| !name.is_empty()).collect();
    [if text.partial == 0 { &b"/"[..] } else { b".../" }, &names.join(&b'/')].concat()
}

fn endpoint(to: &Endpoint) -> String {
    let address = IpAddr::from(to.address);
    match Protocol::from_number(to.protocol) {
        Some(Protocol::Icmp) => format!("{address}/icmp"),
        Some(protocol) => format!("{}/{protocol}", SocketAddr::new(address, to.port)),
        None => format!("{address}/protocol-{}", to.protocol),
    }
}
