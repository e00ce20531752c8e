//! Puts one act into words, whether it was refused or not.

use std::{
    net::{IpAddr, SocketAddr},
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    time::Duration,
};

use agent_api::{self, Details, Event, ProcessRef, SandboxRef, until_zero};
use agent_common::{
    capabilities::{Call, Capability},
    dns,
    files::Access,
    hook::Hook,
    network::{Endpoint, TCP},
    record::{self, Text, Violation},
    rule::Fixed,
    violation::{Action, Control, Reason, Severity},
};
use agent_policy::{Compiled, Protocol, Refused};
use jiff::Timestamp;

use crate::kernel::{Act, Names};

pub const PROCESS: &str = "process";

pub fn event(record: &Violation, node: &str, sandbox: &str, policy: Option<&Compiled>) -> Option<Event> {
    let (hook, action) = (Hook::from_index(record.hook)?, Action::from_index(record.action)?);
    let (control, reason, severity) = match record.verdict.kind() {
        Some(kind) => kind.labels(),
        None => (hook.facts().control.unwrap_or(Control::Fork), Reason::Other, Severity::Noise),
    };
    let access = if record.access == Access::Read as u8 { Access::Read } else { Access::Write };
    let paths = record.texts.each_ref().map(|text| path(text.into()));

    let rule = Fixed::from_id(record.verdict.rule());
    let is_lookup = control == Control::Network && record.number == record::LOOKUP;
    let host = (control == Control::Network).then(|| host(&record.texts[0], is_lookup)).flatten();
    let unix_name = if record.access == Access::Connect as u8 {
        paths[0].clone()
    } else {
        [b"@", bytes(&record.texts[0])].concat()
    };

    let target = match hook {
        Hook::ProcessBorn | Hook::ProcessExited => until_zero(&record.process.comm),
        Hook::Link | Hook::Rename => two_names(&paths),
        Hook::PtraceAccess
        | Hook::PtraceMe
        | Hook::Signal
        | Hook::SetLimit
        | Hook::SetNice
        | Hook::SetScheduler
        | Hook::SetIoPriority => {
            format!("{} (pid {})", until_zero(&record.texts[0].bytes), record.number)
        }
        Hook::UnixConnect | Hook::UnixSend => agent_api::from_bytes(&unix_name),
        Hook::Capable => capability(record.number),
        Hook::Bpf | Hook::Fcntl => format!("command {}", record.number),
        Hook::Ioctl | Hook::Ioctl32 if control == Control::Escape => format!("command {:#x}", record.number),
        Hook::IpcUse | Hook::MemoryControl | Hook::QueueControl | Hook::SemaphoreControl => {
            format!("System V object {}", record.number)
        }
        Hook::Key => "a keyring".to_owned(),
        Hook::Perf => "an event".to_owned(),
        Hook::Fork if rule == Some(Fixed::OwnCgroup) => "into another cgroup".to_owned(),
        Hook::Fork => format!("past the limit of {}", record.number),
        _ if control == Control::Socket => socket(record.number),
        _ if is_lookup && let Some(name) = &host => name.clone(),
        _ if control == Control::Network => endpoint(&record.endpoint),
        _ => agent_api::from_bytes(&paths[0]),
    };
    let refused = match control {
        Control::File => Refused::File(&paths[usize::from(record.refused_text != 0)], access),
        Control::Network if is_lookup => Refused::Host(&target, None),
        Control::Network => Refused::Network(record.endpoint, host.as_deref()),
        Control::Socket => Refused::Socket(&unix_name),
        Control::Fork => Refused::Fork(record.number),
        _ => Refused::Other,
    };
    let operation = match hook {
        Hook::Open if access == Access::Read => "read",
        _ if is_lookup => "lookup",
        _ if rule == Some(Fixed::Answer) => "answer",
        Hook::DeviceEgress if record.endpoint.protocol == u16::from(TCP) => "connect",
        _ => hook.facts().operation,
    };
    let process = &record.process;
    Some(Event {
        version: Event::VERSION,
        seq: 0,
        time: time(record.time),
        node: node.to_owned(),
        sandbox: SandboxRef {
            id: record.sandbox.to_string(),
            name: sandbox.to_owned(),
            policy: until_zero(&record.policy_name),
            ..SandboxRef::default()
        },
        control: control.name().to_owned(),
        operation: operation.to_owned(),
        action: if record.verdict.allows() { Event::ALLOWED } else { action.name() }.to_owned(),
        reason: reason.name().to_owned(),
        severity: severity.name().to_owned(),
        rule: Compiled::rule_text(policy, record.verdict.rule()),
        remedy: refused.remedy(policy, record.verdict),
        target,
        host,
        proxy: None,
        count: 1,
        process: (process.pid != 0).then(|| ProcessRef {
            pid: process.pid,
            ppid: process.parent_pid,
            uid: process.uid,
            comm: until_zero(&process.comm),
            started: process.started,
            parent_started: process.parent_started,
        }),
        details: None,
    })
}

