//! Writes a draft as YAML. Every value is quoted as JSON, and every comment is one escaped line.

use std::{cmp::Reverse, collections::HashMap, fmt::Display};

use agent_api::{Printable, Rule, json_line};
use serde_json::{Value, json};

use super::{Group, History, exclusion::Exclusion};
use crate::{
    HostRule, PathList, Policy, PortRange, Preset, Record, Resolvers, keys::InDraft, profiles,
    setting::Setting,
};

const LISTED_FOR_EACH_REASON: usize = 20;
const COMMENT_CHARACTERS: usize = 240;

fn comment(text: impl Display) -> String {
    // YAML forbids these two characters, even in a comment.
    let line = Printable(&text.to_string()).to_string().replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    let more = if line.chars().count() > COMMENT_CHARACTERS { "..." } else { "" };
    format!("# {line:.COMMENT_CHARACTERS$}{more}\n")
}

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

pub fn preface(history: &History) -> String {
    let (sandboxes, from, until) =
        (counted(history.sandboxes as u64, "sandbox", "sandboxes"), history.from, history.until);
    let mut text =
        comment(format_args!("Drafted from what {sandboxes} did between {from:.0} and {until:.0}."));
    text += &comment(
        "Review it before you use it: if an attacker controlled a sandbox in that time, this grants what they did.",
    );
    if history.policies.len() > 1 {
        text += &comment(format_args!(
            "The policy had {} versions, and this builds on the latest.",
            history.policies.len()
        ));
    }
    text.extend(history.caveats.iter().map(|caveat| comment(format_args!("WARNING: {caveat}"))));
    text
}

/// A key with its lines indented below it, or nothing if there are no lines.
fn block(key: &str, lines: impl IntoIterator<Item = String>) -> String {
    let body: String = lines.into_iter().collect();
    if body.is_empty() {
        body
    } else {
        body.lines().fold(format!("{key}:\n"), |text, line| text + "  " + line + "\n")
    }
}

