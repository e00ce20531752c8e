//! Builds the event for one operation, refused or allowed. The table of hooks says how to interpret each record.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use agent_api::{
    Category, Details, Disposition, Event, Operation, Rule, SandboxRef, Target, from_bytes,
    from_nul_terminated,
};
use agent_common::{
    capabilities::{Capability, Syscall},
    dns,
    files::Access,
    hook::{Hook, Subject},
    network::TCP,
    record::{self, Text, Violation},
    rule::Fixed,
    violation::{Action, Control, Reason, Severity},
};
use agent_dataplane::{Activity, Components};
use agent_policy::{Compiled, Refused};
use jiff::Timestamp;

pub fn event(record: &Violation, node: &str, sandbox: &str, policy: Option<&Compiled>) -> Option<Event> {
    let (hook, action) = (Hook::from_index(record.hook)?, Action::from_index(record.action)?);
    let (control, reason, severity) = match record.verdict.kind() {
        Some(kind) => kind.labels(),
        None => (hook.facts().control.unwrap_or(Control::Fork), Reason::Other, Severity::Noise),
    };
    let access = [Access::Read, Access::Execute].into_iter().find(|&access| record.access == access as u8);
    let access = access.unwrap_or(Access::Write);
    let paths = record.texts.each_ref().map(|text| path(text.into()));
    let (number, to) = (record.number, record.endpoint);

    let rule = Compiled::rule_of(policy, record.verdict.rule());
    let is_lookup = control == Control::Network && number == record::LOOKUP;
    let host = (control == Control::Network).then(|| host(&record.texts[0], is_lookup)).flatten();
    let unix_name = if record.access == Access::Connect as u8 {
        paths[0].clone()
    } else {
        [b"@", bytes(&record.texts[0])].concat()
    };

    let target = match hook.facts().subject {
        Subject::ByControl if is_lookup && let Some(name) = &host => Target::DnsName(name.clone()),
        Subject::ByControl if control == Control::Network => {
            Target::address(to.address.into(), to.port, to.protocol)
        }
        Subject::ByControl if control == Control::Socket => Target::Socket {
            family: (number >> 48) as u16,
            kind: (number >> 32) as u16,
            protocol: number as u32,
        },
        Subject::Ioctl if control != Control::File => Target::Ioctl(number),
        Subject::ByControl | Subject::Ioctl => Target::Path(from_bytes(&paths[0])),
        Subject::TwoPaths => Target::Paths(from_bytes(&paths[0]), from_bytes(&paths[1])),
        Subject::UnixSocket => Target::UnixSocket(from_bytes(&unix_name)),
        Subject::OwnProcess => Target::Comm(from_nul_terminated(&record.process.comm)),
        Subject::OtherProcess => {
            Target::Process { comm: from_nul_terminated(&record.texts[0].bytes), pid: number }
        }
        Subject::Child if rule == Rule::Fixed(Fixed::OwnCgroup) => Target::OtherCgroup,
        Subject::Child if rule == Rule::Fixed(Fixed::UserNamespace) => Target::UserNamespace,
        Subject::Child => Target::Limit(number),
        Subject::Capability => capability(number),
        Subject::Command => Target::Command(number),
        Subject::IpcObject => Target::IpcObject(number),
        Subject::Keyring => Target::Keyring,
        Subject::PerfEvent => Target::PerfEvent,
    };
    // A remedy must contain the exact bytes, whereas the target is escaped.
    let refused = match &target {
        Target::Path(_) if access == Access::Read && record.process.comm.starts_with(b"git\0") => {
            Refused::ReadByGit(&paths[0])
        }
        Target::Path(_) | Target::Paths(..) => {
            Refused::File(&paths[usize::from(record.refused_text != 0)], access)
        }
        Target::DnsName(name) => Refused::Host(name, None),
        Target::Address(..) if !is_lookup => Refused::Network(to, host.as_deref()),
        Target::UnixSocket(_) => Refused::Socket(&unix_name),
        Target::Limit(limit) => Refused::Limit(*limit),
        _ => Refused::Other,
    };
    let verdict = policy.map_or(record.verdict, |policy| policy.blame_programs(record.verdict, refused));
    let rule = if verdict == record.verdict { rule } else { Compiled::rule_of(policy, verdict.rule()) };
    let operation = match hook {
        Hook::Open if access == Access::Read => Operation::Read,
        _ if is_lookup => Operation::Lookup,
        _ if rule == Rule::Fixed(Fixed::Answer) => Operation::Answer,
        Hook::DeviceEgress if to.protocol == u16::from(TCP) => Operation::Connect,
        _ => hook.facts().operation,
    };
    let process = &record.process;
    Some(Event {
        version: Event::VERSION,
        seq: 0,
        time: time(record.header.time),
        node: node.to_owned(),
        sandbox: SandboxRef {
            id: record.sandbox.into(),
            name: sandbox.to_owned(),
            policy: from_nul_terminated(&record.policy_name),
            ..SandboxRef::default()
        },
        control: control.into(),
        operation,
        action: if record.verdict.allows() { Disposition::Allowed } else { action.into() },
        reason,
        severity,
        rule,
        remedy: refused.remedy(policy, verdict),
        target,
        host,
        proxy: None,
        count: 1,
        process: (process.pid != 0).then(|| process.into()),
        tool_call: None,
        details: None,
    })
}

