//! The systemd generator. It writes drop-ins that keep matched workloads from starting while `paddock-gate.service`
//! fails.
//!
//! It runs before any other unit, and matters most when the daemon will fail. So it validates nothing but `match`.

mod quadlets;

use std::{collections::BTreeSet, fs, path::Path};

use agent_policy::Selector;
use agent_sys::OnFile;
use anyhow::Result;
use serde_json::Value;

use crate::sources::{
    expected_policies::{HAS_ENFORCED, POLICIES, is_example},
    policy_files,
};

/// The gate creates this file, and reloads systemd, if it fails before anyone can log in.
const FAILED_AT_BOOT: &str = "/run/paddock-gate/failed-at-boot";

const HOLD: &str = "[Unit]\nRequires=paddock-gate.service\nAfter=paddock-gate.service\n";
/// If a user's slice failed to start, PAM would continue the login outside it, where no policy would ever match. With
/// this limit the login enters the slice, and cannot fork its shell.
const BLOCK_LOGINS: &str = "[Slice]\nTasksMax=1\n";
/// This unit mounts `/run/user/UID` from inside the user's slice. If a policy denied that, logind would fail to create
/// the session, and PAM would again continue the login outside the slice. A policy can change without the generator
/// running again, so this does not depend on them.
const MOVE_RUNTIME_DIR_SETUP: (&str, &str) = ("user-runtime-dir@.service", "[Service]\nSlice=system.slice\n");

/// Any of them can start a container in any cgroup. A name that ends in a dash covers every unit with that prefix.
const ENGINES: &[&str] = &[
    "containerd.service",
    "crio.service",
    "docker.service",
    "docker.socket",
    "k0scontroller.service",
    "k0sworker.service",
    "k3s-.service",
    "k3s.service",
    "kubelet.service",
    "podman-kube@.service",
    "podman-restart.service",
    "podman.service",
    "podman.socket",
    "rke2-.service",
    "snap.docker.dockerd.service",
    "snap.k8s.containerd.service",
    "snap.microk8s.daemon-containerd.service",
];

/// The host cannot boot without these, and the gate cannot wait for itself.
const NEVER_HELD: [&str; 5] =
    ["-.slice", "system.slice", "init.scope", "paddock.service", "paddock-gate.service"];

#[derive(Debug, Default, PartialEq)]
struct Holds {
    units: BTreeSet<String>,
    /// The slices of the users whose logins a policy matches by their ID.
    logins: BTreeSet<String>,
}

pub fn generate_units(output: &Path) -> Result<()> {
    let has_enforced = Path::new(HAS_ENFORCED).exists();
    let mut holds = Holds::find(POLICIES.as_ref(), agent_journal::DEFAULT_STATE_DIR.as_ref(), has_enforced);
    // A Quadlet runs Podman without any of Podman's own units.
    if holds.units.contains("podman.service") {
        holds.units.extend(quadlets::DIRECTORIES.into_iter().flat_map(quadlets::services));
    }
    let logins = holds.logins.iter().filter(|_| Path::new(FAILED_AT_BOOT).exists());
    let (units, logins) =
        (holds.units.iter().map(|it| (&**it, HOLD)), logins.map(|it| (&**it, BLOCK_LOGINS)));
    for (unit, text) in units.chain(logins).chain([MOVE_RUNTIME_DIR_SETUP]) {
        let directory = output.join(format!("{unit}.d"));
        let text = format!("# Made by paddock-generator. See `systemctl status paddock-gate`.\n{text}");
        fs::create_dir_all(&directory)
            .and_then(|()| fs::write(directory.join("90-paddock.conf"), text))
            .on_file("write a drop-in in", &directory)?;
    }
    Ok(())
}

impl Holds {
    /// Covers both the policy files and the last valid policies, because the daemon may start with either.
    fn find(policies: &Path, state_dir: &Path, has_enforced: bool) -> Self {
        let mut holds = Self::default();
        for file in agent_policy::files_at(policies).unwrap_or_default() {
            match agent_policy::load_unchecked(&file) {
                Ok(_) if !has_enforced && is_example(&file) => {}
                Ok(documents) => documents.iter().for_each(|document| holds.add_document(document)),
                // Nobody can tell what it was meant to match.
                Err(_) => holds.add_engines(),
            }
        }
        for policy in policy_files::last_good(state_dir) {
            policy.selectors.iter().for_each(|selector| holds.add_cgroup(&selector.value));
            if !policy.selectors.is_empty() || !policy.containers.is_empty() {
                holds.add_engines();
            }
        }
        holds
    }

    fn add_document(&mut self, document: &Value) {
        let entries = match &document["match"] {
            Value::Null => &[],
            Value::Array(entries) => entries.as_slice(),
            mistake => std::slice::from_ref(mistake),
        };
        for entry in entries {
            self.add_engines();
            if let Some(selector) = entry["cgroup"].as_str().and_then(|path| path.parse().ok()) {
                self.add_cgroup(&selector);
            }
        }
    }

    fn add_engines(&mut self) {
        self.units.extend(ENGINES.iter().map(|&unit| unit.to_owned()));
    }

