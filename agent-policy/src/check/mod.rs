//! Validates a parsed document and turns it into a policy, or reports the position of the error.

mod credentials;
mod forensics;
mod network;
mod pods;
mod profile;
mod secret_source;

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use agent_api::{Mode, Modes};
use agent_common::limits;
use serde_saphyr::Spanned;

pub use self::{network::ONLY_UNDER_DENY, profile::profile};
use super::{
    ContainerMatch, Error, Exec, HostPattern, Located, PathList, PathPattern, PathRule, Policy, Position,
    Process, Programs, WantedProfiles, add_new,
    schema::{self, Document, List, Number, Restriction, Text},
};

pub struct Invalid(Position, String);

fn position<T>(value: &Spanned<T>) -> Position {
    Position { line: value.defined.line(), column: value.defined.column() }
}

fn located<T, U>(value: T, written: &Spanned<U>) -> Located<T> {
    Located { value, position: Some(position(written)) }
}

pub fn invalid<T, U>(value: &Spanned<T>, cause: impl Display) -> Result<U, Invalid> {
    Err(Invalid(position(value), cause.to_string()))
}

fn parsed<T: FromStr<Err: Display>>(text: &Text) -> Result<T, Invalid> {
    text.value.parse().or_else(|cause| invalid(text, format_args!("`{}`: {cause}", text.value)))
}

/// Parses a host pattern. A trailing slash is ignored, since a browser's address bar adds one.
fn host_pattern(text: &Text) -> Result<HostPattern, Invalid> {
    let name = text.value.strip_suffix('/').unwrap_or(&text.value);
    name.parse().or_else(|cause| invalid(text, format_args!("`{}`: {cause}", text.value)))
}

pub fn items<T>(
    list: &Restriction,
    key: &str,
    item: impl Fn(&Text) -> Result<T, Invalid>,
) -> Result<Vec<T>, Invalid> {
    match list {
        None => Ok(Vec::new()),
        Some(list) if list.value.as_ref().is_none_or(Vec::is_empty) => {
            invalid(list, format_args!("an empty list matches nothing; fill `{key}`, or leave it out"))
        }
        Some(list) => list.value.iter().flatten().map(item).collect(),
    }
}

/// Parses an entry of `process.exec` or of `programs`.
pub fn program_pattern(text: &Text) -> Result<Located<PathPattern>, Invalid> {
    if text.value.starts_with("**/") || !text.value.contains('/') {
        let cause = "a name says nothing about a program, as a copy can have any; write the full path, as in /usr/bin/curl";
        return invalid(text, format_args!("`{}`: {cause}", text.value));
    }
    Ok(located(parsed(text)?, text))
}

fn programs(list: &Restriction) -> Result<Programs, Invalid> {
    items(list, "programs", |text| Ok(program_pattern(text)?.value)).map(Programs)
}

fn check_version(version: &Text) -> Result<(), Invalid> {
    if version.value == "1" {
        return Ok(());
    }
    invalid(version, format_args!("version `{}` is unknown; this Paddock reads version 1", version.value))
}

fn policy_name(name: &Text) -> Result<&str, Invalid> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if !(1..=limits::POLICY_NAME_BYTES).contains(&name.value.len()) || !name.value.chars().all(is_plain) {
        return invalid(name, "a policy name must be 1 to 63 letters, digits, `-`, `_` or `.`");
    }
    Ok(&name.value)
}

pub fn policy(document: Document, source: &str) -> Result<Policy, Error> {
    build(document, source).map_err(|Invalid(position, cause)| Error::new(source, Some(position), cause))
}

fn build(document: Document, source: &str) -> Result<Policy, Invalid> {
    let Document {
        version,
        name,
        priority,
        mode,
        matches,
        hand_over_to,
        profiles,
        files,
        network,
        credentials,
        process,
        ask,
        record,
        respond,
        _schema,
    } = document;
    check_version(&version)?;
    let (files, network, mut process) =
        (files.unwrap_or_default(), network.unwrap_or_default(), process.unwrap_or_default());
    let mode_of = |section: Option<Mode>| section.or(mode).unwrap_or(Mode::Enforce);

    let mut policy = Policy::named(policy_name(&name)?, source);
    policy.position = Some(position(&name));
    if let Some(priority) = &priority {
        policy.priority = match &priority.value {
            Number::Plain(number) => *number,
            Number::Quoted(text) => {
                text.parse().or_else(|_| invalid(priority, "`priority` must be a whole number"))?
            }
        };
    }
    policy.modes =
        Modes { files: mode_of(files.mode), network: mode_of(network.mode), process: mode_of(process.mode) };
    add_matches(&mut policy, matches)?;
    pods::add_hand_over_to(&mut policy, hand_over_to)?;
    add_files(&mut policy, files)?;
    network::add(&mut policy, network)?;
    credentials.iter().flatten().try_for_each(|entry| credentials::add(&mut policy, entry))?;
    policy.wanted_profiles = WantedProfiles {
        names: profiles.iter().flatten().map(|name| located(name.value.clone(), name)).collect(),
        sets_ptrace: process.ptrace.is_some(),
        sets_mount: process.mount.is_some(),
    };
    policy.exec = Exec::check(process.exec.take().unwrap_or_default())?;
    add_new(&mut policy.ask, &ask.unwrap_or_default());
    policy.process = Process::check(process)?;
    policy.record = forensics::record(record)?;
    respond.iter().flatten().try_for_each(|entry| forensics::add_response(&mut policy, entry))?;
    Ok(policy)
}