/// The operation and the target that `event` would return, if the activity is a change to a file.
pub fn change(activity: &Activity) -> Option<(Operation, Target)> {
    let hook = activity.hook()?.facts();
    let name = |index| {
        String::from_utf8(path(activity.components(index)))
            .unwrap_or_else(|error| from_bytes(error.as_bytes()))
    };
    let target = || {
        if hook.subject == Subject::TwoPaths {
            Target::Paths(name(0), name(1))
        } else {
            Target::Path(name(0))
        }
    };
    (hook.control == Some(Control::File)).then(|| (hook.operation, target()))
}

/// Adds the details of a fork, an exec or an exit. The event must have been built from the same record.
pub fn add_process(event: &mut Event, record: &Violation, arguments: &[u8]) {
    let (operation, details) = match Hook::from_index(record.hook) {
        Some(Hook::ProcessForked) => (Operation::Fork, None),
        Some(Hook::Executed) => {
            let args = arguments.split_inclusive(|&byte| byte == 0).map(from_nul_terminated).collect();
            (Operation::Exec, Some(Details::Exec { args, truncated: record.number == record::TRUNCATED }))
        }
        Some(Hook::ProcessExited) => {
            let status = ExitStatus::from_raw(record.number as i32);
            let [code, signal] = [status.code(), status.signal()].map(|number| Some(number? as u8));
            (Operation::Exit, Some(Details::Exit { code, signal }))
        }
        _ => return,
    };
    (event.control, event.operation) = (Category::Process, operation);
    (event.rule, event.details) = (Rule::None, details);
}

/// Converts nanoseconds since boot to wall-clock time.
pub fn time(moment: u64) -> Timestamp {
    Timestamp::now() - agent_sys::time_since_boot().saturating_sub(Duration::from_nanos(moment))
}

fn bytes(text: &Text) -> &[u8] {
    Components::from(text).bytes
}

/// Decodes a record's DNS name. A name that did not fit in its DNS cache entry starts with `...`.
fn host(text: &Text, is_question: bool) -> Option<String> {
    let name = if is_question {
        // A dot inside a label must not look like a separator.
        let labels = dns::labels(bytes(text)).map(|label| from_bytes(label).replace('.', "\\."));
        labels.collect::<Vec<_>>().join(".").to_ascii_lowercase()
    } else {
        let start = if bytes(text).last().is_some_and(|&byte| byte != 0) { "..." } else { "" };
        start.chars().chain(from_nul_terminated(bytes(text)).chars().rev()).collect()
    };
    Some(name).filter(|name| !name.is_empty())
}

/// Decodes a record's path. A path whose leading components are unknown, or did not fit, starts with `...`.
fn path(Components { bytes, is_partial, is_served }: Components<'_>) -> Vec<u8> {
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

/// Decodes a capability check. `number` holds the syscall's index in `Syscall::ALL` in its high half, and the capability
/// in its low half.
fn capability(number: u64) -> Target {
    let known = Capability::ALL.iter().map(|known| known.facts()).find(|known| known.1 == number as u32);
    let syscall = Syscall::from_index((number >> 32) as u8).map(|call| call.facts().0.to_owned());
    Target::Capability { name: known.map(|known| known.0.to_owned()), syscall }
}