/// The operation and the target that `event` would give, if the act is a change to a file.
pub fn change(act: &Act) -> Option<(&'static str, String)> {
    let hook = act.hook().filter(|hook| hook.facts().control == Some(Control::File))?;
    let target = match hook {
        Hook::Link | Hook::Rename => two_names(&[0, 1].map(|index| path(act.names(index)))),
        _ => String::from_utf8(path(act.names(0)))
            .unwrap_or_else(|error| agent_api::from_bytes(error.as_bytes())),
    };
    Some((hook.facts().operation, target))
}

fn two_names([old, new]: &[Vec<u8>; 2]) -> String {
    format!("{} -> {}", agent_api::from_bytes(old), agent_api::from_bytes(new))
}

/// Takes an event that `event` made of the same record.
pub fn add_process(event: &mut Event, record: &Violation, arguments: &[u8]) {
    let (operation, details) = match Hook::from_index(record.hook) {
        Some(Hook::ProcessBorn) => ("fork", None),
        Some(Hook::Executed) => {
            let args = arguments.split_inclusive(|&byte| byte == 0).map(until_zero).collect();
            ("exec", Some(Details::Exec { args, truncated: record.number == record::TRUNCATED }))
        }
        Some(Hook::ProcessExited) => {
            let status = ExitStatus::from_raw(record.number as i32);
            let [code, signal] = [status.code(), status.signal()].map(|number| Some(number? as u8));
            ("exit", Some(Details::Exit { code, signal }))
        }
        _ => return,
    };
    (event.control, event.operation) = (PROCESS.to_owned(), operation.to_owned());
    (event.rule, event.details) = (String::new(), details);
}

/// Takes nanoseconds since boot.
pub fn time(moment: u64) -> Timestamp {
    Timestamp::now() - agent_sys::time_since_boot().saturating_sub(Duration::from_nanos(moment))
}

fn bytes(text: &Text) -> &[u8] {
    Names::from(text).bytes
}

/// A name that did not fit its lease starts with `...`.
fn host(text: &Text, is_question: bool) -> Option<String> {
    let name = if is_question {
        // A dot inside a label must not look like the border of two.
        let labels = dns::labels(bytes(text)).map(|label| agent_api::from_bytes(label).replace('.', "\\."));
        labels.collect::<Vec<_>>().join(".").to_ascii_lowercase()
    } else {
        let start = if bytes(text).last().is_some_and(|&byte| byte != 0) { "..." } else { "" };
        start.chars().chain(until_zero(bytes(text)).chars().rev()).collect()
    };
    Some(name).filter(|name| !name.is_empty())
}

/// A path whose top is unknown, or did not fit, starts with `...`.
fn path(Names { bytes, is_partial, is_served }: Names<'_>) -> Vec<u8> {
    let mut path = Vec::with_capacity(bytes.len() + 4);
    path.extend_from_slice(if is_partial { b".../" } else { b"/" });
    let names = bytes.rsplit(|&byte| byte == 0).filter(|name| !name.is_empty());
    for (index, name) in names.skip((is_served && !is_partial).into()).enumerate() {
        if index > 0 {
            path.push(b'/');
        }
        path.extend_from_slice(name);
    }
    path
}

fn endpoint(to: &Endpoint) -> String {
    let address = IpAddr::from(to.address);
    match Protocol::from_number(to.protocol) {
        Some(Protocol::Icmp) => format!("{address}/icmp"),
        Some(protocol) => format!("{}/{protocol}", SocketAddr::new(address, to.port)),
        None => format!("{address}/protocol-{}", to.protocol),
    }
}

/// The number holds the system call's place in `Call::ALL`, and the capability.
fn capability(number: u64) -> String {
    let (call, wanted) = (Call::from_index((number >> 32) as u8), number as u32);
    let name = Capability::ALL.iter().map(|known| known.facts()).find(|known| known.1 == wanted);
    let name = name.map_or("a capability", |known| known.0);
    call.map_or(name.to_owned(), |call| format!("{name} for {}", call.facts().0))
}

/// The number holds the family, the type and the protocol.
fn socket(number: u64) -> String {
    let family = match (number >> 48) as i32 {
        libc::AF_UNIX => "unix".to_owned(),
        libc::AF_INET => "inet".to_owned(),
        libc::AF_INET6 => "inet6".to_owned(),
        libc::AF_NETLINK => "netlink".to_owned(),
        libc::AF_PACKET => "packet".to_owned(),
        libc::AF_VSOCK => "vsock".to_owned(),
        other => format!("family-{other}"),
    };
    format!("{family} socket, type {}, protocol {}", (number >> 32) as u16, number as u32)
}
