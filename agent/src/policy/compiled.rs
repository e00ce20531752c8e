//! A policy as the kernel takes it.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr},
};

use agent_common::{
    files::Access,
    rule::{FIRST_POLICY_RULE, Fixed, RuleId},
    sandbox::{NO_POLICY, PolicyKey, PolicyName, Settings},
};
use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use super::{Error, Mount, PathList, Policy, Ptrace, Resolvers, names::Names, routes::RouteTables};
use crate::model::Mode;

const RESOLV_CONF: &str = "/etc/resolv.conf";
/// Where the host asks systemd-resolved, containers are given the resolvers that it asks in turn.
const BEHIND_STUB: (Ipv4Addr, &str) = (Ipv4Addr::new(127, 0, 0, 53), "/run/systemd/resolve/resolv.conf");

#[derive(Debug)]
pub struct Compiled {
    pub policy: Policy,
    pub settings: Settings,
    pub names: Names,
    pub routes: RouteTables,
    rules: Rules,
}

/// The rules that verdicts refer to.
#[derive(Debug, Default)]
pub(super) struct Rules(Vec<Rule>);

#[derive(Debug)]
pub(super) struct Rule {
    /// The policy's key that holds it; `None` if it is built in.
    pub key: Option<&'static str>,
    pub entry: String,
}

impl Rules {
    pub fn add(&mut self, key: Option<&'static str>, entry: impl ToString) -> RuleId {
        self.0.push(Rule { key, entry: entry.to_string() });
        FIRST_POLICY_RULE + RuleId::try_from(self.0.len() - 1).expect("the limits keep rules few")
    }
}

impl Compiled {
    /// Reads the host's resolvers, if the policy asks for them.
    pub fn new(policy: Policy) -> Result<Self, Error> {
        Self::with_flags(policy, 0)
    }

    /// For the agent's own proof.
    pub fn probe(policy: Policy) -> Result<Self, Error> {
        Self::with_flags(policy, Settings::PROBE)
    }

    fn with_flags(policy: Policy, extra_flags: u64) -> Result<Self, Error> {
        let mut rules = Rules::default();
        let names = Names::compile(&policy, &mut rules)?;
        let resolvers = match &policy.resolvers {
            Resolvers::Listed(addresses) => addresses.clone(),
            Resolvers::Auto(position) => {
                host_resolvers(&names).map_err(|cause| policy.error(Some(*position), cause))?
            }
        };
        let routes = RouteTables::compile(&policy, &resolvers, &mut rules)?;

        let flags = [
            (Settings::AUDIT_FILES, policy.modes.files == Mode::Audit),
            (Settings::AUDIT_NETWORK, policy.modes.network == Mode::Audit),
            (Settings::AUDIT_PROCESS, policy.modes.process == Mode::Audit),
            (Settings::PTRACE_INSIDE, policy.ptrace == Ptrace::Inside),
            (Settings::MOUNT_NESTED, policy.mount == Mount::Nested),
            (Settings::FLOATING_NAMES, names.has_floating),
        ];
        let mut name: PolicyName = [0; _];
        name.iter_mut().zip(policy.name.bytes()).for_each(|(slot, byte)| *slot = byte);
        let settings = Settings {
            key: NO_POLICY,
            ledger: shortened(Sha256::new_with_prefix(name)),
            name,
            root: names.root,
            max_processes: policy.max_processes,
            forks_per_second: policy.forks_per_second,
            flags: flags.iter().filter(|(_, is_set)| *is_set).fold(extra_flags, |all, (flag, _)| all | flag),
        };
        let mut compiled = Self { policy, settings, names, routes, rules };
        compiled.settings.key = compiled.fingerprint();
        compiled.refuse_idle_paths()?;
        Ok(compiled)
    }

    pub fn key(&self) -> PolicyKey {
        self.settings.key
    }

    pub(super) fn rule(&self, id: RuleId) -> Option<&Rule> {
        self.rules.0.get(usize::from(id.checked_sub(FIRST_POLICY_RULE)?))
    }

