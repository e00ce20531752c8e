//! `programs`, which narrows a network rule or a credential to certain executables and their children.
//!
//! A policy is compiled once for a process that runs none of them, and once more for each. Only the network tables
//! differ. See `agent_common::programs`.

use std::{collections::BTreeSet, fmt, fs::File, io::Read, path::Path, sync::Arc};

use agent_api::json_line;
use agent_common::{
    files::Node,
    limits,
    programs::{IS_GIT, ProgramId, ProgramTags},
    rule::{Fixed, NO_RULE, Verdict},
    violation::Kind,
};
use agent_sys::{Sha256, lock};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    AddressRule, Compiled, Error, HostRule, Located, PathPattern, Policy, PortRange, Position, Protocol,
    Question, Refused, SOME_PUBLIC_ADDRESS,
    entries::{Effect, Entry},
    pattern::{WILDCARD, component_matches},
};

/// Where git keeps its helpers, below the prefix that it is installed in.
const GIT_HELPERS: [&str; 3] = ["lib/git-core", "libexec/git", "libexec/git-core"];
const SSH: &str = "/usr/bin/ssh";
/// How many combinations of programs the proxy keeps compiled for one policy.
const CACHED_COMBINATIONS: usize = 32;

pub(crate) const OTHER_PROGRAM: Verdict = Verdict::refuse(Kind::Unlisted, Fixed::OtherProgram.id());

/// The value of a `programs` key. Empty means every program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Programs(pub Vec<PathPattern>);

impl Programs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Formats it as one more key of a rule, or as nothing.
impl fmt::Display for Programs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = Vec::from_iter(self.0.iter().map(json_line));
        if entries.is_empty() { Ok(()) } else { write!(f, ", programs: [{}]", entries.join(", ")) }
    }
}

/// An address rule of `network.allow` that has `programs`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramAddressRule {
    pub rule: AddressRule,
    pub programs: Programs,
}

impl fmt::Display for ProgramAddressRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} }}", self.rule.to_string().trim_end_matches(" }"), self.programs)
    }
}

fn is_git(program: &PathPattern) -> bool {
    let names = program.components();
    names.last().is_some_and(|name| name != WILDCARD && component_matches(name, "git"))
        || names.iter().any(|name| name == "git-core")
}

pub(crate) fn id_of(program: &PathPattern) -> ProgramId {
    let [hash, ..]: [u32; 8] = zerocopy::transmute!(Sha256::digest(program.to_string()));
    (hash | 2) & !IS_GIT | if is_git(program) { IS_GIT } else { 0 }
}

impl Policy {
    fn program_lists(&self) -> impl Iterator<Item = (&Programs, Option<Position>)> {
        let of_addresses = self.allow_for_programs.iter().map(|it| (&it.value.programs, it.position));
        let of_hosts = self.hosts.iter().map(|it| (&it.value.programs, it.position));
        of_addresses
            .chain(of_hosts)
            .chain(self.credentials.iter().map(|it| (&it.value.programs, it.position)))
    }

    /// The distinct entries of all its `programs` lists.
    pub fn programs(&self) -> BTreeSet<&PathPattern> {
        self.program_lists().flat_map(|(list, _)| &list.0).collect()
    }

    /// Whether a rule with these `programs` applies to the process that this copy of the policy is for.
    pub(crate) fn admits(&self, programs: &Programs) -> bool {
        let is_running = |entry: &PathPattern| self.running.iter().any(|running| entry.covers(running));
        programs.is_empty() || programs.0.iter().any(is_running)
    }