    /// Holds the innermost unit that contains the cgroup. Every unit in a slice requires that slice.
    fn add_cgroup(&mut self, selector: &Selector) {
        // systemd prefixes an underscore to a name that could be taken for a file of the cgroup file system.
        let names = selector.path.split('/').skip(1).map(|name| name.strip_prefix('_').unwrap_or(name));
        let names = Vec::from_iter(names);
        if let ["user.slice", rest @ ..] = names.as_slice() {
            return self.add_user(rest);
        }
        let slices = names.iter().take_while(|name| name.ends_with(".slice")).count();
        let is_unit = |name: &&&str| name.ends_with(".service") || name.ends_with(".scope");
        let innermost = names.get(slices).filter(is_unit).or(names[..slices].last());
        self.units.extend(innermost.filter(|unit| !NEVER_HELD.contains(unit)).map(|&unit| unit.to_owned()));
    }

    /// Holds a user's service manager. Root, and everyone under a match for all users, can still log in for a repair.
    fn add_user(&mut self, below_user_slice: &[&str]) {
        let Some((slice, deeper)) = below_user_slice.split_first() else {
            self.units.insert("user@.service".to_owned());
            return;
        };
        let user =
            slice.strip_prefix("user-").and_then(|rest| rest.strip_suffix(".slice")?.parse::<u32>().ok());
        self.units.insert(user.map_or_else(|| (*slice).to_owned(), |user| format!("user@{user}.service")));
        if user.is_some_and(|user| user != 0) && deeper.is_empty() {
            self.logins.insert((*slice).to_owned());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::sources::expected_policies::EXAMPLE;

    /// The held units other than the engines, the blocked logins, and whether the engines are held.
    fn held(files: &[&str], last_good: Option<&str>) -> (String, String, bool) {
        let (policies, state) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        for (number, text) in files.iter().enumerate() {
            fs::write(policies.path().join(format!("{number}.yaml")), text).unwrap();
        }
        if let Some(text) = last_good {
            let stored =
                json!({ "format": 1, "paths": [], "policies": agent_policy::parse(text, "a").unwrap() });
            fs::write(state.path().join("policies.json"), stored.to_string()).unwrap();
        }
        let Holds { units, logins } = Holds::find(policies.path(), state.path(), false);
        let (engines, others): (Vec<_>, Vec<_>) = units.into_iter().partition(|it| ENGINES.contains(&&**it));
        (others.join(" "), Vec::from_iter(logins).join(" "), !engines.is_empty())
    }

    fn matching(cgroup: &str) -> String {
        format!("{{ version: 1, name: a, match: [cgroup: '{cgroup}'] }}")
    }

    #[test]
    fn the_innermost_unit_is_held_unless_the_host_needs_it() {
        for (cgroup, units, logins) in [
            ("/agents.slice/*", "agents.slice", ""),
            ("/a.slice/a-b.slice", "a-b.slice", ""),
            ("/a.slice/job.service/inner.slice/*", "job.service", ""),
            ("/a.slice/plain/job.service", "a.slice", ""),
            ("/_cpu.slice", "cpu.slice", ""),
            ("/system.slice/job@1.service", "job@1.service", ""),
            ("/system.slice/*", "", ""),
            ("/system.slice/paddock.service", "", ""),
            ("/-.slice", "", ""),
            ("/sandboxes/*", "", ""),
            ("/user.slice/*", "user@.service", ""),
            ("/user.slice/user-0.slice", "user@0.service", ""),
            ("/user.slice/user-1001.slice/*", "user@1001.service", "user-1001.slice"),
            ("/user.slice/user-1001.slice/user@1001.service/app.slice/*", "user@1001.service", ""),
        ] {
            assert_eq!(held(&[&matching(cgroup)], None), (units.into(), logins.into(), true), "{cgroup}");
        }
    }

    #[test]
    fn nothing_is_held_without_a_match() {
        assert_eq!(held(&[], None), Default::default());
        assert_eq!(held(&["{ version: 1, name: a }"], None), Default::default());
        assert!(held(&["{ version: 1, name: a, match: [container: { name: a }] }"], None).2);
    }

    #[test]
    fn the_example_holds_nothing_until_it_is_edited_or_has_been_enforced() {
        assert_eq!(held(&[EXAMPLE, &EXAMPLE.replace("# ", "# Reworded. ")], None), Default::default());
        let all = ("agents.slice".to_owned(), String::new(), true);
        assert_eq!(held(&[&EXAMPLE.replace("/var/tmp", "/srv")], None), all);
        assert_eq!(held(&[EXAMPLE], Some(EXAMPLE)), all);
    }

    #[test]
    fn an_invalid_policy_still_holds_what_it_or_its_last_valid_version_matches() {
        let (misspelt, broken) =
            ("{ version: 1, name: a, fils: {}, match: [cgroup: /new.slice] }", "match: [");
        assert_eq!(held(&[broken], None), (String::new(), String::new(), true));
        assert_eq!(held(&[broken, misspelt], Some(&matching("/old.slice"))).0, "new.slice old.slice");
    }
}
