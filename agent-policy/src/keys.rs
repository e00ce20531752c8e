//! How reports, `learn` and `replay` treat each key of a policy. They keep no lists of their own, and the patterns here
//! name every field of [`Policy`], so a new key does not compile until it is handled.

use agent_common::{files::Access, table};
use serde::{Deserialize, Serialize};

use super::{
    ContainerLayer, Lookups, NetworkDefault, PathTrie, Policy, Preset, ReadDefault, Resolvers, exec,
    setting::{Setting, word},
};

/// What `learn` does with the entries of the policy in force.
#[derive(Clone, Copy, PartialEq)]
pub enum InDraft {
    Kept,
    /// The draft grants what was used, and lists the entries that it drops.
    Learned,
    /// The draft adds the entries that it needs, and drops the others without mention.
    AsNeeded,
}

table! {
    /// The lists of paths, each with its key.
    #[derive(Serialize, Deserialize)]
    PathList, facts: (&'static str, InDraft) {
        Read => ("files.read", InDraft::AsNeeded),
        Write => ("files.write", InDraft::Learned),
        ReadOnly => ("files.readOnly", InDraft::Kept),
        Secret => ("files.secret", InDraft::Kept),
        AllowRead => ("files.allowRead", InDraft::Learned),
        UnixSockets => ("network.unixSockets", InDraft::Learned),
        /// Read-only, unless `write` names it or a path below it. `run` adds these, and no policy file can.
        Protected => ("built-in", InDraft::AsNeeded),
        /// Secret, while `run` presents a copy without credentials in its place.
        Replaced => ("built-in", InDraft::AsNeeded),
    }
}

impl PathList {
    pub fn key(self) -> &'static str {
        self.facts().0
    }
}

fn texts(entries: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    entries.into_iter().map(|entry| entry.to_string()).collect()
}

impl Policy {
    pub(super) fn settings(&self) -> Vec<Setting> {
        let Self { read_default, container_layer, default, lookups, process, .. } = *self;
        let mut settings = vec![
            Setting::switch("files.readDefault", read_default, read_default == ReadDefault::Allow),
            Setting::switch(ContainerLayer::KEY, container_layer, !container_layer.is_listed()),
            Setting::switch("network.default", default, default == NetworkDefault::Public),
            Setting::switch("network.lookups", lookups, lookups == Lookups::Any),
        ];
        settings.extend(process.settings());
        settings.push(self.exec.setting());
        settings
    }

    pub(super) fn setting(&self, key: &str) -> Option<Setting> {
        self.settings().into_iter().find(|setting| setting.key == key)
    }

    /// The entries of a list, as they are written in a policy file.
    pub(super) fn entries(&self, list: PathList) -> Vec<String> {
        let names = self
            .abstract_names
            .iter()
            .filter(|_| list == PathList::UnixSockets)
            .map(|name| format!("@{name}"));
        self.listed(list).map(ToString::to_string).chain(names).collect()
    }

    /// Each key with its entries, formatted for display.
    pub fn keys(&self) -> Vec<(&'static str, Vec<String>)> {
        #[rustfmt::skip]
        let Self {
            source, modes, selectors, containers, pods, presets, read_default, default, allow, hosts, deny, denied_hosts,
            resolvers, more_resolvers, search, lookups, credentials, record, respond, container_layer, profiles, quiet,
            registries, allow_for_programs, exec, ask,
            // Covered by `entries`.
            paths: _, abstract_names: _,
            // Covered by `settings`.
            process: _,
            // These neither allow nor refuse anything, or cannot be set in a policy file.
            name: _, position: _, priority: _, hand_over_to: _, homes: _, hidden: _, cluster_networks: _, namespaces: _,
            is_of_run: _, file_of_run: _, labels: _, wanted_profiles: _, running: _, granted: _,
            granted_secrets: _, uses_ssh_without_grants: _, was_writable: _,
        } = self;
        let lists = |section| {
            let lists = PathList::ALL.iter().filter(move |list| list.key().starts_with(section));
            Vec::from_iter(lists.map(|&list| (list.key(), self.entries(list))))
        };
        let modes = [("files", modes.files), ("network", modes.network), ("process", modes.process)];
        let matches = selectors.iter().map(|it| format!("cgroup: {}", it.value));
        let matches = matches.chain(containers.iter().map(|it| format!("container: {}", it.value)));
        let resolvers = match resolvers {
            Resolvers::Auto(_) => [texts(["auto"]), texts(more_resolvers)].concat(),
            Resolvers::Listed(addresses) => texts(addresses),
        };
        let is_shown = |it: &Setting| it.key != exec.setting().key || !exec.is_unset();
        let of_process = |it: Setting| Some(format!("{}: {}", it.key.strip_prefix("process.")?, it.value?));
        let recorded = [
            ("processes", record.processes),
            ("arguments", record.arguments),
            ("files", record.files),
            ("network", record.network),
        ];
        [
            vec![
                ("source", texts([source])),
                ("mode", texts(modes.map(|(section, mode)| format!("{section}: {}", word(mode))))),
                ("match", texts(matches.chain(pods.iter().map(|it| it.value.to_string())))),
                ("profiles", texts(profiles.iter().map(|profile| &profile.name))),
                ("presets", texts(presets.iter().map(word))),
                ("files.readDefault", texts((*read_default == ReadDefault::Deny).then_some("deny"))),
                (ContainerLayer::KEY, texts((!container_layer.is_listed()).then(|| word(container_layer)))),
            ],
            lists("files."),
            vec![
                ("network.default", texts([word(default)])),
                (
                    "network.allow",
                    [
                        texts(allow),
                        texts(allow_for_programs.iter().map(|it| &it.value)),
                        texts(hosts.iter().map(|it| &it.value)),
                    ]
                    .concat(),
                ),
                ("network.deny", [texts(deny), texts(denied_hosts)].concat()),
                ("network.quiet", texts(quiet)),
                ("network.registries", texts(registries.values().flat_map(|urls| &urls.value))),
                ("network.resolvers", resolvers),
                ("network.search", texts(search)),
                ("network.lookups", texts([word(lookups)])),
            ],
            lists("network."),
            vec![
                (
                    "credentials",
                    texts(credentials.iter().map(|it| {
                        format!("{} from {}{}", it.value.host, it.value.source, it.value.programs)
                    })),
                ),
                ("process", texts(self.settings().into_iter().filter(is_shown).filter_map(of_process))),
            ],
            exec.lists().into(),
            vec![
                ("ask", texts(ask.iter().map(word))),
                ("record", texts(recorded.map(|(part, is_on)| format!("{part}: {is_on}")))),
                ("respond", texts(respond)),
            ],
        ]
        .concat()
    }