    /// The entries of the automaton of `agent_common::exec` that number the programs, and that mark git's helpers.
    pub(crate) fn program_entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (number, pattern) in (1..).zip(self.programs()) {
            entries.push(Entry { pattern: pattern.clone(), effect: Effect::Socket, rule: number });
            if is_git(pattern) {
                let prefix = pattern
                    .components()
                    .iter()
                    .take_while(|name| !["bin", "lib", "libexec"].contains(&name.as_str()));
                let prefix = String::from_iter(prefix.map(|name| format!("/{name}")));
                let helpers = GIT_HELPERS.map(|helpers| format!("{prefix}/{helpers}"));
                let mut add = |path: &str, effect, rule| {
                    entries.extend(path.parse().map(|pattern| Entry { pattern, effect, rule }));
                };
                add(SSH, Effect::Flag(Node::GIT_HELPER), NO_RULE);
                for directory in &helpers {
                    add(directory, Effect::Flag(Node::GIT_HELPER), NO_RULE);
                    // git's own scripts, such as that of `git submodule`, run this copy of it.
                    add(&format!("{directory}/git"), Effect::Socket, number);
                }
            }
        }
        entries
    }

    pub(crate) fn check_program_count(&self) -> Result<(), Error> {
        let mut seen = BTreeSet::new();
        let mut lists = Vec::from_iter(self.program_lists());
        lists.sort_by_key(|(_, position)| position.map(|at| (at.line, at.column)));
        for (list, position) in lists {
            seen.extend(&list.0);
            if seen.len() > limits::PROGRAMS {
                let cause =
                    format!("a policy takes at most {} different entries in `programs`", limits::PROGRAMS);
                return Err(self.error(position, cause));
            }
        }
        Ok(())
    }

    /// Each entry of `programs`, with the position of its rule.
    pub(crate) fn located_programs(&self) -> impl Iterator<Item = Located<&PathPattern>> {
        self.program_lists()
            .flat_map(|(list, position)| list.0.iter().map(move |value| Located { value, position }))
    }

    fn is_script(&self, program: &PathPattern) -> bool {
        let mut start = [0; 2];
        self.file_on_host(program).is_some_and(|file| file.is_file())
            && File::open(program.to_string()).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == *b"#!"
    }
}

impl Compiled {
    /// The policy for a process with these tags.
    pub fn for_tags(self: &Arc<Self>, tags: ProgramTags) -> Arc<Self> {
        let is_tagged =
            |it: &&Arc<Self>| it.policy.running.iter().any(|program| tags.ids.contains(&id_of(program)));
        match &Vec::from_iter(self.for_programs.iter().filter(is_tagged))[..] {
            [] => Arc::clone(self),
            [only] => Arc::clone(only),
            several => {
                let running = Vec::from_iter(several.iter().flat_map(|it| it.policy.running.clone()));
                let mut cache = lock(&self.for_combinations);
                if let Some(known) = cache.iter().find(|it| it.policy.running == running) {
                    return Arc::clone(known);
                }
                // The tables may be too large for all of them together.
                let Ok(combined) = self.with_running(running).map(Arc::new) else {
                    return Arc::clone(several[0]);
                };
                cache.truncate(CACHED_COMBINATIONS - 1);
                cache.insert(0, Arc::clone(&combined));
                combined
            }
        }
    }

    /// The tags of a process that has executed these files, one after the other, from outside a container's layer.
    pub fn tags_after(&self, files: &[impl AsRef<Path>]) -> ProgramTags {
        let (mut tags, programs) = (ProgramTags::NONE, Vec::from_iter(self.policy.programs()));
        for file in files.iter().map(AsRef::as_ref) {
            match self.path_trie.exec_state(file).filter(|_| !self.could_write(file, false)) {
                None => tags = ProgramTags::NONE,
                Some(at) => {
                    if at.flags & Node::GIT_HELPER == 0 {
                        tags.remove_git();
                    }
                    let listed = usize::from(at.program_number()).checked_sub(1).map(|index| programs[index]);
                    listed.into_iter().for_each(|program| tags.add(id_of(program)));
                }
            }
        }
        tags
    }

    /// Changes the rule of a refusal if a listed program could have reached the destination. The kernel cannot tell, as
    /// the tables that it used lack that program's rules.
    pub fn blame_programs(&self, verdict: Verdict, refused: Refused<'_>) -> Verdict {
        let (Refused::Network(to, name), Some(kind @ (Kind::Unlisted | Kind::Private))) =
            (refused, verdict.kind())
        else {
            return verdict;
        };
        let allows = |it: &Arc<Self>| match name {
            Some(name) => it.verdict_by_name(name, &to, &[]).allows(),
            None => it.routes.verdict(&to, &[]).allows(),
        };
        let is_of_node = verdict.rule() == Fixed::NodeAddress.id() && self.routes.verdict(&to, &[]).allows();
        match !is_of_node && self.for_programs.iter().any(allows) {
            true => Verdict::refuse(kind, Fixed::OtherProgram.id()),
            false => verdict,
        }
    }

