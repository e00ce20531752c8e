//! Tells the kernel which programs are container runtimes.

use std::{
    collections::BTreeMap,
    os::unix::ffi::OsStrExt,
    path::{Component, PathBuf},
};

use agent_common::runtime::{Family, Gvisor, ProgramKey, ProgramStep};
use agent_sys::Sha256;

use super::{Enforcer, Error, sets, succession::or_warn};
use crate::{discovery, kernel::ProgramSet};

impl Enforcer {
    /// Call it again when a symlink may have moved.
    pub fn set_runtimes(&mut self, extra: &[PathBuf]) -> Result<(), Error> {
        let (runtimes, present) = (discovery::runtimes(extra), self.rules.maps.runtimes.keys()?);
        if present.is_empty() {
            self.inherit_marks(&runtimes)?;
        }
        let steps = steps(&runtimes);
        for (&key, &step) in &steps {
            self.rules.maps.runtimes.insert(key, step)?;
        }
        self.rules.maps.runtimes.retain(|key| steps.contains_key(key))?;
        // It marks systemd, which has been running all along.
        if steps.keys().any(|key| !present.contains(key)) {
            self.set.take_census()?;
        }
        Ok(())
    }

    /// A new set of programs did not see the runtimes start that are running. The last set did.
    /// Failing that, what was not confined until now and looks like gVisor is taken for it.
    fn inherit_marks(&mut self, runtimes: &BTreeMap<PathBuf, Family>) -> Result<(), Error> {
        let (predecessors, maps) = (sets::predecessors(&self.set), &mut self.rules.maps);
        for set in &predecessors {
            ["GVISORS", "MARKS"].iter().for_each(|name| or_warn(self.set.fill_from(set, name)));
        }
        let mut earlier = Vec::new();
        if !predecessors.iter().any(ProgramSet::follows_runtimes) {
            // No real gVisor could run in a sandbox of such a set.
            let confined: Vec<_> = predecessors.iter().flat_map(ProgramSet::sandbox_ids).collect();
            let is_confined = |path: &str| matches!(self.cgroups.get(path), Ok(Some(cgroup)) if confined.contains(&cgroup.id));
            let found = discovery::running_gvisors(&self.cgroups, runtimes).into_iter();
            earlier.extend(
                found
                    .filter(|cgroup| !discovery::lineage(&cgroup.path).any(is_confined))
                    .map(|cgroup| cgroup.id),
            );
        }
        if !earlier.is_empty() || !maps.gvisors.keys()?.is_empty() {
            maps.may_be_gvisor.set(0, 1)?;
        }
        if !earlier.is_empty() {
            let mut list = |awaits_census| {
                earlier.iter().try_for_each(|&cgroup| {
                    maps.gvisors.insert(cgroup, Gvisor { awaits_census, has_served: 0 })
                })
            };
            list(1)?;
            self.set.take_census()?;
            list(0)?;
        }
        Ok(())
    }
}

fn steps(runtimes: &BTreeMap<PathBuf, Family>) -> BTreeMap<ProgramKey, ProgramStep> {
    let mut steps = BTreeMap::new();
    for (path, &family) in runtimes {
        let mut names = path.components().rev().filter(|name| *name != Component::RootDir).peekable();
        let mut below = 0;
        while let Some(name) = names.next() {
            let mut key = ProgramKey { below, name: [0; _] };
            key.name.iter_mut().zip(name.as_os_str().as_bytes()).for_each(|(slot, &byte)| *slot = byte);
            // An id that follows from the key stays the same whatever else is listed.
            let digest = Sha256::digest(zerocopy::IntoBytes::as_bytes(&key));
            let id = u32::from_le_bytes([digest[0] | 1, digest[1], digest[2], digest[3]]);
            let step = steps.entry(key).or_insert(ProgramStep { id, family: Family::NONE });
            if names.peek().is_none() {
                step.family = family as u32;
            }
            below = id.into();
        }
    }
    steps
}
