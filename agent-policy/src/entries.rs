//! Gathers a policy's paths, those of its presets and profiles, and the built-in ones into one list.

use std::{collections::BTreeSet, path::Path};

use agent_common::rule::{Fixed, NO_RULE, RuleId};

use super::{
    AppliedProfile, Error, Homes, PathList, PathPattern, Policy, ReadDefault, builtin,
    compiled::{Origin, Rules},
    exec::ExecEntries,
    homes::contents,
    name_services,
    presets::{GIT_HOOKS, Preset, STARTUP_FILES},
    profiles,
};

const HIDDEN: &str = "the journal, the daemon's tokens and the proxy's secrets stay outside every sandbox";
const WHY: &str = "every sandbox may ask Paddock about its own refusals";
const CERTIFICATE_STORES: &str = "the CA bundles are read-only, as no `**/` secret applies in them";

/// What an entry does to a path. Among entries for the same path, the variant declared later wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// Unreadable because of `files.readDefault: deny`.
    DefaultDeny,
    Home,
    /// Tools routinely try to read it, so a refusal has the severity `noise`.
    Probed,
    /// Writable if the kernel finds that the rule's condition holds.
    WriteIfOwn,
    /// An ancestor of a preset's cache. The directory itself may be created.
    CacheAncestor,
    /// In the layer, a directory may be renamed to this path if only default secrets lie below it.
    PackageDirectory,
    Read,
    DefaultSecret,
    /// Read-only, unless `Write` names it.
    Protect,
    Write,
    /// Overrides a `Protect` whose pattern starts with `**/`.
    Unprotect,
    ReadOnly,
    Secret,
    AllowRead,
    /// Readable even if a `**/` secret matches it.
    Public,
    /// A socket that is refused quietly, unless `Socket` covers it.
    NameService,
    Socket,
    /// This effect and the next are only for the automaton of `agent_common::exec`.
    ExecAllow,
    /// Sets one of `Node`'s flags, for good.
    Flag(u8),
}

impl Effect {
    fn of(list: PathList) -> Self {
        match list {
            PathList::Write => Self::Write,
            PathList::ReadOnly => Self::ReadOnly,
            PathList::Secret | PathList::Replaced => Self::Secret,
            PathList::AllowRead => Self::AllowRead,
            PathList::UnixSockets => Self::Socket,
            PathList::Read => Self::Read,
            PathList::Protected => Self::Protect,
        }
    }

    /// Whether the path's ancestors must be protected from renaming.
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
    /// Pairs of a rule and a program that routinely tries to open its secret, or to create its protected file.
    pub probes: Vec<(RuleId, &'static str)>,
    /// The rules that protect hooks and start-up files.
    pub protections: Vec<RuleId>,
    pub exec: ExecEntries,
}

pub fn gather(policy: &Policy, homes: &Homes, rules: &mut Rules) -> Result<Gathered, Error> {
    let mut gathered = Gathered::default();
    gathered.add(built_in(&["/dev/shm"]), Effect::WriteIfOwn, Fixed::OwnSharedMemory.id());
    gathered.add(built_in(&["/dev/termination-log"]), Effect::WriteIfOwn, Fixed::TerminationLog.id());
    let own_sockets = [agent_sys::WHY_SOCKET.to_owned(), format!("{}/*/why.sock", agent_sys::TRUST_DIR)];
    gathered.add(own_sockets.iter().flat_map(|path| path.parse()), Effect::Socket, rules.add(None, WHY));
    for (path, rule) in name_services::sockets(policy) {
        gathered.add(built_in(&[path]), Effect::NameService, rule.id());
    }
    gathered.add_reads(policy, homes);
    gathered.add_secrets(policy, homes, rules);
    for rule in policy.paths.iter().map(|rule| &rule.value) {
        let effect = Effect::of(rule.list);
        let id = if effect == Effect::Protect {
            let text = format_args!(
                "{} is read-only, as programs outside the sandbox execute or load it",
                rule.pattern
            );
            gathered.protection(rules.add_from(Origin::Protection, None, text))
        } else if rule.list == PathList::Replaced {
            let text = format_args!(
                "{} has a credential; a run reads a copy without it, until the file changes outside",
                rule.pattern
            );
            rules.add_from(Origin::Hidden, None, text)
        } else if let Some(profile) = policy.profiles.iter().find(|profile| profile.has_added(rule)) {
            rules.add(Some(profiles::KEY), &profile.name)
        } else {
            rules.add(Some(rule.list.key()), &rule.pattern)
        };
        // Claude Code's own sandbox tries to create this file, and otherwise leaves that to bubblewrap.
        if effect == Effect::Protect
            && rule.pattern.components().last().is_some_and(|it| it == "config.worktree")
        {
            gathered.probes.push((id, "claude"));
        }
        gathered.add([rule.pattern.clone()], effect, id);
    }
    policy.presets.iter().try_for_each(|&preset| gathered.add_preset(preset, policy, homes, rules))?;
    policy.profiles.iter().for_each(|profile| gathered.add_profile(profile, policy, homes, rules));
    gathered.exec = policy.exec_entries(rules);
    gathered.entries.append(&mut gathered.exec.protections);
    Ok(gathered)
}

impl Gathered {
    fn add(&mut self, patterns: impl IntoIterator<Item = PathPattern>, effect: Effect, rule: RuleId) {
        self.entries.extend(patterns.into_iter().map(|pattern| Entry { pattern, effect, rule }));
    }

