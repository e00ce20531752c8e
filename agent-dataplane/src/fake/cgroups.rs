//! The fake's cgroups and their processes.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    path::PathBuf,
};

use agent_common::sandbox::Enrolment;
use agent_sys::{FileError, OnFile};

use super::{Contents, Fake};
use crate::{Cgroup, CgroupTree, Key, Walk, lineage, parent};

#[derive(Clone, Default)]
pub struct FakeCgroup {
    pub id: u64,
    pub creator: u32,
    /// Each process's executable, by pid.
    pub processes: BTreeMap<u32, PathBuf>,
    pub is_frozen: bool,
}

impl Contents {
    /// Creates a cgroup and its ancestors, as the user `creator`.
    pub fn mkdir(&mut self, path: &str, creator: u32) -> Cgroup {
        for path in lineage(path) {
            if self.cgroups.contains_key(path) {
                continue;
            }
            self.last_id += 1;
            let entry = |key| self.enrolments.get(&key).copied().unwrap_or(Enrolment::NONE);
            let may_use_name = creator == 0 || self.host.engine_users.contains(&creator);
            let name = path.rsplit('/').next().filter(|_| may_use_name).unwrap_or_default();
            let above = entry(Key::Cgroup(self.cgroups.get(parent(path)).map_or(0, |parent| parent.id)));
            let [by_path, by_name] = [path, name].map(|text| entry(Key::Selector(text.to_owned())));
            let enrolment = by_path.with_container(&by_name, &above);
            if enrolment != Enrolment::NONE && self.insert(&Key::Cgroup(self.last_id), enrolment).is_err() {
                self.missed_enrolments += 1;
            }
            self.cgroups
                .insert(path.to_owned(), FakeCgroup { id: self.last_id, creator, ..FakeCgroup::default() });
        }
        Cgroup { id: self.cgroups[path].id, path: path.to_owned() }
    }

    /// Removes a cgroup and its descendants, with their processes.
    pub fn rmdir(&mut self, top: &str) {
        for (_, cgroup) in self.cgroups.extract_if(.., |path, _| lineage(path).any(|above| above == top)) {
            self.enrolments.remove(&Key::Cgroup(cgroup.id));
            self.sandboxes.remove(&cgroup.id);
            self.restraints.remove(&cgroup.id);
        }
    }

    /// Starts a process in a cgroup, which root creates if it is missing. Returns the pid.
    pub fn spawn(&mut self, path: &str, program: &str) -> u32 {
        self.mkdir(path, 0);
        self.last_id += 1;
        let pid = self.last_id as u32;
        self.cgroups.entry(path.to_owned()).or_default().processes.insert(pid, program.into());
        self.counted.extend(self.membership(path).map(|_| pid));
        pid
    }

    fn below<'a>(&'a self, top: &'a str) -> impl Iterator<Item = (&'a String, &'a FakeCgroup)> {
        let inside = self.cgroups.range(format!("{top}/")..format!("{top}0"));
        self.cgroups.get_key_value(top).into_iter().chain(inside)
    }
}

impl CgroupTree for Fake {
    fn get(&self, path: &str) -> Result<Option<Cgroup>, FileError> {
        let contents = self.try_enter("get").on_file("stat", path)?;
        Ok(contents.cgroups.get(path).map(|found| Cgroup { id: found.id, path: path.to_owned() }))
    }

    fn walk(&self, top: &str, visit: &mut dyn FnMut(&Cgroup) -> Walk) -> Result<(), FileError> {
        let mut waiting = VecDeque::from([top.to_owned()]);
        drop(self.try_enter("walk").on_file("list", top)?);
        while let Some(above) = waiting.pop_front() {
            let contents = self.contents();
            let children = contents.below(&above).filter(|(path, _)| parent(path) == above);
            let children =
                Vec::from_iter(children.map(|(path, found)| Cgroup { id: found.id, path: path.clone() }));
            drop(contents);
            waiting.extend(
                children.into_iter().filter(|child| visit(child) == Walk::Enter).map(|child| child.path),
            );
        }
        Ok(())
    }

    fn wait_for_creations(&self) -> Result<(), FileError> {
        self.try_enter("wait_for_creations").map(drop).on_file("wait for", "/")
    }

    fn creator(&self, path: &str) -> Option<u32> {
        Some(self.contents().cgroups.get(path)?.creator)
    }

    fn create(&self, path: &str) -> Result<Cgroup, FileError> {
        Ok(self.try_enter("create").on_file("create", path)?.mkdir(path, 0))
    }

    fn remove(&self, path: &str) -> Result<(), FileError> {
        let is_busy = self.is_populated(path);
        let contents = self
            .try_enter("remove")
            .and_then(|it| if is_busy { Err(io::ErrorKind::ResourceBusy.into()) } else { Ok(it) });
        contents.map(|mut contents| contents.rmdir(path)).on_file("remove", path)
    }

    fn processes(&self, path: &str) -> Vec<u32> {
        self.contents()
            .cgroups
            .get(path)
            .map(|found| found.processes.keys().copied().collect())
            .unwrap_or_default()
    }

    fn is_populated(&self, path: &str) -> bool {
        self.contents().below(path).any(|(_, found)| !found.processes.is_empty())
    }

    fn is_unused(&self, path: &str) -> bool {
        !self.is_populated(path)
    }

    fn cgroup_of(&self, pid: u32) -> Result<String, FileError> {
        let found = self
            .contents()
            .cgroups
            .iter()
            .find(|(_, found)| found.processes.contains_key(&pid))
            .map(|it| it.0.clone());
        found.ok_or(io::ErrorKind::NotFound).on_file("find the cgroup of", pid.to_string())
    }

    fn program_of(&self, pid: u32) -> Option<PathBuf> {
        self.contents().cgroups.values().find_map(|found| found.processes.get(&pid).cloned())
    }

    fn kill(&self, top: &str) -> Result<(), FileError> {
        let mut contents = self.try_enter("kill").on_file("kill the processes in", top)?;
        let inside = contents.cgroups.iter_mut().filter(|(path, _)| lineage(path).any(|above| above == top));
        inside.for_each(|(_, found)| found.processes.clear());
        Ok(())
    }

    fn set_frozen(&self, path: &str, is_frozen: bool) -> Result<(), FileError> {
        let mut contents = self.try_enter("set_frozen").on_file("freeze", path)?;
        contents
            .cgroups
            .get_mut(path)
            .map(|found| found.is_frozen = is_frozen)
            .ok_or(io::ErrorKind::NotFound)
            .on_file("freeze", path)
    }

    fn is_frozen(&self, path: &str) -> bool {
        self.contents().cgroups.get(path).is_some_and(|found| found.is_frozen)
    }
}