    /// The words for a rule. `policy` is `None` once the policy that gave the verdict has been replaced.
    pub fn rule_text(policy: Option<&Self>, id: RuleId) -> String {
        if let Some(fixed) = Fixed::from_id(id) {
            return fixed.text().to_owned();
        }
        match policy.and_then(|policy| policy.rule(id)) {
            Some(Rule { key, entry }) => format!("{}: {entry}", key.unwrap_or("built-in")),
            None => "a rule of an earlier version of the policy".to_owned(),
        }
    }

    fn fingerprint(&self) -> PolicyKey {
        let mut hash = Sha256::new_with_prefix(self.settings.as_bytes());
        for (key, node) in &self.names.edges {
            hash.update([key.as_bytes(), node.as_bytes()].concat());
        }
        for (key, route) in &self.routes.prefixes {
            hash.update([key.0.as_bytes(), key.1.as_bytes(), route.as_bytes()].concat());
        }
        for (key, route) in &self.routes.ports {
            hash.update([key.0.as_bytes(), key.1.as_bytes(), route.as_bytes()].concat());
        }
        shortened(hash).max(NO_POLICY + 1)
    }

    /// An entry that another one cancels would look enforced and do nothing.
    fn refuse_idle_paths(&self) -> Result<(), Error> {
        for rule in &self.policy.paths {
            let (access, should_allow) = match rule.value.list {
                _ if rule.value.pattern.is_floating() => continue,
                PathList::Write => (Access::Write, true),
                PathList::AllowRead => (Access::Read, true),
                PathList::ReadOnly => (Access::Write, false),
                PathList::Secret => (Access::Read, false),
                PathList::UnixSockets => continue,
            };
            // No name in a policy is a literal `*`, so that component takes the wildcard's edge.
            let path = rule.value.pattern.to_string();
            let verdict = self.file_verdict(path.as_ref(), access);
            if verdict.allows() != should_allow {
                let (key, winner) = (rule.value.list.key(), Self::rule_text(Some(self), verdict.rule()));
                return Err(self
                    .policy
                    .error(rule.position, format_args!("{key}: {path} has no effect against {winner}")));
            }
        }
        Ok(())
    }
}

fn shortened(hash: Sha256) -> u64 {
    let digest: [u8; 32] = hash.finalize().into();
    let [first, ..]: [u64; 4] = zerocopy::transmute!(digest);
    first
}

fn host_resolvers(names: &Names) -> Result<Vec<IpAddr>, String> {
    let mut resolvers = resolvers_in(RESOLV_CONF, names)?;
    if resolvers.contains(&BEHIND_STUB.0.into()) {
        // A policy that lets a sandbox write that file gets the stub alone.
        resolvers.extend(resolvers_in(BEHIND_STUB.1, names).unwrap_or_default());
    }
    Ok(resolvers)
}

fn resolvers_in(file: &str, names: &Names) -> Result<Vec<IpAddr>, String> {
    let real_path = fs::canonicalize(file).unwrap_or_else(|_| file.into());
    if [file.as_ref(), real_path.as_path()].iter().any(|path| names.verdict(path, Access::Write).allows()) {
        return Err(format!(
            "automatic resolvers come from {file}, which this policy lets a sandbox write; \
             list them in network.resolvers, or add the file to files.readOnly"
        ));
    }
    match fs::read(real_path) {
        Ok(text) => Ok(nameservers(&String::from_utf8_lossy(&text))),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(format!("cannot read the resolvers in {file}: {error}")),
    }
}

fn nameservers(resolv_conf: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split_whitespace();
        let address = words.next().filter(|word| *word == "nameserver").and(words.next())?;
        address.split(['%', '#', ';']).next()?.parse().ok()
    };
    resolv_conf.lines().filter_map(address).take(agent_common::limits::RESOLVERS).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn nameservers_are_read_past_comments_zones_and_other_options() {
        let text = "# nameserver 10.0.0.1\nsearch example.org\nnameserver\t10.0.0.2 # ours\r\nnameserver fe80::1%eth0\n";
        assert_eq!(format!("{:?}", super::nameservers(text)), "[10.0.0.2, fe80::1]");
    }
}
