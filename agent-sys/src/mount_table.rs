//! Works out from a mount table which files a process can see. Only the table is used, because access through
//! `/proc/PID/root` could hang on a FUSE mount that the sandbox serves.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use super::MountInfo;

/// A file's location as a device and a path, which is the same in every mount namespace.
#[derive(Clone, Debug, PartialEq)]
pub struct FileLocation {
    /// `major:minor`. `None` means the host's whole tree, in which a container engine gives its mount sources.
    pub device: Option<String>,
    /// The path from the root of that file system.
    pub path: PathBuf,
}

#[derive(Debug)]
pub struct Mount {
    pub source: FileLocation,
    pub point: PathBuf,
    /// Its type, or empty if that is unknown.
    pub file_system: String,
    pub is_writable: bool,
    /// Whether the source was removed or replaced. A file then keeps its old contents, and a directory is empty.
    is_deleted: bool,
    /// The mount points at which other mounts hide parts of this one.
    covered: Vec<PathBuf>,
}

/// A process's mounts, except those whose mount point is hidden below another mount.
#[derive(Debug)]
pub struct MountTable(Vec<Mount>);

struct Row {
    id: u64,
    parent: u64,
    mount: Mount,
}

impl Mount {
    fn serves(&self, name: &Path) -> bool {
        name.starts_with(&self.point) && !self.covered.iter().any(|point| name.starts_with(point))
    }

    fn path_of(&self, place: &FileLocation) -> Option<PathBuf> {
        let rest = place.path.strip_prefix(&self.source.path).ok()?;
        let is_in_source = self.source.device == place.device && (!self.is_deleted || rest == Path::new(""));
        is_in_source.then(|| joined(&self.point, rest)).filter(|name| self.serves(name))
    }
}

impl MountTable {
    /// Parses the text of `mountinfo`.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let rows = MountInfo::rows(text).map(|row| row.map(Row::from)).collect::<Option<Vec<_>>>()?;
        let ids: HashSet<u64> = rows.iter().map(|row| row.id).collect();
        // The order of the rows does not show which mount is on top, but their parent ids do.
        let mut children: HashMap<Option<u64>, Vec<Row>> = HashMap::new();
        for row in rows {
            let parent = Some(row.parent).filter(|parent| *parent != row.id && ids.contains(parent));
            // A lookup starts at the process's root, beneath anything mounted on that later.
            if parent.is_none() || row.mount.point != Path::new("/") {
                children.entry(parent).or_default().push(row);
            }
        }
        let mut reachable = |parent| outermost(children.remove(&parent).unwrap_or_default());
        let mut waiting = reachable(None);
        let mut mounts = Vec::new();
        while let Some(Row { id, mut mount, .. }) = waiting.pop() {
            let on_top = reachable(Some(id));
            mount.covered = on_top.iter().map(|row| row.mount.point.clone()).collect();
            waiting.extend(on_top.into_iter().rev());
            mounts.push(mount);
        }
        Some(Self(mounts))
    }

    /// Builds a table from bind mounts, each a path on the host and its mount point inside.
    pub fn of_binds(binds: &[(PathBuf, PathBuf)]) -> Self {
        let mount = |(source, point): &(PathBuf, PathBuf)| Mount {
            source: FileLocation { device: None, path: source.clone() },
            point: point.clone(),
            file_system: String::new(),
            is_writable: true,
            is_deleted: false,
            covered: (binds.iter().map(|(_, other)| other))
                .filter(|other| *other != point && other.starts_with(point))
                .cloned()
                .collect(),
        };
        // A mount with no source on the host, such as a tmpfs, only hides other mounts.
        Self(binds.iter().filter(|(source, _)| source.is_absolute()).map(mount).collect())
    }

    pub fn visible(&self) -> impl Iterator<Item = &Mount> {
        self.0.iter().filter(|mount| mount.serves(&mount.point))
    }

    /// The mount through which the path `name` is accessed.
    pub fn serving(&self, name: &Path) -> Option<&Mount> {
        self.0.iter().find(|mount| mount.serves(name))
    }

    /// The location of the file at the path `name`, which must contain no symlinks.
    pub fn location_of(&self, name: &Path) -> Option<FileLocation> {
        let Mount { source, point, .. } = self.serving(name)?;
        let path = joined(&source.path, name.strip_prefix(point).ok()?);
        Some(FileLocation { device: source.device.clone(), path })
    }

    /// A path at which `place` is visible.
    pub fn path_of(&self, place: &FileLocation) -> Option<PathBuf> {
        self.paths_of(place).next()
    }

    pub fn paths_of(&self, place: &FileLocation) -> impl Iterator<Item = PathBuf> {
        self.0.iter().filter_map(|mount| mount.path_of(place))
    }

    /// The visible mounts whose source is inside `place`, each with the source's path relative to `place`.
    pub fn parts_of<'a>(&'a self, place: &'a FileLocation) -> impl Iterator<Item = (&'a Path, &'a Mount)> {
        self.0.iter().filter(|mount| mount.source.device == place.device).filter_map(|mount| {
            let part = mount.source.path.strip_prefix(&place.path).ok()?;
            (part != Path::new("") && mount.serves(&mount.point)).then_some((part, mount))
        })
    }
}

/// Filters the mounts of one parent to those that no other hides. At the same mount point, the later one wins.
fn outermost(mut rows: Vec<Row>) -> Vec<Row> {
    rows.reverse();
    rows.sort_by(|a, b| a.mount.point.cmp(&b.mount.point));
    rows.dedup_by(|row, kept| row.mount.point.starts_with(&kept.mount.point));
    rows
}

/// Unlike `Path::join`, adds no slash for an empty `rest`.
fn joined(base: &Path, rest: &Path) -> PathBuf {
    base.components().chain(rest.components()).collect()
}

impl From<MountInfo> for Row {
    fn from(row: MountInfo) -> Self {
        let mount = Mount {
            source: FileLocation { device: Some(row.device), path: row.root },
            point: row.point,
            file_system: row.file_system,
            is_writable: row.is_writable,
            is_deleted: row.is_root_deleted,
            covered: Vec::new(),
        };
        Self { id: row.id, parent: row.parent, mount }
    }
}
