//! Searches the source by descriptors, a name at a time, and stages each expected file.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    io::ErrorKind,
    path::Path,
};

use super::{
    Error, Glob, Limits, Staging, copy::Artefact, error::Refusal, expected::Progress, handle::Handle,
    limits::MAX_DEPTH, manifest::Exported, names::Names, secrets::Secrets,
};

#[derive(Default)]
pub struct Haul {
    pub files: Vec<Exported>,
    pub total_size: u64,
    /// A folder that was not entered counts as one.
    pub left_behind: usize,
}

struct Walk<'a> {
    secrets: &'a Secrets<'a>,
    limits: &'a Limits,
    staging: &'a Staging,
    names: Names,
    entries_seen: usize,
    globs_matched: BTreeSet<usize>,
    haul: Haul,
}

pub fn collect(
    top: &Handle,
    secrets: &Secrets,
    globs: &[Glob],
    limits: &Limits,
    staging: &Staging,
) -> Result<Haul, Error> {
    let mut walk = Walk {
        secrets,
        limits,
        staging,
        names: Names::default(),
        entries_seen: 0,
        globs_matched: BTreeSet::new(),
        haul: Haul::default(),
    };
    walk.search(top, Path::new(""), &Progress::at_top(globs))?;
    match (0..globs.len()).find(|glob| !walk.globs_matched.contains(glob)) {
        Some(unmatched) => Err(Error::NoMatch(globs[unmatched].text.clone())),
        None => Ok(walk.haul),
    }
}

impl Walk<'_> {
    fn search(&mut self, folder: &Handle, path: &Path, progress: &Progress) -> Result<(), Error> {
        let depth = path.components().count();
        let names = if depth > MAX_DEPTH { Err(Refusal::Depth) } else { self.list(folder) };
        let names = names.map_err(|why| why.of(if depth == 0 { Path::new(".") } else { path }))?;
        names.iter().try_for_each(|name| self.visit(folder, name, &path.join(name), progress))
    }

    /// Sorted, so that the same source gives the same refusal.
    fn list(&mut self, folder: &Handle) -> Result<BTreeSet<OsString>, Refusal> {
        let mut names = BTreeSet::new();
        for entry in folder.list()? {
            self.entries_seen += 1;
            if self.entries_seen > self.limits.max_entries {
                return Err(Refusal::Entries(self.limits.max_entries));
            }
            names.insert(entry?.file_name());
        }
        Ok(names)
    }

    fn visit(
        &mut self,
        folder: &Handle,
        name: &OsStr,
        path: &Path,
        progress: &Progress,
    ) -> Result<(), Error> {
        let prospect = progress.consider(name);
        let is_expected = !prospect.matches.is_empty();
        let is_needed = is_expected || prospect.is_on_the_way;
        if !is_expected && !prospect.below.can_match() {
            self.haul.left_behind += 1;
            return Ok(());
        }
        match folder.entry(name) {
            Ok(entry) if entry.metadata.is_dir() && prospect.below.can_match() => {
                return self.search(&entry, path, &prospect.below);
            }
            Ok(entry) if entry.metadata.is_symlink() && is_needed => return Err(Refusal::Symlink.of(path)),
            Ok(entry) if !entry.metadata.is_dir() && is_expected => {
                self.globs_matched.extend(prospect.matches);
                self.secrets.check(path).map_err(|why| why.of(path))?;
                return self.take(Artefact::check(folder, name, entry).map_err(|why| why.of(path))?, path);
            }
            Ok(_) => {}
            Err(error) => match error.kind() {
                ErrorKind::NotFound | ErrorKind::CrossesDevices if !is_needed => {}
                ErrorKind::NotFound => return Err(Refusal::Changed.of(path)),
                ErrorKind::CrossesDevices => return Err(Refusal::MountPoint.of(path)),
                _ => return Err(Refusal::Unreadable(error).of(path)),
            },
        }
        self.haul.left_behind += 1;
        Ok(())
    }

    fn take(&mut self, artefact: Artefact, path: &Path) -> Result<(), Error> {
        let size = artefact.size();
        let path = self.admit(path, size).map_err(|why| why.of(path))?;
        let sha256 = artefact.copy_to(&mut self.staging.create(path)?, path)?;
        self.haul.total_size += size;
        self.haul.files.push(Exported { path: path.to_owned(), size, sha256 });
        Ok(())
    }

    fn admit<'p>(&mut self, path: &'p Path, size: u64) -> Result<&'p str, Refusal> {
        let Limits { max_file_size, max_total_size, max_files, .. } = *self.limits;
        if size > max_file_size {
            Err(Refusal::FileSize { size, limit: max_file_size })
        } else if size > max_total_size - self.haul.total_size {
            Err(Refusal::TotalSize(max_total_size))
        } else if self.haul.files.len() == max_files {
            Err(Refusal::Files(max_files))
        } else {
            Ok(self.names.admit(path)?)
        }
    }
}
