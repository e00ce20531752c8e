//! Holds the manual's references to the code, and its links to their targets.

use std::{env, fs, path::Path};

use agent_api::{
    ContainerRef, Disposition, Event, Operation, PodRef, ProcessRef, Proxied, Rule, SandboxRef, Target,
};
use agent_common::violation::{Action, Control, Reason, Severity};
use serde_json::{Value, json};

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs");

pub fn page(name: &str) -> String {
    fs::read_to_string(Path::new(DOCS).join(name)).unwrap_or_default()
}

/// For a page that is generated.
pub fn hold(name: &str, current: &str) {
    if env::var_os("PADDOCK_REWRITE").is_some() {
        fs::write(Path::new(DOCS).join(name), current).unwrap();
    } else {
        assert!(page(name) == current, "{name} is stale; run `PADDOCK_REWRITE=1 cargo test --lib reference`");
    }
}

/// The keys of each object in `value` for which `pick` gives one.
fn keys(value: &Value, pick: fn(&Value) -> &Value) -> Vec<&str> {
    let own = pick(value).as_object().into_iter().flatten().map(|(key, _)| key.as_str());
    let inner = value
        .as_object()
        .into_iter()
        .flat_map(|it| it.values())
        .chain(value.as_array().into_iter().flatten());
    own.chain(inner.flat_map(|inner| keys(inner, pick))).collect()
}

#[test]
fn the_page_of_events_names_each_field_and_each_word() {
    let text = String::new;
    let event = Event {
        version: Event::VERSION,
        seq: 0,
        time: jiff::Timestamp::UNIX_EPOCH,
        node: text(),
        sandbox: SandboxRef {
            container: Some(ContainerRef::default()),
            pod: Some(Box::new(PodRef::default())),
            ..SandboxRef::default()
        },
        control: Control::File.into(),
        operation: Operation::Write,
        action: Disposition::Denied,
        reason: Reason::Other,
        severity: Severity::Noise,
        target: Target::Path(text()),
        host: Some(text()),
        proxy: Some(Proxied { status: None, credentials: Vec::new(), failure: None }),
        rule: Rule::None,
        remedy: None,
        count: 0,
        process: Some(ProcessRef { pid: 0, ppid: 0, uid: 0, comm: text(), started: 0, parent_started: 0 }),
        details: None,
    };
    let (event, page) = (json!(event), page("events.md"));
    let mut words = keys(&event, |value| value);
    words.extend(Control::ALL.iter().map(|it| it.name()).chain(Reason::ALL.iter().map(|it| it.name())));
    words.extend(Severity::ALL.iter().map(|it| it.name()).chain(Action::ALL.iter().map(|it| it.name())));
    words.retain(|word| !page.contains(&format!("`{word}`")));
    assert_eq!(words, [""; 0]);
}

#[test]
fn the_manual_names_each_key_of_a_policy() {
    let schema = serde_json::from_str(&agent_policy::json_schema()).unwrap();
    let pages = ["policy.md", "names.md", "proxy.md", "responding.md", "kubernetes.md"].map(page).concat();
    let mut keys = keys(&schema, |value| &value["properties"]);
    assert!(keys.contains(&"maxProcesses"));
    keys.retain(|key| !pages.contains(&format!("{key}`")) && !pages.contains(&format!("{key}:")));
    assert_eq!(keys, [""; 0]);
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let anchor = |line: &str| {
        let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        Some(title.replace(|c: char| !c.is_alphanumeric() && c != '-', ""))
    };
    let pages = fs::read_dir(DOCS).unwrap().map(|entry| entry.unwrap().path());
    let mut broken = Vec::new();
    for file in pages
        .chain(["../README.md", "../CHANGELOG.md"].map(|name| Path::new(DOCS).join(name)))
        .filter(|it| it.extension() == Some("md".as_ref()))
    {
        let text = fs::read_to_string(&file).unwrap();
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next())
            .filter(|it| !it.contains([':', '`']))
        {
            let (path, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() { file.clone() } else { file.with_file_name(path) };
            let has_heading = |text: String| text.lines().filter_map(anchor).any(|found| found == heading);
            if !target.exists() || !(heading.is_empty() || fs::read_to_string(&target).is_ok_and(has_heading))
            {
                broken.push(format!("{}: {link}", file.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