fn add_matches(policy: &mut Policy, matches: List<Spanned<schema::Match>>) -> Result<(), Invalid> {
    for entry in matches.unwrap_or_default() {
        match (&entry.value.cgroup, &entry.value.container, &entry.value.pod) {
            (Some(cgroup), None, None) => policy.selectors.push(located(parsed(cgroup)?, cgroup)),
            (None, Some(container), None) => {
                policy.containers.push(located(container_match(container)?, container))
            }
            (None, None, Some(pod)) => policy.pods.push(located(pods::pod_match(pod)?, pod)),
            (None, None, None) => return invalid(&entry, "a match needs `cgroup`, `container` or `pod`"),
            _ => {
                return invalid(
                    &entry,
                    "a match takes only one of `cgroup`, `container` and `pod`; list a separate match for each",
                );
            }
        }
    }
    Ok(())
}

fn container_match(entry: &Spanned<Option<schema::Container>>) -> Result<ContainerMatch, Invalid> {
    let nothing = schema::Container::default();
    let schema::Container { name, image, labels } = entry.value.as_ref().unwrap_or(&nothing);
    // Docker prints a slash before a name.
    let pattern = |text: &Option<Text>| match text {
        Some(text) if text.value.trim_start_matches('/').is_empty() => invalid(text, "the pattern is empty"),
        text => Ok(text.as_ref().map(|text| text.value.trim_start_matches('/').to_owned())),
    };
    let mut wanted = ContainerMatch { name: pattern(name)?, image: pattern(image)?, labels: BTreeMap::new() };
    if let Some(labels) = labels {
        for (key, value) in labels.value.iter().flatten() {
            // An engine's events use these keys for the container's own name and image.
            if ["name", "image"].contains(&key.as_str()) {
                return invalid(
                    value,
                    format_args!(
                        "a label called `{key}` is not visible before the container starts; use another label"
                    ),
                );
            }
            wanted.labels.insert(key.clone(), value.value.clone());
        }
        if wanted.labels.is_empty() {
            return invalid(labels, "`labels` lists no label");
        }
    }
    if wanted == ContainerMatch::default() {
        return invalid(entry, "`container` needs `name`, `image` or `labels`; `name: \"*\"` matches all");
    }
    Ok(wanted)
}

fn add_files(policy: &mut Policy, files: schema::Files) -> Result<(), Invalid> {
    policy.read_default = files.read_default.unwrap_or_default();
    policy.container_layer = files.container_layer.unwrap_or_default();
    let lists = [
        (PathList::Read, files.read),
        (PathList::Write, files.write),
        (PathList::ReadOnly, files.read_only),
        (PathList::Secret, files.secret),
        (PathList::AllowRead, files.allow_read),
    ];
    for preset in files.presets.unwrap_or_default() {
        if !policy.presets.contains(&preset) {
            policy.presets.push(preset);
        }
    }
    lists.into_iter().try_for_each(|(list, texts)| {
        texts.iter().flatten().try_for_each(|text| add_path(policy, list, text))
    })
}

fn add_path(policy: &mut Policy, list: PathList, text: &Text) -> Result<(), Invalid> {
    if policy.paths.len() + policy.abstract_names.len() == limits::PATHS {
        return invalid(text, format_args!("a policy takes at most {} paths", limits::PATHS));
    }
    if let Some(name) = text.value.strip_prefix('@').filter(|_| list == PathList::UnixSockets) {
        if !(1..=limits::ABSTRACT_NAME_BYTES).contains(&name.len()) || name.contains('*') {
            return invalid(
                text,
                format_args!(
                    "an abstract socket name must have 1 to {} bytes and no `*`",
                    limits::ABSTRACT_NAME_BYTES
                ),
            );
        }
        policy.abstract_names.push(name.to_owned());
        return Ok(());
    }
    let pattern: PathPattern = parsed(text)?;
    if pattern.is_floating() && !matches!(list, PathList::ReadOnly | PathList::Secret) {
        return invalid(
            text,
            format_args!("`**/` would allow that name in every directory; {} needs a full path", list.key()),
        );
    }
    policy.paths.push(located(PathRule { list, pattern }, text));
    Ok(())
}
