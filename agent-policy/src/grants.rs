//! Compiles a policy with a sandbox's grants, and refuses those that would open what must stay closed.

use std::{path::Path, str::FromStr};

use agent_api::Scope;
use agent_common::{files::Access, violation::Kind};

use crate::{
    AddressRule, Compiled, HostRule, Located, PathList, PathPattern, PathRule, PathTrie, Policy, Resolvers,
    builtin::BLOCKS,
    entries::is_in_git_hooks,
    homes::contents::SECRETS,
    presets::{Preset, STARTUP_FILES},
};

/// The key that an event shows for the rule of a grant.
pub const KEY: &str = "grant";

/// Whoever can write in these on the host can run code as root there, and so read every secret.
const SYSTEM: [&str; 13] = [
    "/bin",
    "/boot",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/proc",
    "/run",
    "/sbin",
    "/sys",
    "/usr",
    "/var/lib",
    "/var/spool",
];
const GIT_CONTROL_FILES: [&str; 4] = [".git/commondir", ".git/config", ".git/config.worktree", ".git/hooks"];
const WORK_AREAS: [&str; 3] = ["/dev/shm", "/usr/local/src", "/usr/src"];

/// The argument of `--allow`.
#[derive(Clone, Debug)]
pub enum Destination {
    Address(AddressRule),
    Host(HostRule),
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_ipv6 = text.starts_with('[') || (text.matches(':').count() > 1 && !text.contains("://"));
        if !is_ipv6 && text.contains(|c: char| c.is_alphabetic() || c == '*') {
            text.parse().map(Self::Host)
        } else {
            text.parse().map(Self::Address)
        }
    }
}

impl Compiled {
    /// The policy with these grants. `was_writable` has every path that a grant has ever let the sandbox write.
    pub fn with_grants(&self, scopes: &[&Scope], was_writable: &[PathPattern]) -> Result<Self, String> {
        let mut policy = Policy {
            was_writable: was_writable.to_vec(),
            uses_ssh_without_grants: Some(self.policy.uses_ssh()),
            ..self.policy.clone()
        };
        scopes.iter().try_for_each(|scope| self.add_grant(&mut policy, scope))?;
        policy.check_limits().and_then(|()| Self::new(policy)).map_err(|error| error.cause)
    }

    fn add_grant(&self, policy: &mut Policy, scope: &Scope) -> Result<(), String> {
        let path = |text| PathPattern::literal(text).map_err(|cause| cause.to_string());
        match scope {
            Scope::Allow(text) => match text.parse()? {
                Destination::Address(rule) => self.add_address(policy, rule),
                Destination::Host(rule) => self.add_host(policy, rule),
            },
            Scope::Read(text) => self.add_root(policy, PathList::Read, path(text)?),
            Scope::Write(text) => self
                .check_writable(&path(text)?)
                .and_then(|()| self.add_root(policy, PathList::Write, path(text)?)),
        }
    }

    fn add_address(&self, policy: &mut Policy, rule: AddressRule) -> Result<(), String> {
        // Within a wider prefix, the longer ones of the metadata services and of `deny` still decide.
        if BLOCKS.iter().any(|block| block.kind == Kind::Metadata && block.prefix.contains(&rule.prefix)) {
            return Err("it is a metadata address, which hands out the machine's credentials".to_owned());
        }
        let overlaps = |denied: &&AddressRule| {
            denied.prefix.contains(&rule.prefix)
                && (rule.ports.is_empty() || denied.may_open_any(&rule.ports))
        };
        if let Some(denied) = self.policy.deny.iter().find(overlaps) {
            return Err(format!("the policy refuses it with network.deny: {denied}"));
        }
        policy.granted.push(("network.allow", rule.to_string()));
        policy.allow.push(rule);
        Ok(())
    }

    fn add_host(&self, policy: &mut Policy, rule: HostRule) -> Result<(), String> {
        if let Some(denied) = self.policy.denied_hosts.iter().find(|denied| denied.covers(&rule.host)) {
            return Err(format!("the policy refuses it with network.deny: {denied}"));
        }
        let mut credentials = self.policy.credentials.iter().map(|credential| &credential.value);
        if let Some(credential) = credentials.find(|credential| rule.host.covers(&credential.host)) {
            return Err(format!(
                "the proxy has a credential for {}, whose use only the policy decides",
                credential.host
            ));
        }
        if policy.resolvers == Resolvers::Listed(Vec::new()) {
            policy.resolvers = Resolvers::Auto(None);
        }
        policy.granted.push(("network.allow", rule.to_string()));
        policy.hosts.push(Located { value: rule, position: None });
        Ok(())
    }

    fn add_root(&self, policy: &mut Policy, list: PathList, root: PathPattern) -> Result<(), String> {
        let by_path = self.path_trie.verdict(root.to_string().as_ref(), Access::Read);
        if by_path.is(Kind::Secret) {
            return Err(format!("it is secret, because of {}", Self::rule_of(Some(self), by_path.rule())));
        }
        // What the sandbox can write already is left as it is.
        let at_top = |names: &[&str]| {
            let paths = names.iter().flat_map(|name| root.join(name));
            Vec::from_iter(paths.filter(|path| !self.can_write(path.to_string().as_ref(), false)))
        };
        // A container may have a home directory of the host here, whose secrets no rule names by this path.
        if self.policy.matches_images() {
            policy.granted_secrets.extend(at_top(SECRETS));
        }
        if self.policy.is_of_run && list == PathList::Write {
            let executed = at_top(&[STARTUP_FILES, &GIT_CONTROL_FILES].concat());
            executed.into_iter().for_each(|path| policy.add_path(PathList::Protected, path));
        }
        policy.granted.push((list.key(), root.to_string()));
        policy.paths.push(Located { value: PathRule { list, pattern: root }, position: None });
        Ok(())
    }

    /// Fails if a write root at this path would override a protection, or give the host away.
    fn check_writable(&self, root: &PathPattern) -> Result<(), String> {
        let text = root.to_string();
        let path = Path::new(&text);
        let touches = |other: &str| path.starts_with(other) || Path::new(other).starts_with(path);
        let is_system =
            SYSTEM.into_iter().any(touches) && !WORK_AREAS.iter().any(|area| path.starts_with(area));
        if is_system && !self.policy.matches_only_images() {
            return Err("a sandbox that could write there could run code as root on the host".to_owned());
        }
        // With `/` as a write root, only a protection can refuse the write.
        let mut open = self.policy.clone();
        open.add_path(PathList::Write, PathPattern::literal("/").expect("the root is a path"));
        let verdict =
            PathTrie::around(&open, &[path]).map_err(|error| error.cause)?.verdict(path, Access::Write);
        match verdict.is(Kind::ReadOnly)
            || (is_in_git_hooks(root) && self.policy.presets.contains(&Preset::ProtectWorkspace))
        {
            true => Err("the policy keeps it read-only".to_owned()),
            false => Ok(()),
        }
    }
}
