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
    cause.filter(|_| !is_turned_off(&locations, is_enforcing, ask_systemd))
}

/// A property of the unit, which is empty if there is no such unit. `None` if that cannot be found out.
fn ask_systemd(property: &str) -> Option<String> {
    if !Path::new("/run/systemd/system").exists() {
        return Some(String::new());
    }
    let output = Command::new("systemctl")
        .args(["show", "--value", "-p", property, "paddock.service"])
        .output()
        .ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn is_turned_off(locations: &Locations, is_enforcing: bool, ask: impl Fn(&str) -> Option<String>) -> bool {
    if is_enforcing {
        // The unit's state says nothing about a daemon that was started in another way.
        return locations.is_service
            && matches!(ask("UnitFileState").as_deref(), Some("disabled" | "masked"))
            && ask("ActiveState").as_deref() == Some("inactive");
    }
    // A reboot removes the programs too, so their absence does not show that Paddock is turned off.
    locations.is_unloaded || ask("UnitFileState").is_some_and(|state| !state.starts_with("enabled"))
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
    fn with_programs_loaded_only_a_disabled_and_stopped_unit_turns_the_waiting_off() {
        for (is_service, enabled, active, expected) in [
            (true, "disabled", "inactive", true),
            (true, "disabled", "activating", false),
            (true, "enabled", "inactive", false),
            (false, "disabled", "inactive", false),
        ] {
            let locations = Locations { is_service, ..Locations::new(&[], "/".as_ref()) };
            let ask =
                |property: &str| Some(if property == "UnitFileState" { enabled } else { active }.to_owned());
            assert_eq!(is_turned_off(&locations, true, ask), expected, "{is_service} {enabled} {active}");
        }
    }

    #[test]
    fn without_programs_a_unit_whose_state_is_unknown_keeps_containers_waiting() {
        let locations = Locations::new(&[], "/".as_ref());
        let is_off = |state: Option<&str>| is_turned_off(&locations, false, |_| state.map(str::to_owned));
        assert_eq!(
            [None, Some("enabled"), Some("disabled"), Some("")].map(is_off),
            [false, false, true, true]
        );
    }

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
