//! One occurrence of an alert's condition. Labels hold only fixed words, ids, and the names of policies,
//! namespaces and pods; all other text goes in annotations.

use std::collections::BTreeMap;

use agent_api::{Details, Event, Operation, Printable, SandboxRef, Series};

use super::catalogue::Name;

const TEXT_BYTES: usize = 256;

pub type Pairs = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Occurrence {
    pub name: Name,
    pub labels: Pairs,
    pub annotations: Pairs,
    pub count: u64,
}

impl Occurrence {
    pub fn new(name: Name, count: u64) -> Self {
        Self { name, labels: Pairs::new(), annotations: Pairs::new(), count }
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        if !value.is_empty() {
            self.labels.insert(key.to_owned(), value.to_owned());
        }
        self
    }

    pub fn annotate<'a>(mut self, key: &str, text: impl Into<Option<&'a str>>) -> Self {
        if let Some(text) = text.into().filter(|text| !text.is_empty()) {
            self.annotations.insert(key.to_owned(), sanitise(text));
        }
        self
    }

    pub fn in_sandbox(self, sandbox: &SandboxRef) -> Self {
        let pod = sandbox.pod.clone().unwrap_or_default();
        self.label("policy", &sandbox.policy)
            .label("namespace", &pod.namespace)
            .label("pod", &pod.name)
            .annotate("owner", pod.owner.as_str())
            .label("sandbox", &sandbox.id.to_string())
            .annotate("sandbox", &*sandbox.title())
            .annotate("image", sandbox.container.as_ref().map(|container| container.image.as_str()))
    }
}

/// Truncates the text, and escapes line breaks and whatever would open an HTML tag, a Slack mention, or a Markdown
/// code span or link.
fn sanitise(text: &str) -> String {
    let cut = |text: &str| text[..text.floor_char_boundary(TEXT_BYTES)].to_owned();
    let escaped = Printable(&cut(text)).to_string();
    let escaped = escaped.replace('<', r"\u{3c}").replace('`', r"\u{60}").replace("](", r"]\u{28}");
    if text.len().max(escaped.len()) > TEXT_BYTES { cut(&escaped) + "..." } else { escaped }
}

pub fn of_series(policy: &str, series: &Series) -> Vec<Occurrence> {
    let Series { control, action, reason, severity, count } = *series;
    let occurrence = |&name| {
        let occurrence = Occurrence::new(name, count).label("policy", policy).label("action", action.name());
        // A burst adds up both reasons for which a write is refused.
        if name == Name::WriteBurst {
            occurrence
        } else {
            occurrence.label("control", control.name()).label("reason", reason.name())
        }
    };
    Name::of_violation(control, reason, severity).iter().map(occurrence).collect()
}

/// Each request is an alert of its own, so that the next is posted although an earlier one still waits.
pub fn of_request(id: &str, sandbox: &SandboxRef, scope: &str, reason: Option<&str>) -> Occurrence {
    let occurrence = Occurrence::new(Name::AccessRequested, 1).in_sandbox(sandbox).label("request", id);
    occurrence.annotate("target", scope).annotate("claimed_reason", reason)
}

pub fn of_event(event: &Event) -> Vec<Occurrence> {
    if let (Some(Details::Grant { id, note, .. }), Operation::Ask) = (&event.details, event.operation) {
        return vec![of_request(id, &event.sandbox, &event.target.text(), note.as_deref())];
    }
    if let Some(Details::Response { by, note }) = &event.details
        && event.operation != Operation::Release
    {
        let occurrence =
            Occurrence::new(Name::ResponseTaken, event.count).label("response", event.operation.name());
        return vec![
            occurrence.in_sandbox(&event.sandbox).annotate("by", &**by).annotate("note", note.as_deref()),
        ];
    }
    let Some(series) = event.series() else { return Vec::new() };
    let describe = |occurrence: Occurrence| {
        occurrence
            .in_sandbox(&event.sandbox)
            .annotate("command", event.process.as_ref().map(|process| process.comm.as_str()))
            .annotate("operation", event.operation.name())
            .annotate("target", &*event.target.text())
            .annotate("host", event.host.as_deref())
            .annotate("rule", &*event.rule.to_string())
    };
    of_series(&event.sandbox.policy, &series).into_iter().map(describe).collect()
}
