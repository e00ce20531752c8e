//! Gathers a policy's paths, its presets' and the built-in ones into one list.

use std::{collections::BTreeSet, path::Path};

use agent_common::rule::{Fixed, NO_RULE, RuleId};

use super::{
    Error, Homes, PathList, PathPattern, Policy, ReadDefault, builtin,
    compiled::{Origin, Rules},
    homes::contents,
    presets::{GIT_HOOKS, Preset, STARTUP_FILES},
};

const HIDDEN: &str = "the journal, the daemon's tokens and the proxy's secrets stay outside every sandbox";

/// Of entries on one path, the later in this order wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// Unreadable, by `files.readDefault: deny`.
    Unlisted,
    Home,
    /// Refusing to read it is noise.
    Probed,
    /// Writable if the kernel finds that the rule's condition holds.
    WriteIfOwn,
    /// The folder itself may be made.
    LeadToCache,
    Read,
    DefaultSecret,
    /// Read-only, unless `Write` names it.
    Protect,
    Write,
    /// Lifts a `Protect` whose pattern starts with `**/`.
    Unprotect,
    ReadOnly,
    Secret,
    AllowRead,
    /// Readable, whatever `**/` secret matches it.
    Public,
    Socket,
}

impl Effect {
    /// Whether the directories above it must keep their names.
    pub fn protects(self) -> bool {
        matches!(self, Self::DefaultSecret | Self::Protect | Self::ReadOnly | Self::Secret)
    }
}

pub struct Entry {
    pub pattern: PathPattern,
    pub effect: Effect,
    pub rule: RuleId,
}

#[derive(Default)]
pub struct Gathered {
    pub entries: Vec<Entry>,
    /// The rule of a secret, and a program that probes for it.
    pub probes: Vec<(RuleId, &'static str)>,
}

pub fn gather(policy: &Policy, homes: &Homes, rules: &mut Rules) -> Result<Gathered, Error> {
    let mut gathered = Gathered::default();
    gathered.add(built_in(&["/dev/shm"]), Effect::WriteIfOwn, Fixed::OwnSharedMemory.id());
    gathered.add(built_in(&["/dev/termination-log"]), Effect::WriteIfOwn, Fixed::TerminationLog.id());
    gathered.add_reads(policy, homes);
    gathered.add_secrets(policy, homes, rules);
    for rule in policy.paths.iter().map(|rule| &rule.value) {
        let effect = match rule.list {
            PathList::Write => Effect::Write,
            PathList::ReadOnly => Effect::ReadOnly,
            PathList::Secret | PathList::Replaced => Effect::Secret,
            PathList::AllowRead => Effect::AllowRead,
            PathList::UnixSockets => Effect::Socket,
            PathList::Read => Effect::Read,
            PathList::Protected => Effect::Protect,
        };
        let id = if effect == Effect::Protect {
            let text = format_args!("{} is read-only, as programs outside the sandbox obey it", rule.pattern);
            rules.add_from(Origin::Protection, None, text)
        } else if rule.list == PathList::Replaced {
            let text = format_args!(
                "{} has a credential; a run reads a copy without it, until the file changes outside",
                rule.pattern
            );
            rules.add_from(Origin::Hidden, None, text)
        } else {
            rules.add(Some(rule.list.key()), &rule.pattern)
        };
        gathered.add([rule.pattern.clone()], effect, id);
    }
    policy.presets.iter().try_for_each(|&preset| gathered.add_preset(preset, policy, homes, rules))?;
    Ok(gathered)
}

impl Gathered {
    fn add(&mut self, patterns: impl IntoIterator<Item = PathPattern>, effect: Effect, rule: RuleId) {
        self.entries.extend(patterns.into_iter().map(|pattern| Entry { pattern, effect, rule }));
    }

    fn add_reads(&mut self, policy: &Policy, homes: &Homes) {
        self.add(homes.closed.iter().cloned(), Effect::Home, NO_RULE);
        self.add(in_homes(homes, contents::PROBED), Effect::Probed, NO_RULE);
        if policy.read_default == ReadDefault::Deny {
            self.add(built_in(&["/"]), Effect::Unlisted, NO_RULE);
            self.add(built_in(builtin::SYSTEM_DIRECTORIES), Effect::Read, NO_RULE);
        } else {
            let readable = in_homes(homes, contents::TOOLCHAINS).chain(homes.readable.iter().cloned());
            self.add(readable, Effect::Read, NO_RULE);
        }
    }

