//! Decides, without the daemon, whether a container must wait for it.

use std::{path::Path, process::Command};

use agent_api::ContainerRef;
use agent_dataplane::Pins;
use agent_policy::Policy;

use crate::{
    control::Admission,
    sources::expected_policies::{ExpectedPolicies, HAS_ENFORCED, Locations},
    workloads::Records,
};

/// Why the container must not start without the daemon, if it must not.
pub fn of_daemon(admission: &Admission) -> Option<String> {
    let (locations, is_enforcing) = (Locations::read(), Pins::hold_a_daemons_policies());
    let expected = locations.expected_policies(is_enforcing || Path::new(HAS_ENFORCED).exists());
    let aliases = admission.description.as_ref().map(|now| {
        let record = Records::read_container(&locations.state_dir, &now.id);
        Vec::from_iter(record.iter().flat_map(|record| record.aliases()).chain([now.clone()]))
    });
    let cause = cause(&expected, aliases.as_deref(), admission.cgroup.as_deref(), is_enforcing);
    // A reboot removes the programs too, so their absence does not show that Paddock is turned off.
    cause.filter(|_| is_enforcing || (!locations.is_unloaded && starts_at_boot()))
}

fn starts_at_boot() -> bool {
    let is_enabled = || Command::new("systemctl").args(["is-enabled", "paddock.service"]).output();
    Path::new("/run/systemd/system").exists() && is_enabled().map_or(true, |output| output.status.success())
}

/// `aliases` has the container under each name that it has had, unless its engine's record cannot be read.
fn cause(
    ExpectedPolicies { policies, unreadable }: &ExpectedPolicies,
    aliases: Option<&[ContainerRef]>,
    cgroup: Option<&str>,
    is_enforcing: bool,
) -> Option<String> {
    let cause_in = |policy: &Policy| {
        let mut wanted = policy.containers.iter().map(|wanted| &wanted.value);
        let by_container =
            wanted.any(|wanted| aliases.is_none_or(|all| all.iter().any(|it| wanted.matches(it))));
        // The kernel applies a `cgroup` match by itself, but only the daemon has the injection.
        let by_cgroup = (!is_enforcing || policy.terminates_tls())
            && cgroup
                .is_some_and(|cgroup| policy.selectors.iter().any(|selector| selector.value.covers(cgroup)));
        match (by_container && aliases.is_none(), &policy.name) {
            (true, name) => {
                Some(format!("its engine's record of it cannot be read, so policy {name} may match it"))
            }
            (false, name) => (by_container || by_cgroup).then(|| format!("policy {name} matches it")),
        }
    };
    let doubt = || unreadable.as_ref().map(|error| format!("an invalid policy may match it ({error})"));
    policies.iter().find_map(cause_in).or_else(doubt)
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICIES: &str = "{ version: 1, name: plain, match: [container: { name: job }, cgroup: /plain/*] }\n---\n\
                            { version: 1, name: keys, match: [cgroup: /keys/*], \
                              network: { allow: [{ host: a.test, methods: [GET] }] } }";

    #[test]
    fn only_a_container_that_may_match_needs_the_daemon() {
        let mut expected =
            ExpectedPolicies { policies: agent_policy::parse(POLICIES, "").unwrap(), unreadable: None };
        let named = |names: &str| {
            Vec::from_iter(
                names.split(' ').map(|name| ContainerRef { name: name.into(), ..ContainerRef::default() }),
            )
        };
        for (names, cgroup, is_enforcing, policy) in [
            ("job", "/docker/c", true, Some("plain")),
            ("job renamed", "/docker/c", true, Some("plain")),
            ("other", "/docker/c", false, None),
            ("other", "/plain/c", true, None),
            ("other", "/plain/c", false, Some("plain")),
            ("other", "/keys/c", true, Some("keys")),
        ] {
            let found = cause(&expected, Some(&named(names)), Some(cgroup), is_enforcing);
            assert_eq!(found, policy.map(|name| format!("policy {name} matches it")), "{names} in {cgroup}");
        }
        assert!(cause(&expected, None, None, true).unwrap().contains("policy plain may match it"));
        expected.policies.remove(0);
        assert_eq!(cause(&expected, None, None, true), None);
        expected.unreadable = agent_policy::parse("match: [", "a.yaml").err();
        assert!(cause(&expected, Some(&named("other")), None, true).unwrap().contains("a.yaml"));
    }
}
