//! Human-readable descriptions of events.

use std::fmt;

use agent_api::{Details, Event, GapStage, Operation, Printable, Target};
use serde::Serialize;

/// Formats an event as one line for a terminal.
pub struct EventLine<'a>(pub &'a Event);

impl fmt::Display for EventLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let event = self.0;
        match (&event.details, detail(event)) {
            (Some(Details::Gap { .. }), Some(detail)) => write!(f, "GAP: {}", Printable(&detail)),
            (Some(Details::Response { .. }), Some(detail)) => {
                write!(f, "RESPONSE: {} {}", event.operation, Printable(&detail))
            }
            (_, Some(detail)) if let Target::Scope(scope) = &event.target => {
                let operation = event.operation.name().to_uppercase();
                write!(f, "{operation}: {}; {}", Printable(&scope.quoted()), Printable(&detail))
            }
            (_, Some(detail)) => write!(f, "{event}: {}", Printable(&detail)),
            (_, None) => event.fmt(f),
        }
    }
}

/// Describes the event's `details`. The result is not escaped.
pub fn detail(event: &Event) -> Option<String> {
    match event.details.as_ref()? {
        Details::Burst { .. } => None,
        Details::Exec { args, .. } if args.is_empty() => None,
        Details::Exec { args, truncated } => Some(command_line(args, *truncated)),
        Details::Exit { code, signal } => Some(Exit { code: *code, signal: *signal }.to_string()),
        Details::Policy { digest, .. } => Some(format!("digest {digest:.12}")),
        Details::Response { by, note: None } => Some(format!("by {by}")),
        Details::Response { by, note: Some(note) } => Some(format!("by {by}: {note}")),
        Details::Grant { id, by, note, until } => {
            let until = until.map(|until| format!(", until {until:.0}")).unwrap_or_default();
            let by = by.as_ref().map(|by| format!(", by {by}")).unwrap_or_default();
            // The quotes keep a sandbox's reason from passing for more of the line.
            let lead = if event.operation == Operation::Ask { "; it claims" } else { "" };
            let note = note
                .as_ref()
                .map(|note| format!("{lead}: {}", agent_api::json_line(note)))
                .unwrap_or_default();
            Some(format!("id {id}{until}{by}{note}"))
        }
        Details::Gap { from } => {
            let amount = match event.count {
                0 => "events may be".to_owned(),
                1 => "1 event is".to_owned(),
                count => format!("{count} events are"),
            };
            let since = if from.is_zero() { String::new() } else { format!(" since {from:.3}") };
            let kinds = if event.rule.is_none() { String::new() } else { format!(" [{}]", event.rule) };
            Some(format!("{amount} missing{since}{kinds}: {}", cause_of_gap(&event.target)))
        }
    }
}

fn cause_of_gap(target: &Target) -> String {
    let Target::Gap(stage) = target else { return format!("lost at the stage `{target}`") };
    let pruned = |what| format!("{what} pruned to stay within the journal's size and retention limits");
    let cause = match stage {
        GapStage::Violations => {
            "violations that occurred faster than the daemon could read them; they were stopped or observed as usual, and counted"
        }
        GapStage::Activity => {
            "allowed operations that occurred faster than the daemon could read them, or while it was down"
        }
        GapStage::Upgrade => "another build of Paddock recorded them in a different format",
        GapStage::Queue => "they came faster than the journal could store them",
        GapStage::Disk => "the journal could not be written",
        GapStage::Daemon => "the daemon did not shut down cleanly",
        GapStage::Damaged => "the journal's files were damaged, removed or replaced",
        GapStage::Unreadable => "that part of the journal is damaged",
        GapStage::Otlp => "they never reached the collector",
        GapStage::PrunedActivity => &pruned("activity"),
        GapStage::PrunedRequests => &pruned("requests"),
        GapStage::PrunedViolations => &pruned("violations"),
        GapStage::PrunedLifecycle => &pruned("lifecycle"),
    };
    cause.to_owned()
}

/// Joins arguments with shell quoting, so that one argument cannot look like two.
pub fn command_line(args: &[String], is_truncated: bool) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "%*+,-./:=@_".contains(c);
    let quoted = args.iter().map(|arg| match !arg.is_empty() && arg.chars().all(is_plain) {
        true => arg.clone(),
        false => format!("'{}'", arg.replace('\'', r"'\''")),
    });
    Vec::from_iter(quoted.chain(is_truncated.then(|| "(truncated)".to_owned()))).join(" ")
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Exit {
    pub code: Option<u8>,
    pub signal: Option<u8>,
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.signal, self.code) {
            (Some(signal), _) => write!(f, "signal {signal}"),
            (None, Some(code)) => write!(f, "exit {code}"),
            (None, None) => f.write_str("ended"),
        }
    }
}
