//! Tests that the manual's reference pages match the code, and that its links work.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use agent_api::{
    ContainerRef, Disposition, Event, Operation, PodRef, ProcessRef, Proxied, Rule, SandboxRef, Target,
    ToolCall,
};
use agent_common::violation::{Action, Control, Reason, Severity};
use serde_json::{Value, json};

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs");

pub fn page(name: &str) -> String {
    fs::read_to_string(Path::new(DOCS).join(name)).unwrap_or_default()
}

/// Asserts that a generated page is up to date, or rewrites it if `PADDOCK_REWRITE` is set.
pub fn assert_generated(name: &str, current: &str) {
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
fn the_events_page_documents_each_field_and_value() {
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
        tool_call: Some(ToolCall::new("", "", "").into()),
        details: None,
    };
    let (event, page) = (json!(event), page("reference/events.md"));
    let mut words = keys(&event, |value| value);
    words.extend(Control::ALL.iter().map(|it| it.name()).chain(Reason::ALL.iter().map(|it| it.name())));
    words.extend(Severity::ALL.iter().map(|it| it.name()).chain(Action::ALL.iter().map(|it| it.name())));
    words.retain(|word| !page.contains(&format!("`{word}`")));
    assert_eq!(words, [""; 0]);
}

#[test]
fn the_reference_documents_each_policy_key() {
    let schema = serde_json::from_str(&agent_policy::json_schema()).unwrap();
    let pages = ["policy", "files", "network", "proxy", "responses", "kubernetes"]
        .map(|name| page(&format!("reference/{name}.md")))
        .concat();
    let mut keys = keys(&schema, |value| &value["properties"]);
    assert!(keys.contains(&"maxProcesses"));
    keys.retain(|key| !pages.contains(&format!("{key}`")) && !pages.contains(&format!("{key}:")));
    assert_eq!(keys, [""; 0]);
}

/// Every Markdown file of the manual.
fn all_pages() -> Vec<PathBuf> {
    let entries = |directory: &Path| {
        Vec::from_iter(fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path()))
    };
    let top = entries(Path::new(DOCS));
    let nested = Vec::from_iter(top.iter().flat_map(|section| entries(section)));
    let others = ["../README.md", "../CHANGELOG.md", "../dashboards/runbooks.md"]
        .map(|name| Path::new(DOCS).join(name));
    let files = top.into_iter().chain(nested).chain(others);
    files.filter(|file| file.extension() == Some("md".as_ref())).collect()
}

/// The relative links in `text`, each as a path and an anchor. Either may be empty.
fn links(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let targets = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
    targets.filter(|it| !it.contains([':', '`'])).map(|link| link.split_once('#').unwrap_or((link, "")))
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let anchor = |line: &str| {
        let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        Some(title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), ""))
    };
    let mut broken = Vec::new();
    for file in all_pages() {
        for (path, heading) in links(&fs::read_to_string(&file).unwrap()) {
            let target = if path.is_empty() { file.clone() } else { file.with_file_name(path) };
            let has_heading = |text: String| text.lines().filter_map(anchor).any(|found| found == heading);
            if !target.exists() || !(heading.is_empty() || fs::read_to_string(&target).is_ok_and(has_heading))
            {
                broken.push(format!("{}: {path}#{heading}", file.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn the_index_links_to_every_page() {
    let index = page("README.md");
    let linked = Vec::from_iter(links(&index).map(|(path, _)| Path::new(DOCS).join(path)));
    let mut pages = all_pages();
    pages.retain(|page| !page.ends_with("README.md") && !linked.contains(page));
    assert!(pages.is_empty(), "{pages:?}");
}