    fn protection(&mut self, rule: RuleId) -> RuleId {
        self.protections.push(rule);
        rule
    }

    /// Makes paths in each home writable, and lets the directories above them be created.
    fn add_writable(&mut self, homes: &Homes, names: &[String], rule: RuleId) {
        self.add(in_homes(homes, names), Effect::Write, rule);
        let leading = names.iter().flat_map(|name| name.match_indices('/').map(|(end, _)| &name[..end]));
        self.add(in_homes(homes, &Vec::from_iter(leading)), Effect::CacheAncestor, rule);
    }

    fn add_profile(&mut self, profile: &AppliedProfile, policy: &Policy, homes: &Homes, rules: &mut Rules) {
        let rule = rules.add(Some(profiles::KEY), &profile.name);
        self.add_writable(homes, policy.state_in_homes(profile), rule);
        for (list, name) in &profile.home_paths {
            match (list, std::slice::from_ref(name)) {
                (PathList::Write, names) => self.add_writable(homes, names, rule),
                (&list, names) => self.add(in_homes(homes, names), Effect::of(list), rule),
            }
        }
    }

    fn add_reads(&mut self, policy: &Policy, homes: &Homes) {
        self.add(homes.closed.iter().cloned(), Effect::Home, NO_RULE);
        self.add(in_homes(homes, contents::PROBED), Effect::Probed, NO_RULE);
        if policy.read_default == ReadDefault::Deny {
            self.add(built_in(&["/"]), Effect::DefaultDeny, NO_RULE);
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
        // An agent keeps its login among its state.
        let state = Vec::from_iter(policy.profiles.iter().flat_map(|profile| policy.state_in_homes(profile)));
        let uses_ssh = policy.uses_ssh_without_grants.unwrap_or_else(|| policy.uses_ssh());
        if uses_ssh {
            self.add(in_homes(homes, contents::PUBLIC_SSH_FILES), Effect::AllowRead, NO_RULE);
        }
        let of_homes = contents::SECRETS
            .iter()
            .filter(|name| !state.iter().any(|entry| Path::new(name).starts_with(entry)))
            .flat_map(|name| in_homes(homes, std::slice::from_ref(name)).map(|path| (path, *name)));
        let linked = homes.linked_secrets.iter().map(|(path, name)| (path.clone(), name.as_str()));
        for (path, name) in of_system.chain(of_homes).chain(linked) {
            let origin = if homes.linked_secrets.contains_key(&path) { Origin::Host } else { Origin::Policy };
            let rule = if policy.has_writable_layer()
                && built_in(&builtin::PASSWORD_FILES).any(|file| file == path)
            {
                Fixed::PasswordFile.id()
            } else {
                rules.add_from(origin, None, format_args!("{path} is secret"))
            };
            let programs =
                contents::PROBED_SECRETS.iter().filter(|probed| probed.0 == name).flat_map(|probed| probed.1);
            let programs = programs.chain((uses_ssh && name == ".ssh").then_some(&"ssh"));
            self.probes.extend(programs.map(|&program| (rule, program)));
            // A `write` entry at or below a user's secret is deliberate, and overrides it. Paddock's own secrets stay closed.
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
            // Packages write the system's stores, so in a layer they are exempt only if TLS would fail otherwise.
            let is_needed = !policy.has_writable_layer() || policy.secret_matching_bundles().is_some();
            let of_system = if is_needed { builtin::CERTIFICATE_STORES } else { &[] };
            let stores = [of_system, &[agent_sys::TRUST_DIR]].concat();
            self.add(built_in(&stores), Effect::Public, NO_RULE);
            // Otherwise a directory that holds a secret could be moved into one.
            if policy.has_writable_layer() {
                let rule = rules.add_from(Origin::Protection, None, CERTIFICATE_STORES);
                self.add(built_in(&stores), Effect::Protect, rule);
            }
        }
        if policy.has_writable_layer() {
            self.add(
                built_in(&[builtin::HOST_KEYS_DIRECTORY]),
                Effect::PackageDirectory,
                Fixed::AboveHostKeys.id(),
            );
        }
        if !policy.granted_secrets.is_empty() {
            let rule = rules.add(None, "a grant opens no secret");
            self.add(policy.granted_secrets.iter().cloned(), Effect::DefaultSecret, rule);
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
        self.add_writable(homes, preset.caches(), rule);
        if preset != Preset::ProtectWorkspace {
            return Ok(());
        }
        self.protection(rule);
        for root in policy.listed(PathList::Write) {
            for name in STARTUP_FILES {
                let path = root.join(name).map_err(|cause| {
                    policy.error(policy.position, format_args!("files.use needs {root}/{name}: {cause}"))
                })?;
                self.add([path], Effect::Protect, rule);
            }
            if is_in_git_hooks(root) {
                self.add([root.clone()], Effect::Unprotect, NO_RULE);
            }
        }
        let hooks = GIT_HOOKS.iter().flat_map(|hook| format!("**/.git/hooks/{hook}").parse());
        // `commondir` would make git take its hooks from another directory.
        self.add(hooks.chain(built_in(&["**/.git/commondir"])), Effect::Protect, rule);
        Ok(())
    }
}

/// Whether a write root at this path lifts the protection that `protect-workspace` gives to git's hooks.
pub fn is_in_git_hooks(root: &PathPattern) -> bool {
    root.components().windows(2).any(|pair| pair[0] == ".git" && ["hooks", "commondir"].contains(&&*pair[1]))
}

fn built_in(paths: &[&str]) -> impl Iterator<Item = PathPattern> {
    paths.iter().map(|path| path.parse().expect("a valid pattern"))
}

/// Joins each name to each home. A path that would be too deep is skipped, so it stays closed in that home.
fn in_homes(homes: &Homes, names: &[impl AsRef<str>]) -> impl Iterator<Item = PathPattern> {
    homes.patterns.iter().flat_map(move |home| names.iter().flat_map(|name| home.join(name.as_ref())))
}

/// The paths of a pod's credentials. An `allowRead` for any one path of a credential makes all of its paths readable.
fn pod_secrets(policy: &Policy) -> Vec<String> {
    let is_read_allowed = |name: &String| {
        policy.listed(PathList::AllowRead).any(|lifted| Path::new(name).starts_with(lifted.to_string()))
    };
    let names = |(opened, real): (&str, &str)| {
        builtin::POD_SECRET_DIRECTORIES
            .map(|directory| [format!("{directory}/{opened}"), format!("{directory}/{real}")])
            .concat()
    };
    let secrets = builtin::POD_SECRETS.into_iter().filter(|_| !policy.pods.is_empty()).map(names);
    secrets.filter(|names| !names.iter().any(is_read_allowed)).flatten().collect()
}