    /// Rejects a program that no process could get a tag for.
    pub(crate) fn reject_unusable_programs(&self) -> Result<(), Error> {
        for Located { value: program, position } in self.policy.located_programs() {
            let path = program.to_string();
            let cause = if self.can_write(path.as_ref(), true) {
                "the sandbox can write it; list a program outside `files.write`, or put it and its libraries in `files.readOnly`"
                    .to_owned()
            } else if self.policy.is_script(program) {
                "it is a script, and its interpreter is what runs; list that, if it may have the access whatever it runs"
                    .to_owned()
            } else if let verdict = self.exec_verdict(path.as_ref(), true)
                && !verdict.allows()
            {
                format!("it cannot run, because of {}", Self::rule_of(Some(self), verdict.rule()))
            } else {
                continue;
            };
            return Err(self
                .policy
                .error(position, format_args!("programs: {program} has no effect: {cause}")));
        }
        Ok(())
    }

    /// Rejects `programs` on a rule whose destinations another rule opens to every program, since it would look
    /// enforced. A grant may do that on purpose.
    pub(crate) fn reject_ineffective_programs(&self) -> Result<(), Error> {
        let policy = &self.policy;
        let addresses = policy.allow_for_programs.iter().filter(|it| self.is_open_to_all(&it.value.rule));
        let hosts = policy
            .hosts
            .iter()
            .filter(|it| !it.value.programs.is_empty() && self.is_host_open_to_all(&it.value));
        match addresses.map(|it| it.position).chain(hosts.map(|it| it.position)).next() {
            Some(position) if policy.granted.is_empty() => Err(policy.error(
                position,
                "`programs` has no effect here: another rule, or `default: public`, allows the same to every program",
            )),
            _ => Ok(()),
        }
    }

    fn is_open_to_all(&self, AddressRule { prefix, ports, protocol }: &AddressRule) -> bool {
        let ranges = if ports.is_empty() { &[PortRange::ALL][..] } else { ports };
        // The ends of the whole address space are not public.
        let addresses = match prefix.prefix_len() == 0 && prefix.addr().is_ipv4() {
            true => [SOME_PUBLIC_ADDRESS.into(); 2],
            false => [prefix.network(), prefix.broadcast()],
        };
        let mut protocols =
            [Protocol::Tcp, Protocol::Udp].into_iter().filter(|it| protocol.is_none_or(|only| only == *it));
        let allows = |address, port, protocol| {
            self.explain(&Question::Connect { address, port, protocol }, &[]).refusal.is_none()
        };
        let ports = || ranges.iter().flat_map(|range| [range.first, range.last]);
        protocols.all(|protocol| {
            ports().all(|port| addresses.iter().all(|&address| allows(address, port, protocol)))
        })
    }

    fn is_host_open_to_all(&self, rule: &HostRule) -> bool {
        // A host rule is for TCP above all, as it does not allow QUIC.
        let protocol = rule.protocol.or(Some(Protocol::Tcp));
        let is_open = |&prefix: &IpNet| {
            self.is_open_to_all(&AddressRule { prefix, ports: rule.ports.clone(), protocol })
        };
        let is_public = match &rule.within[..] {
            [] => is_open(&IpNet::default()),
            prefixes => prefixes.iter().all(is_open),
        };
        let includes = |other: &HostRule| {
            other.programs.is_empty()
                && other.needs_proxy == rule.needs_proxy
                && other.within == rule.within
                && other.protocol.is_none_or(|protocol| Some(protocol) == rule.protocol)
                && (!other.inspects_requests() || (&other.methods, &other.paths) == (&rule.methods, &rule.paths))
                && other.includes_ports_of(rule)
                && other.host.covers(&rule.host)
                // A rule that needs the proxy takes the place of those for wider patterns.
                && (other.host == rule.host || !rule.needs_proxy)
        };
        is_public || self.policy.hosts.iter().any(|other| includes(&other.value))
    }
}
