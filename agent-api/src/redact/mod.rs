//! Redacts secrets from an event. Each finder returns the byte ranges to redact.

mod formats;
mod keywords;
#[cfg(test)]
mod tests;

use std::ops::Range;

use super::{Details, Event, Host, HostPort, Rule, Scope, Target};

const REDACTED: &str = "***";
/// The separator used to join a command's arguments, so that a flag is seen with its value. No argument can contain it.
const ARGUMENT_SEPARATOR: u8 = 0;

type Finder = fn(&[u8], &mut Vec<Range<usize>>);

/// The finders for paths, host names and URLs. Text like `token=x` is kept in a path, because policies are drafted from paths.
const PATH_FINDERS: &[Finder] = &[formats::tokens, formats::urls];
const COMMAND_FINDERS: &[Finder] = &[formats::tokens, formats::urls, formats::pem_blocks, keywords::values];

/// Replaces the secrets in an event with `***`. It is safe to call twice. A tool call was redacted when it was made.
pub fn redact(event: &mut Event) {
    // The proxy's own rules quote what the sandbox sent.
    if let Rule::Proxy(cause) = &mut event.rule {
        redact_text(cause);
    }
    redact_target(&mut event.target);
    let failure = event.proxy.as_mut().and_then(|proxied| proxied.failure.as_mut());
    [event.host.as_mut(), event.remedy.as_mut(), failure].into_iter().flatten().for_each(redact_text);
    match &mut event.details {
        Some(Details::Exec { args, .. }) => {
            let mut line = args.join("\0");
            if redact_with(&mut line, COMMAND_FINDERS) {
                *args = line.split('\0').map(str::to_owned).collect();
            }
        }
        Some(Details::Burst { earlier }) => {
            earlier.iter_mut().for_each(|change| redact_target(&mut change.target))
        }
        Some(Details::Response { note: Some(note), .. } | Details::Grant { note: Some(note), .. }) => {
            _ = redact_with(note, COMMAND_FINDERS)
        }
        _ => {}
    }
}

/// The match lists every variant and field, so that a new one does not compile until its redaction has been decided.
fn redact_target(target: &mut Target) {
    match target {
        Target::Scope(Scope::Allow(text) | Scope::Read(text) | Scope::Write(text)) => redact_text(text),
        Target::Path(text)
        | Target::DnsName(text)
        | Target::UnixSocket(text)
        | Target::Tunnel(HostPort { host: Host::Name(text), port: _ })
        | Target::Malformed(Some(text))
        | Target::Comm(text)
        | Target::Process { comm: text, pid: _ }
        | Target::Cgroup(text)
        | Target::Policy(text)
        | Target::Text(text) => redact_text(text),
        Target::Paths(old, new) => [old, new].into_iter().for_each(redact_text),
        Target::Request { method, origin, path } => {
            redact_text(method);
            // Some paths are secret only on a certain host, such as a webhook's, so the two are checked together.
            let host = &mut origin.endpoint.host;
            let mut url = format!("://{host}{path}");
            if redact_with(&mut url, PATH_FINDERS) {
                let rest = &url["://".len()..];
                let (name, redacted) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                redacted.clone_into(path);
                if let Host::Name(host) = host {
                    name.clone_into(host);
                }
            }
        }
        Target::Address(_, _)
        | Target::Socket { family: _, kind: _, protocol: _ }
        | Target::Tunnel(HostPort { host: Host::Address(_), port: _ })
        | Target::Malformed(None)
        | Target::Unread
        | Target::Limit(_)
        | Target::OtherCgroup
        | Target::UserNamespace
        | Target::Capability { name: _, syscall: _ }
        | Target::Command(_)
        | Target::Ioctl(_)
        | Target::IpcObject(_)
        | Target::Keyring
        | Target::PerfEvent
        | Target::Gap(_) => {}
    }
}

/// Redacts text that may quote a path or a URL.
pub fn redact_text(text: &mut String) {
    redact_with(text, PATH_FINDERS);
}

/// Redacts a shell's command line.
pub fn redact_command(text: &mut String) {
    redact_with(text, COMMAND_FINDERS);
}

/// Replaces what `finders` find in `text`, and returns whether they found anything.
fn redact_with(text: &mut String, finders: &[Finder]) -> bool {
    let mut secrets = Vec::new();
    finders.iter().for_each(|find| find(text.as_bytes(), &mut secrets));
    secrets.retain(|secret| !secret.is_empty());
    if secrets.is_empty() {
        return false;
    }
    secrets.sort_by_key(|secret| secret.start);
    let (mut redacted, mut done) = (String::new(), 0);
    for secret in secrets {
        let start = text.floor_char_boundary(secret.start);
        if start > done || redacted.is_empty() {
            redacted.extend([&text[done.min(start)..start], REDACTED]);
        }
        done = done.max(text.ceil_char_boundary(secret.end));
    }
    *text = redacted + &text[done..];
    true
}

/// The index of the first byte from `start` on for which `belongs` is false.
fn end_of_run(text: &[u8], start: usize, belongs: impl Fn(u8) -> bool) -> usize {
    start + text[start..].iter().take_while(|&&byte| belongs(byte)).count()
}

fn find(text: &[u8], start: usize, wanted: &[u8]) -> Option<usize> {
    let rest = text.get(start..)?;
    memchr::memchr_iter(wanted[0], rest).find(|&at| rest[at..].starts_with(wanted)).map(|at| start + at)
}
