//! Follows symlinks, and tells which of them an earlier sandbox could have left to steer this run.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use super::{environment::before_sudo, width::is_closed_to_runs};

/// Where a path leads, whether or not that exists yet.
#[derive(Debug, PartialEq)]
pub struct Route {
    pub real: PathBuf,
    /// Each symlink on the way, by its own real name.
    pub links: Vec<PathBuf>,
}

impl Route {
    /// The route to the current folder, as far as `PWD` tells.
    pub fn to_current_folder() -> Result<Self> {
        let real = env::current_dir().context("cannot find the current folder")?;
        let told = env::var_os("PWD").or_else(|| before_sudo("PWD")).map(PathBuf::from);
        let here = Self { real, links: Vec::new() };
        // A caller that is no shell leaves a stale one.
        Ok(told.and_then(|told| here.then(&told).ok()).filter(|told| told.real == here.real).unwrap_or(here))
    }

    /// Goes on from here, unless `path` is absolute.
    pub fn then(&self, path: &Path) -> Result<Self> {
        let links = if path.is_absolute() { Vec::new() } else { self.links.clone() };
        let mut route = Self { real: self.real.clone(), links };
        agent_sys::follow_links(&mut route.real, path, &mut route.links)
            .with_context(|| format!("cannot resolve {path:?}"))?;
        Ok(route)
    }

    /// A link's owner proves nothing: one that a sandbox makes in a lent folder can be root's.
    pub fn doubtful_link(&self) -> Option<&PathBuf> {
        self.links.iter().find(|link| !link.parent().is_some_and(is_closed_to_runs))
    }

    pub fn trusted(self) -> Result<PathBuf> {
        if let Some(link) = self.doubtful_link() {
            bail!(
                "a sandbox could have made the symlink {link:?}; if you mean {:?}, give that path",
                self.real
            );
        }
        Ok(self.real)
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn a_link_in_a_folder_for_work_is_refused_wherever_it_is_on_the_way() {
        let folder = tempfile::tempdir().unwrap();
        let top = Route { real: folder.path().canonicalize().unwrap(), links: Vec::new() };
        fs::create_dir(top.real.join("real")).unwrap();
        for (link, target) in [("out", "real"), ("chain", "out"), ("dangling", "real/new"), ("loop", "loop")]
        {
            symlink(target, top.real.join(link)).unwrap();
        }
        let trusted = |from: &Route, path: &str| from.then(path.as_ref()).and_then(Route::trusted);

        assert_eq!(trusted(&top, "./real/../real/new").unwrap(), top.real.join("real/new"));
        for (path, real) in
            [("out", "real"), ("out/new", "real/new"), ("chain/", "real"), ("dangling", "real/new")]
        {
            let error = trusted(&top, path).unwrap_err().to_string();
            assert!(error.contains(&format!("if you mean {:?}", top.real.join(real))), "{error}");
        }
        assert!(trusted(&top, "loop").is_err());

        let inside = top.then("chain".as_ref()).unwrap();
        assert_eq!(inside.links, [top.real.join("chain"), top.real.join("out")]);
        assert!(trusted(&inside, ".").is_err());
        assert_eq!(trusted(&inside, inside.real.to_str().unwrap()).unwrap(), inside.real);
    }

    #[test]
    fn the_systems_own_links_are_trusted() {
        let route = Route { real: "/var/home".into(), links: vec!["/home".into(), "/var/run".into()] };
        assert_eq!(route.doubtful_link(), None);
    }
}