    /// A copy in enforce mode with everything that grants access removed. A draft starts from this.
    pub(super) fn protections(&self) -> Self {
        #[rustfmt::skip]
        let Self {
            name, priority, selectors, containers, pods, hand_over_to, cluster_networks, mut paths, read_default, deny,
            denied_hosts, process, record, respond, quiet, profiles, exec, ask,
            // These are reset to their safe defaults.
            modes: _, presets: _, abstract_names: _, default: _, allow: _, hosts: _, resolvers: _, search: _, lookups: _,
            more_resolvers: _, credentials: _, container_layer: _, registries: _, allow_for_programs: _,
            // These cannot be set in a policy file.
            source: _, position: _, homes: _, hidden: _, namespaces: _, is_of_run: _, labels: _,
            file_of_run: _, wanted_profiles: _, running: _, granted: _,
            granted_secrets: _, uses_ssh_without_grants: _, was_writable: _,
        } = self.clone();
        paths.retain(|rule| rule.value.list.facts().1 == InDraft::Kept);
        paths.retain(|rule| !profiles.iter().any(|profile| profile.has_added(&rule.value)));
        Self {
            priority,
            selectors,
            containers,
            pods,
            hand_over_to,
            cluster_networks,
            paths,
            read_default,
            deny,
            denied_hosts,
            quiet,
            process: process.limits_only(),
            // The libraries that a program loads are not recorded, so no entry of `allow` is known to be unused.
            exec,
            ask,
            record,
            respond,
            presets: vec![Preset::ProtectWorkspace],
            ..Self::named(&name, "the draft")
        }
    }

    /// Describes where this policy is stricter than one of the `earlier` ones about operations that are not recorded
    /// when allowed. `replay` cannot evaluate those changes.
    pub(super) fn blind_spots(&self, earlier: &[Self]) -> Vec<&'static str> {
        let lacks = |one: &Self, other: &Self, list| {
            let own = one.entries(list);
            other.entries(list).iter().any(|entry| !own.contains(entry))
        };
        let any = |is_more_permissive: &dyn Fn(&Self) -> bool| earlier.iter().any(is_more_permissive);
        let of_lists = [
            any(&|old| lacks(old, self, PathList::Secret) || lacks(self, old, PathList::AllowRead))
                .then_some("makes more files secret, but allowed reads"),
            any(&|old| self.closes_reads(old))
                .then_some("makes readable files unreadable, but allowed reads"),
            any(&|old| lacks(self, old, PathList::UnixSockets))
                .then_some("lists fewer Unix sockets, but allowed connections to Unix sockets"),
        ];
        let of_settings = self.settings().into_iter().map(|own| {
            own.blind_spot.filter(|_| {
                any(&|old| old.setting(own.key).is_some_and(|old| old.permissiveness > own.permissiveness))
            })
        });
        let of_exec = any(&|old| self.exec.is_stricter_than(&old.exec)).then_some(exec::BLIND_SPOT);
        let of_execs = any(&|old| !self.exec.is_unset() && old.exec.is_unset() && !old.record.processes)
            .then_some("has rules on programs, but with `record.processes` off, allowed execs");
        let mut spots =
            Vec::from_iter(of_lists.into_iter().chain(of_settings).chain([of_exec, of_execs]).flatten());
        spots.dedup();
        spots
    }

    fn closes_reads(&self, old: &Self) -> bool {
        let Ok(names) = PathTrie::of(self) else { return false };
        let mut roots = old.listed(PathList::Read).chain(old.listed(PathList::Write));
        let closes_layer = old.has_writable_layer() && !self.has_writable_layer();
        (self.read_default == ReadDefault::Deny && (old.read_default == ReadDefault::Allow || closes_layer))
            || roots.any(|root| !names.verdict(root.to_string().as_ref(), Access::Read).allows())
    }
}