    fn add_secrets(&mut self, policy: &Policy, homes: &Homes, rules: &mut Rules) {
        let of_pods = pod_secrets(policy);
        let of_system = built_in(&builtin::OWN_SECRETS).chain(built_in(builtin::SYSTEM_SECRETS));
        let of_system = of_system.chain(of_pods.iter().flat_map(|path| path.parse())).map(|path| (path, ""));
        let of_homes = contents::SECRETS
            .iter()
            .flat_map(|name| in_homes(homes, std::slice::from_ref(name)).map(|path| (path, *name)));
        let linked = homes.linked_secrets.iter().map(|(path, name)| (path.clone(), name.as_str()));
        for (path, name) in of_system.chain(of_homes).chain(linked) {
            let origin = if homes.linked_secrets.contains_key(&path) { Origin::Host } else { Origin::Policy };
            let rule = rules.add_from(origin, None, format_args!("{path} is secret"));
            let programs =
                contents::PROBED_SECRETS.iter().filter(|probed| probed.0 == name).flat_map(|probed| probed.1);
            self.probes.extend(programs.map(|&program| (rule, program)));
            // Whoever lists a user's secret, or a path inside it, means it. Paddock's own stay closed.
            if !built_in(&builtin::OWN_SECRETS).any(|own| own == path) {
                let named = policy
                    .paths
                    .iter()
                    .filter(|it| it.value.list == PathList::Write && it.position.is_some());
                let named = named.map(|it| &it.value.pattern).filter(|root| path.covers(root));
                self.add(named.cloned(), Effect::AllowRead, NO_RULE);
            }
            self.add([path], Effect::DefaultSecret, rule);
        }
        if policy.listed(PathList::Secret).any(PathPattern::is_floating) {
            self.add(built_in(builtin::CERTIFICATE_STORES), Effect::Public, NO_RULE);
        }
        let hidden = BTreeSet::from_iter(policy.secret_files().chain(policy.hidden.iter().cloned()));
        self.add(hidden, Effect::Secret, rules.add_from(Origin::Hidden, None, HIDDEN));
    }

    fn add_preset(
        &mut self,
        preset: Preset,
        policy: &Policy,
        homes: &Homes,
        rules: &mut Rules,
    ) -> Result<(), Error> {
        let origin = if preset == Preset::ProtectWorkspace { Origin::Protection } else { Origin::Policy };
        let rule = rules.add_from(origin, Some(Preset::KEY), preset.name());
        self.add(in_homes(homes, preset.caches()), Effect::Write, rule);
        let leading =
            preset.caches().iter().flat_map(|cache| cache.match_indices('/').map(|(end, _)| &cache[..end]));
        self.add(in_homes(homes, &Vec::from_iter(leading)), Effect::LeadToCache, rule);
        if preset != Preset::ProtectWorkspace {
            return Ok(());
        }
        for root in policy.listed(PathList::Write) {
            for name in STARTUP_FILES {
                let path = root.join(name).map_err(|cause| {
                    policy.error(policy.position, format_args!("files.use needs {root}/{name}: {cause}"))
                })?;
                self.add([path], Effect::Protect, rule);
            }
            if root
                .components()
                .windows(2)
                .any(|pair| pair[0] == ".git" && ["hooks", "commondir"].contains(&&*pair[1]))
            {
                self.add([root.clone()], Effect::Unprotect, NO_RULE);
            }
        }
        let hooks = GIT_HOOKS.iter().flat_map(|hook| format!("**/.git/hooks/{hook}").parse());
        // This file would have git take its hooks from another folder.
        self.add(hooks.chain(built_in(&["**/.git/commondir"])), Effect::Protect, rule);
        Ok(())
    }
}

fn built_in(paths: &[&str]) -> impl Iterator<Item = PathPattern> {
    paths.iter().map(|path| path.parse().expect("a valid pattern"))
}

/// A home may lie too deep for some, and then stays closed there.
fn in_homes(homes: &Homes, names: &[&str]) -> impl Iterator<Item = PathPattern> {
    homes.patterns.iter().flat_map(move |home| names.iter().flat_map(|name| home.join(name)))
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
