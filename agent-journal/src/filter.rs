//! The filter that selects events.

use agent_api::{Category, Details, Disposition, Event, SandboxChoice, SandboxRef, parse_duration};
use agent_common::Named;
use agent_policy::Wildcard;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;

use super::chain::{Class, SandboxKey};

// With no field set, it matches every event.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Filter {
    /// Only this sandbox, given by its id, its name, a suffix of its name, or its container's name or id
    #[arg(long, value_name = "S")]
    pub sandbox: Option<String>,
    /// Only sandboxes with this label, set on their container or by `run`. If repeated, all must match
    #[arg(long, value_name = "K=V", value_parser = SandboxChoice::parse_label)]
    pub label: Vec<(String, String)>,
    /// Only events since this time, given as a timestamp such as 2026-01-31T12:00:00Z or an age such as 10m
    #[arg(long, value_name = "T", value_parser = parse_time)]
    pub since: Option<Timestamp>,
    /// Only events until this time, given as for --since
    #[arg(long, value_name = "T", value_parser = parse_time)]
    pub until: Option<Timestamp>,
    /// Only these controls
    #[arg(long, value_delimiter = ',', value_parser = one_of::<Category>())]
    pub control: Vec<Category>,
    /// Only these actions
    #[arg(long, value_delimiter = ',', value_parser = one_of::<Disposition>())]
    pub action: Vec<Disposition>,
    /// Only events whose target, host or command line contains this text, or matches it as a glob with * or ?
    #[arg(long, value_name = "TEXT", value_parser = |text: &str| Ok::<_, String>(Target::from(text)))]
    pub target: Option<Target>,
    /// Only events of the tool call with this id, as the agent's hook claimed it
    #[arg(long, value_name = "ID")]
    pub tool_call: Option<String>,
    /// Only this one of `Reader::sandboxes`.
    #[arg(skip)]
    pub key: Option<SandboxKey>,
    /// Excludes the allowed operations that the kernel recorded, which make up most of a journal.
    #[arg(skip)]
    pub without_activity: bool,
}

#[derive(Clone, Debug)]
pub struct Target {
    text: String,
    glob: Option<Wildcard>,
}

impl From<&str> for Target {
    fn from(text: &str) -> Self {
        Self { text: text.to_owned(), glob: text.contains(['*', '?']).then(|| Wildcard::new(text)) }
    }
}

impl Target {
    fn is_in(&self, event: &Event) -> bool {
        let fits = |text: &str| {
            text.contains(&self.text) || self.glob.as_ref().is_some_and(|glob| glob.matches(text))
        };
        fits(&event.target.text())
            || event.host.as_deref().is_some_and(fits)
            || matches!(&event.details, Some(Details::Exec { args, .. }) if fits(&args.join(" ")))
    }
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    let ago = || {
        Timestamp::now()
            .checked_sub(parse_duration(text.trim_start_matches('-').trim_end_matches(" ago")).ok()?)
            .ok()
    };
    text.parse().ok().or_else(ago).ok_or("expected a timestamp with a time zone, or an age in s, m, h or d")
}

fn one_of<T: Named + Send + Sync>() -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(T::all().map(T::name)).try_map(|name| T::from_name(&name).ok_or("unknown"))
}

fn is_among<T: PartialEq>(wanted: &[T], found: &T) -> bool {
    wanted.is_empty() || wanted.contains(found)
}

impl Filter {
    /// Whether `control` or `action` explicitly selects events other than violations.
    pub fn selects_non_violations(&self) -> bool {
        self.control.iter().any(|control| !matches!(control, Category::Control(_)))
            || self.action.iter().any(|action| action.violation().is_none())
    }

    /// Whether the event matches. A node-wide gap may concern any sandbox, so it passes every filter on sandboxes.
    pub fn wants(&self, event: &Event) -> bool {
        (self.wants_sandbox(&event.sandbox) || event.sandbox.is_unspecified()) && self.wants_operation(event)
    }

    pub fn wants_sandbox(&self, sandbox: &SandboxRef) -> bool {
        self.sandbox.as_ref().is_none_or(|wanted| sandbox.is_identified_by(wanted))
            && sandbox.has_labels(&self.label)
    }

    pub(super) fn wants_operation(&self, event: &Event) -> bool {
        self.since.is_none_or(|since| event.time >= since)
            && self.until.is_none_or(|until| event.began() <= until)
            && is_among(&self.control, &event.control)
            && is_among(&self.action, &event.action)
            && self.target.as_ref().is_none_or(|target| target.is_in(event))
            && self
                .tool_call
                .as_ref()
                .is_none_or(|id| event.tool_call.as_ref().is_some_and(|call| call.id == *id))
            && !(self.without_activity && Class::of(event) == Class::Activity)
    }

    /// Whether a chain of this class can hold a matching event.
    pub(super) fn may_want(&self, class: Class) -> bool {
        let may_be = |action| is_among(&self.action, &action);
        match class {
            Class::Description => false,
            Class::Lifecycle => may_be(Disposition::Noted),
            Class::Violation => true,
            Class::Request => may_be(Disposition::Allowed),
            Class::Activity => may_be(Disposition::Allowed) && !self.without_activity,
        }
    }
}