/// Lines of YAML, and the path of keys that they are nested under.
type Leaf = (Vec<&'static str>, String);

fn leaf(key: &'static str, lines: impl FnOnce(&str) -> String) -> Leaf {
    let mut above = Vec::from_iter(key.split('.'));
    let lines = lines(above.pop().unwrap_or(key));
    (above, lines)
}

/// Renders the leaves, grouping those with the same key where that key first appears.
fn nested(leaves: &[Leaf]) -> String {
    let write = |(index, (above, lines)): (usize, &Leaf)| {
        let Some(key) = above.first() else { return lines.clone() };
        let inside = |(above, lines): &Leaf| Some((above.strip_prefix(&[*key])?.to_vec(), lines.clone()));
        let is_first = leaves[..index].iter().all(|earlier| earlier.0.first() != Some(key));
        block(key, is_first.then(|| nested(&Vec::from_iter(leaves.iter().filter_map(inside)))))
    };
    leaves.iter().enumerate().map(write).collect()
}

fn item(value: impl Display) -> String {
    format!("- {value}\n")
}

/// Renders the policy's rules. `uses` has the number of operations that each rule allowed.
pub fn rules(policy: &Policy, uses: &HashMap<Rule, u64>) -> String {
    let used = |value: String, rule: Rule| match uses.get(&rule) {
        Some(&count) => format!("- {value}  {}", comment(counted(count, "operation", "operations"))),
        None => item(value),
    };
    let list = |&list: &PathList| {
        let entry = |entry: String| used(json_line(&entry), Rule::Entry(list.key().into(), entry));
        leaf(list.key(), |name| block(name, policy.entries(list).into_iter().map(entry)))
    };
    let preset = |preset: &Preset| match preset {
        Preset::ProtectWorkspace => {
            format!("- {}  {}", preset.name(), comment("keeps hooks and start-up files read-only"))
        }
        _ => used(preset.name().to_owned(), preset.rule()),
    };
    let credentials = policy.credentials.iter().map(|credential| {
        let it = &credential.value;
        let mut fields = json!({
            "host": it.host, "ports": Vec::from_iter(it.ports.iter().map(PortRange::to_string)),
            "header": it.header, "scheme": it.scheme, "username": it.username, "env": it.variable,
            "programs": Some(&it.programs).filter(|programs| !programs.is_empty()),
        });
        if let (Some(fields), Value::Object(source)) = (fields.as_object_mut(), it.source.as_written()) {
            fields.extend(source);
            fields.retain(|_, value| !value.is_null());
        }
        item(json_line(&fields))
    });
    let leaves = [
        (
            vec![],
            block(
                profiles::KEY,
                policy.wanted_profiles.names.iter().map(|name| item(json_line(&name.value))),
            ),
        ),
        (vec!["files"], block("use", policy.presets.iter().map(preset))),
        (vec!["network"], network(policy).concat()),
        (vec![], block("credentials", credentials)),
    ];
    let of_exec = policy.exec.lists().map(|(key, entries)| {
        let entry = |entry: String| used(json_line(&entry), Rule::Entry(key.into(), entry));
        leaf(key, |name| block(name, entries.into_iter().map(entry)))
    });
    let leaves =
        leaves.into_iter().chain(settings(policy)).chain(PathList::ALL.iter().map(list)).chain(of_exec);
    [
        format!("version: 1\nname: {}\n", json_line(&policy.name)),
        if policy.priority == 0 { String::new() } else { format!("priority: {}\n", policy.priority) },
        "mode: enforce\n".to_owned(),
        matches(policy),
        nested(&Vec::from_iter(leaves)),
        block("ask", policy.ask.iter().map(|kind| item(json_line(kind)))),
        record(policy.record),
        block("respond", policy.respond.iter().map(|rule| item(rule.as_written()))),
    ]
    .concat()
}

fn matches(policy: &Policy) -> String {
    let cgroups =
        policy.selectors.iter().map(|it| item(format_args!("cgroup: {}", json_line(&it.value.to_string()))));
    let others = policy
        .containers
        .iter()
        .map(|it| it.value.to_string())
        .chain(policy.pods.iter().map(|it| it.value.to_string()));
    let text = block("match", cgroups.chain(others.map(|text| item(text.replacen(' ', ": ", 1)))))
        + &block("handOverTo", policy.hand_over_to.iter().map(|name| item(json_line(name))));
    if text.is_empty() {
        comment("With no `match`, this policy is only for `paddock run --policy`. Add one for the daemon.")
    } else {
        text
    }
}

fn network(policy: &Policy) -> [String; 6] {
    let addresses = policy
        .allow
        .iter()
        .map(|rule| format!("- {rule}  {}", comment("no DNS name was seen to resolve to this address")));
    let narrowed = policy.allow_for_programs.iter().map(|rule| item(&rule.value));
    let denied_hosts = policy.denied_hosts.iter().map(|host| item(HostRule::new(host.clone(), Vec::new())));
    let resolvers = match &policy.resolvers {
        _ if policy.hosts.is_empty() => String::new(),
        Resolvers::Auto(_) if policy.more_resolvers.is_empty() => "resolvers: auto\n".to_owned(),
        Resolvers::Auto(_) => format!("resolvers: [auto, {}\n", &json_line(&policy.more_resolvers)[1..]),
        Resolvers::Listed(addresses) => {
            format!(
                "resolvers: {}  {}",
                json_line(addresses),
                comment(
                    "their answers decide which addresses are allowed, so list only servers that you trust"
                )
            )
        }
    };
    [
        block("allow", policy.hosts.iter().map(|rule| item(&rule.value)).chain(addresses).chain(narrowed)),
        block("deny", policy.deny.iter().map(item).chain(denied_hosts)),
        block("quiet", policy.quiet.iter().map(item)),
        block(
            "registries",
            policy
                .registries
                .iter()
                .map(|(name, urls)| format!("{}: {}\n", json_line(name), json_line(&urls.value))),
        ),
        resolvers,
        block("search", policy.search.iter().map(|suffix| item(json_line(suffix)))),
    ]
}

/// The settings that differ from their defaults.
fn settings(policy: &Policy) -> impl Iterator<Item = Leaf> {
    let settings = policy.settings().into_iter().zip(Policy::named("", "").settings());
    settings.filter(|(own, usual)| own.value != usual.value).filter_map(
        |(Setting { key, value, is_limit, .. }, _)| {
            let end = if is_limit {
                format!("  {}", comment("the limit in force, doubled if it was reached"))
            } else {
                "\n".to_owned()
            };
            value.map(|value| leaf(key, |name| format!("{name}: {value}{end}")))
        },
    )
}

fn record(record: Record) -> String {
    if record == Record::ALL { String::new() } else { format!("record: {}\n", json_line(&record)) }
}

pub fn left_out(mut groups: Vec<(Exclusion, Group)>) -> String {
    groups.sort_by_key(|(exclusion, group)| (*exclusion, Reverse(group.count)));
    let mut text = String::new();
    for alike in groups.chunk_by(|one, other| one.0 == other.0) {
        text += &format!("#\n{}", comment(alike[0].0.text()));
        for (_, group) in alike.iter().take(LISTED_FOR_EACH_REASON) {
            text += &comment(format_args!("{:>6}x {}", group.count, group.title()));
            text.extend(
                group
                    .remedy
                    .iter()
                    .map(|rule| comment(format_args!("        if so, add to network.allow: {rule}"))),
            );
        }
        if let Some(more @ 1..) = alike.len().checked_sub(LISTED_FOR_EACH_REASON) {
            text += &comment(format_args!("        and {more} more, which `paddock replay --json` lists"));
        }
    }
    if text.is_empty() {
        text
    } else {
        format!("\n{}{text}", comment("NOT GRANTED, though it was attempted"))
    }
}

/// A comment that lists the rules of the policy in force that the draft drops.
pub fn dropped(base: &Policy, draft: &Policy) -> String {
    let grants = |policy: &Policy| {
        let lists = PathList::ALL.iter().filter(|list| list.facts().1 == InDraft::Learned);
        let entries = |&list: &PathList| {
            policy.entries(list).into_iter().map(move |entry| format!("{}: {entry}", list.key()))
        };
        let mut rules = Vec::from_iter(lists.flat_map(entries));
        rules.extend(policy.presets.iter().map(|preset| format!("files.use: {}", preset.name())));
        rules.extend(policy.allow.iter().map(|rule| format!("network.allow: {rule}")));
        rules.extend(policy.hosts.iter().map(|rule| format!("network.allow: {}", rule.value)));
        rules.extend(
            policy.credentials.iter().map(|credential| format!("credentials: {}", credential.value.host)),
        );
        let resolvers = match &policy.resolvers {
            Resolvers::Listed(addresses) => addresses,
            Resolvers::Auto(_) => &policy.more_resolvers,
        };
        rules.extend(resolvers.iter().map(|address| format!("network.resolvers: {address}")));
        rules
    };
    let tightened = base
        .settings()
        .into_iter()
        .zip(draft.settings())
        .filter(|(old, new)| old.permissiveness > new.permissiveness);
    let tightened = tightened.filter_map(|(old, _)| Some(format!("{}: {}", old.key, old.value?)));
    let kept = grants(draft);
    let rules = Vec::from_iter(tightened.chain(grants(base).into_iter().filter(|rule| !kept.contains(rule))));
    if rules.is_empty() {
        return String::new();
    }
    let mut text = format!(
        "\n{}",
        comment("NOT KEPT from the policy in force, because it is unused, too wide, or never learned")
    );
    text.extend(rules.iter().take(2 * LISTED_FOR_EACH_REASON).map(|rule| comment(format_args!("  {rule}"))));
    if let Some(more @ 1..) = rules.len().checked_sub(2 * LISTED_FOR_EACH_REASON) {
        text += &comment(format_args!("  and {more} more"));
    }
    text
}
