//! Gathers a policy's paths, its presets' and the built-in ones into one list.

use std::{collections::BTreeSet, path::Path};

use agent_common::rule::{Fixed, RuleId};

use super::{
    Error, PathList, PathPattern, Policy, builtin,
    compiled::Rules,
    presets::{GIT_HOOKS, Preset, STARTUP_FILES},
};

pub const HIDDEN: &str = "the journal and the proxy's secrets stay outside every sandbox";

/// Of entries on one path, the later in this order wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// Writable if the kernel finds that the rule's condition holds.
    WriteIfOwn,
    /// The folder itself may be made.
    LeadToCache,
    DefaultSecret,
    Write,
    ReadOnly,
    Secret,
    AllowRead,
    Socket,
}

pub struct Entry {
    pub pattern: PathPattern,
    pub effect: Effect,
    pub rule: RuleId,
}

pub fn gather(policy: &Policy, rules: &mut Rules) -> Result<Vec<Entry>, Error> {
    let mut entries = Vec::new();
    let mut add = |path: &str, effect, rule| {
        let pattern = path
            .parse()
            .map_err(|cause| policy.error(None, format_args!("files.use needs {path}: {cause}")))?;
        entries.push(Entry { pattern, effect, rule });
        Ok(())
    };
    let homes = homes();

    add("/dev/shm", Effect::WriteIfOwn, Fixed::OwnSharedMemory.id())?;
    add("/dev/termination-log", Effect::WriteIfOwn, Fixed::TerminationLog.id())?;
    let secrets = below(&homes, builtin::SECRETS).chain(builtin::OWN_SECRETS.map(str::to_owned));
    for path in secrets.chain(pod_secrets(policy)) {
        add(&path, Effect::DefaultSecret, rules.add(None, format_args!("{path} is secret")))?;
    }
    let hidden = policy.secret_files().chain(policy.hidden.iter().cloned()).map(|file| file.to_string());
    let rule = rules.add(None, HIDDEN);
    BTreeSet::from_iter(hidden).iter().try_for_each(|path| add(path, Effect::Secret, rule))?;
    for rule in policy.paths.iter().map(|rule| &rule.value) {
        let effect = match rule.list {
            PathList::Write => Effect::Write,
            PathList::ReadOnly => Effect::ReadOnly,
            PathList::Secret => Effect::Secret,
            PathList::AllowRead => Effect::AllowRead,
            PathList::UnixSockets => Effect::Socket,
        };
        add(&rule.pattern.to_string(), effect, rules.add(Some(rule.list.key()), &rule.pattern))?;
    }
    for &preset in &policy.presets {
        let rule = rules.add(Some("files.use"), preset.name());
        below(&homes, preset.caches()).try_for_each(|cache| add(&cache, Effect::Write, rule))?;
        let leading =
            preset.caches().iter().flat_map(|cache| cache.match_indices('/').map(|(end, _)| &cache[..end]));
        below(&homes, &leading.collect::<Vec<_>>())
            .try_for_each(|folder| add(&folder, Effect::LeadToCache, rule))?;
        if preset == Preset::ProtectWorkspace {
            let roots = policy.paths.iter().filter(|rule| rule.value.list == PathList::Write);
            let roots = roots.map(|rule| rule.value.pattern.to_string()).collect();
            let hooks = GIT_HOOKS.iter().map(|hook| format!("**/.git/hooks/{hook}"));
            // This file would have git take its hooks from another folder.
            let hooks = hooks.chain(["**/.git/commondir".to_owned()]);
            below(&roots, STARTUP_FILES)
                .chain(hooks)
                .try_for_each(|path| add(&path, Effect::ReadOnly, rule))?;
        }
    }
    Ok(entries)
}

/// An `allowRead` on any name of one lifts it under all.
fn pod_secrets(policy: &Policy) -> Vec<String> {
    let is_lifted = |name: &String| {
        policy.listed(PathList::AllowRead).any(|lifted| Path::new(name).starts_with(lifted.to_string()))
    };
    let names = |(opened, real): (&str, &str)| {
        builtin::POD_SECRET_FOLDERS
            .map(|folder| [format!("{folder}/{opened}"), format!("{folder}/{real}")])
            .concat()
    };
    let secrets = builtin::POD_SECRETS.into_iter().filter(|_| !policy.pods.is_empty()).map(names);
    secrets.filter(|names| !names.iter().any(is_lifted)).flatten().collect()
}

fn below<'a>(folders: &'a BTreeSet<String>, names: &'a [&str]) -> impl Iterator<Item = String> + 'a {
    folders.iter().flat_map(move |folder| names.iter().map(move |name| format!("{folder}/{name}")))
}

/// The usual places, and where they lead on this host: some systems keep `/home` under `/var`.
fn homes() -> BTreeSet<String> {
    let real = |home: &str| {
        let (folder, rest) = home.split_at(home.find("/*").unwrap_or(home.len()));
        let real = PathPattern::literal(Path::new(folder).canonicalize().ok()?.to_str()?).ok()?;
        Some(format!("{real}{rest}"))
    };
    builtin::HOMES.into_iter().flat_map(|home| [Some(home.to_owned()), real(home)]).flatten().collect()
}
