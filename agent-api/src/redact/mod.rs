//! Takes secrets out of an event. Each finder gives the ranges to hide.

mod named;
mod shapes;
#[cfg(test)]
mod tests;

use std::ops::Range;

use super::{Details, Event};

const REDACTED: &str = "***";
/// Joins a command's arguments, none of which can contain it, so that a flag is seen with its value.
const BETWEEN_ARGUMENTS: u8 = 0;

type Finder = fn(&[u8], &mut Vec<Range<usize>>);

/// A path keeps what only looks like an assignment, as policies are drafted from paths.
const IN_NAMES: &[Finder] = &[shapes::tokens, shapes::urls];
const IN_COMMANDS: &[Finder] = &[shapes::tokens, shapes::urls, shapes::pem_blocks, named::values];

/// Replaces the secrets in an event with `***`. It is safe to call twice.
pub fn redact(event: &mut Event) {
    // The proxy's own rules quote what the sandbox sent.
    if event.rule.starts_with("proxy:") {
        hide(&mut event.rule, IN_NAMES);
    }
    let failure = event.proxy.as_mut().and_then(|proxied| proxied.failure.as_mut());
    for text in
        [Some(&mut event.target), event.host.as_mut(), event.remedy.as_mut(), failure].into_iter().flatten()
    {
        hide(text, IN_NAMES);
    }
    match &mut event.details {
        Some(Details::Exec { args, .. }) => {
            let mut line = args.join("\0");
            if hide(&mut line, IN_COMMANDS) {
                *args = line.split('\0').map(str::to_owned).collect();
            }
        }
        Some(Details::Burst { earlier }) => {
            earlier.iter_mut().for_each(|change| redact_text(&mut change.target))
        }
        Some(Details::Response { note: Some(note), .. }) => drop(hide(note, IN_COMMANDS)),
        _ => {}
    }
}

/// The same for a text that may quote a path or a URL.
pub fn redact_text(text: &mut String) {
    hide(text, IN_NAMES);
}

/// Returns whether it found anything.
fn hide(text: &mut String, finders: &[Finder]) -> bool {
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

/// Where the run of bytes that `belongs` chooses ends.
fn end_of_run(text: &[u8], start: usize, belongs: impl Fn(u8) -> bool) -> usize {
    start + text[start..].iter().take_while(|&&byte| belongs(byte)).count()
}

fn find(text: &[u8], start: usize, wanted: &[u8]) -> Option<usize> {
    let rest = text.get(start..)?;
    memchr::memchr_iter(wanted[0], rest).find(|&at| rest[at..].starts_with(wanted)).map(|at| start + at)
}
