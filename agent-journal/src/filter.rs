//! Which events are wanted.

use agent_api::{Category, Details, Disposition, Event, SandboxRef, parse_age};
use agent_common::Named;
use agent_policy::Wildcard;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;

use super::chain::{Class, SandboxKey};

// With nothing set, it wants every event.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Filter {
    /// Only this sandbox: its id, its name, the end of its name, or its container's name or id
    #[arg(long, value_name = "S")]
    pub sandbox: Option<String>,
    /// Only sandboxes with this label, their container's or that of `run`; repeatable, and all must hold
    #[arg(long, value_name = "K=V", value_parser = label)]
    pub label: Vec<(String, String)>,
    /// Only from then on: a time such as 2026-01-31T12:00:00Z, or an age such as 10m
    #[arg(long, value_name = "T", value_parser = moment)]
    pub since: Option<Timestamp>,
    /// Only until then
    #[arg(long, value_name = "T", value_parser = moment)]
    pub until: Option<Timestamp>,
    /// Only these controls
    #[arg(long, value_delimiter = ',', value_parser = one_of::<Category>())]
    pub control: Vec<Category>,
    /// Only these actions
    #[arg(long, value_delimiter = ',', value_parser = one_of::<Disposition>())]
    pub action: Vec<Disposition>,
    /// Only targets, hosts or command lines that contain this, or that match it whole if it has * or ?
    #[arg(long, value_name = "TEXT", value_parser = |text: &str| Ok::<_, String>(Target::from(text)))]
    pub target: Option<Target>,
    /// Only one of `Reader::sandboxes`.
    #[arg(skip)]
    pub key: Option<SandboxKey>,
    /// Leaves out the allowed acts that the kernel recorded, which are most of a journal.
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

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("expected KEY=VALUE")
}

fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let ago = || {
        Timestamp::now()
            .checked_sub(parse_age(text.trim_start_matches('-').trim_end_matches(" ago")).ok()?)
            .ok()
    };
    text.parse().ok().or_else(ago).ok_or("expected a time with its zone, or an age in s, m, h or d")
}

fn one_of<T: Named + Send + Sync>() -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(T::all().map(T::name)).try_map(|name| T::from_name(&name).ok_or("unknown"))
}

fn is_among<T: PartialEq>(wanted: &[T], found: &T) -> bool {
    wanted.is_empty() || wanted.contains(found)
}

impl Filter {
    /// Whether it asks by name for more than violations.
    pub fn names_activity(&self) -> bool {
        self.control.iter().any(|control| !matches!(control, Category::Control(_)))
            || self.action.iter().any(|action| action.violation().is_none())
    }

    /// A gap that may concern any sandbox is wanted whichever sandbox is.
    pub fn wants(&self, event: &Event) -> bool {
        (self.wants_sandbox(&event.sandbox) || event.sandbox.is_nobody()) && self.wants_act(event)
    }

    pub fn wants_sandbox(&self, sandbox: &SandboxRef) -> bool {
        let has_label = |(key, value): &(String, String)| {
            let of_container = sandbox.container.as_ref().and_then(|container| container.labels.get(key));
            let of_pod = sandbox.pod.as_ref().and_then(|pod| pod.labels.get(key));
            [sandbox.labels.get(key), of_container, of_pod].contains(&Some(value))
        };
        self.sandbox.as_ref().is_none_or(|wanted| sandbox.is_called(wanted))
            && self.label.iter().all(has_label)
    }

    pub(super) fn wants_act(&self, event: &Event) -> bool {
        self.since.is_none_or(|since| event.time >= since)
            && self.until.is_none_or(|until| event.began() <= until)
            && is_among(&self.control, &event.control)
            && is_among(&self.action, &event.action)
            && self.target.as_ref().is_none_or(|target| target.is_in(event))
            && !(self.without_activity && Class::of(event) == Class::Activity)
    }

    /// Whether a chain of this class can hold anything that is wanted.
    pub(super) fn may_want(&self, class: Class) -> bool {
        let may_be = |action| is_among(&self.action, &action);
        match class {
            Class::Description => false,
            Class::Life => may_be(Disposition::Noted),
            Class::Violation => true,
            Class::Request => may_be(Disposition::Allowed),
            Class::Activity => may_be(Disposition::Allowed) && !self.without_activity,
        }
    }
}
