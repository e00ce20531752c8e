//! The policies that governed the sandbox, under the keys that their files use.

use agent_api::{Details, Event};
use agent_policy::{PathList, Policy, ReadDefault, Resolvers};
use serde::{Deserialize, Serialize};

use super::{
    html::{Html, html},
    parts::{date_and_time, left_out},
};
use crate::report::History;

/// Of one key.
const ENTRIES: usize = 100;

pub fn policies(history: &History) -> Html {
    let policies: Html = history.policies.iter().map(policy).collect();
    let none = html!("<p class=\"none\">The text of its policy is not in the journal.</p>");
    html!(
        "{}{}{}",
        policies,
        none.only_if(policies.is_empty()),
        left_out(history.policies.left_out(), "changes of policy")
    )
}

fn policy(event: &Event) -> Html {
    let Some(Details::Policy { digest, policy }) = &event.details else { return Html::default() };
    let rows: Html = policy_keys(policy).iter().map(|(key, entries)| row(key, entries)).collect();
    html!(
        "<h3><code>{}</code> from {} <code class=\"host\">{}</code></h3><div class=\"sheet\"><table>\n{}</table></div>",
        event.target.to_string(),
        date_and_time(event.time),
        format!("{digest:.12}"),
        rows,
    )
}

/// Each key of a policy that the journal stored, with its entries.
pub fn policy_keys(stored: &serde_json::Value) -> Vec<(&str, Vec<String>)> {
    match Policy::deserialize(stored) {
        Ok(policy) => keys(&policy),
        // Another build stored it.
        Err(_) => Vec::from_iter(
            stored.as_object().into_iter().flatten().map(|(key, it)| (key.as_str(), vec![it.to_string()])),
        ),
    }
}

fn row(key: &str, entries: &[String]) -> Html {
    let shown: Html =
        entries.iter().take(ENTRIES).map(|it| html!("<code class=\"label\">{}</code> ", it)).collect();
    let rest = entries.len().saturating_sub(ENTRIES);
    let rest = html!("<small>and {} more</small>", rest).only_if(rest > 0);
    html!("<tr><td>{}</td><td class=\"wide\">{}{}</td></tr>\n", key, shown, rest).only_if(!entries.is_empty())
}

fn word(value: impl Serialize) -> String {
    serde_json::json!(value).to_string().replace('"', "")
}

fn texts(entries: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    entries.into_iter().map(|entry| entry.to_string()).collect()
}

fn keys(policy: &Policy) -> Vec<(&'static str, Vec<String>)> {
    let paths = |list: PathList| {
        let rules = policy.paths.iter().map(|rule| &rule.value).filter(|rule| rule.list == list);
        (list.key(), texts(rules.map(|rule| &rule.pattern)))
    };
    let Policy { modes, record, .. } = policy;
    let modes = [("files", modes.files), ("network", modes.network), ("process", modes.process)];
    let cgroups = policy.selectors.iter().map(|it| format!("cgroup: {}", it.value));
    let containers = policy.containers.iter().map(|it| format!("container: {}", it.value));
    let containers = containers.chain(policy.pods.iter().map(|it| it.value.to_string()));
    let (sockets_key, sockets) = paths(PathList::UnixSockets);
    let parts = [
        ("processes", record.processes),
        ("arguments", record.arguments),
        ("files", record.files),
        ("network", record.network),
    ];
    vec![
        ("source", texts([&policy.source])),
        ("mode", texts(modes.map(|(section, mode)| format!("{section}: {}", word(mode))))),
        ("match", texts(cgroups.chain(containers))),
        ("presets", texts(policy.presets.iter().map(word))),
        ("files.readDefault", texts((policy.read_default == ReadDefault::Deny).then_some("deny"))),
        paths(PathList::Read),
        paths(PathList::Write),
        paths(PathList::ReadOnly),
        paths(PathList::Secret),
        paths(PathList::AllowRead),
        ("network.default", texts([word(policy.default)])),
        ("network.allow", [texts(&policy.allow), texts(policy.hosts.iter().map(|it| &it.value))].concat()),
        ("network.deny", [texts(&policy.deny), texts(&policy.denied_hosts)].concat()),
        (
            "network.resolvers",
            match &policy.resolvers {
                Resolvers::Auto(_) => texts(["auto"]),
                Resolvers::Listed(addresses) => texts(addresses),
            },
        ),
        ("network.search", texts(&policy.search)),
        ("network.lookups", texts([word(policy.lookups)])),
        (sockets_key, [sockets, texts(policy.abstract_names.iter().map(|name| format!("@{name}")))].concat()),
        (
            "credentials",
            texts(policy.credentials.iter().map(|it| format!("{} from {}", it.value.host, it.value.file))),
        ),
        (
            "process",
            vec![
                format!("ptrace: {}", word(policy.ptrace)),
                format!("mount: {}", word(policy.mount)),
                format!("maxProcesses: {}", policy.max_processes),
                format!("forksPerSecond: {}", policy.forks_per_second),
            ]
            .into_iter()
            .chain(policy.max_threads.map(|limit| format!("maxThreads: {limit}")))
            .collect(),
        ),
        ("record", texts(parts.map(|(part, is_on)| format!("{part}: {is_on}")))),
        ("respond", texts(&policy.respond)),
    ]
}
