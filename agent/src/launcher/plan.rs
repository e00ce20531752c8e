//! What is settled before the sandbox exists: its user, its policy, its home and its mounts.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{
    Job,
    environment::{self, Environment},
    git::{
        self, Identity, Repository,
        config::{self, Setting},
    },
    grants::Grants,
    home::{self, OwnHome},
    mounts::{self, Layout},
    seccomp::Reach,
    user::User,
    width::{is_below, too_wide},
    workspace::{Surroundings, Workspace},
};
use crate::{
    discovery::Cgroups,
    policy::{Homes, Policy, ReadDefault, TOOLCHAINS},
    sys::Confinement,
};

const OWN_HOME: &str = "paddock-home";

pub struct Plan {
    pub user: User,
    pub workspace: Workspace,
    layout: Layout,
    search_path: Vec<PathBuf>,
    reach: Reach,
}

impl Plan {
    /// Completes the policy.
    pub fn make(policy: &mut Policy, job: &Job) -> Result<Self> {
        let (user, current) =
            (User::choose(job.user.as_ref(), &job.current_folder)?, &job.current_folder.real);
        let owner = user.tools_home(job.user.is_some());
        let home = owner.as_ref().map(|home| &*home.path);
        (policy.homes, policy.is_of_run) = (Some(Homes::scan(home)), true);

        let repository = Repository::around(current);
        let git_settings = owner.as_ref().map(|home| git::settings_of(home, current)).unwrap_or_default();
        let mut identity = Identity::new(git_settings.clone(), home.unwrap_or("/nonexistent".as_ref()));
        let search_path = environment::search_path(home.into_iter().flat_map(home::program_directories));
        let with_tools = home.filter(|_| policy.read_default == ReadDefault::Allow);
        let toolchains = with_tools.map(toolchains_in).unwrap_or_default();
        let mut readable = Vec::from_iter(identity.files.iter().flat_map(fs::canonicalize));
        readable.extend(toolchains.iter().map(|(_, real)| real.clone()));
        readable.extend(with_tools.iter().flat_map(|home| programs_in(home, &search_path)));
        readable.retain(|path| {
            too_wide(path, &user).is_none_or(|_| home.is_some_and(|home| is_below(path, home)))
        });

        let grants = Grants::add_to(policy, job, &user, repository.as_ref(), &readable)?;
        let surroundings = Surroundings {
            home,
            git_settings: &git_settings,
            repository: repository.as_ref(),
            scratch: &grants.scratch,
        };
        let workspace = Workspace::protect(policy, &surroundings)?;

        let replaced = repository
            .as_ref()
            .and_then(config_without_credentials)
            .filter(|(file, _)| workspace.protects(file));
        // Git distrusts a working tree that is another's, as root's is to `nobody`.
        let of_another = repository.filter(|found| {
            found.top != *current && owner.as_ref().is_some_and(|owner| owner.uid != user.uid.as_raw())
        });
        identity
            .settings
            .extend(of_another.map(|found| Setting::new("safe.directory", found.top.to_string_lossy())));
        let own_home = OwnHome {
            path: grants.scratch[0].join(OWN_HOME),
            git_config: config::write(&identity.settings),
            toolchains,
        };
        Ok(Self {
            user,
            workspace,
            layout: Layout { grants, own_home, replaced },
            search_path,
            reach: Reach::of(policy),
        })
    }

    pub fn environment(&self) -> Result<Environment> {
        let Layout { grants, own_home, .. } = &self.layout;
        let home = grants.real_home.as_ref().unwrap_or(&own_home.path);
        let mut environment = Environment::basic(env::vars_os(), &self.user.name, home);
        environment
            .set("PATH", env::join_paths(&self.search_path).context("the user's home cannot be in PATH")?);
        if grants.real_home.is_some() {
            environment.set("GIT_CONFIG_GLOBAL", own_home.git_config_file());
        }
        Ok(environment)
    }

    pub fn confinement(&self, cgroups: &Cgroups, cgroup: &str, tmpfs_bytes: u64) -> Result<Confinement> {
        let view = mounts::build(&self.layout, &self.user, tmpfs_bytes)
            .context("cannot set up the sandbox's mounts")?;
        let bars_set_id = view.maps_owners || self.user.uid.is_root() || self.user.gid.is_root();
        Ok(Confinement {
            mount_namespace: view.namespace,
            folder: view.current,
            uid: self.user.uid,
            gid: self.user.gid,
            filters: self.reach.filters(bars_set_id).context("cannot build the seccomp filter")?,
            cgroup_procs: cgroups.entrance(cgroup)?,
        })
    }
}

fn toolchains_in(home: &Path) -> Vec<(&'static str, PathBuf)> {
    TOOLCHAINS.iter().filter_map(|&name| Some((name, home.join(name).canonicalize().ok()?))).collect()
}

/// The directories of `PATH` that lie in the home, and the libraries beside them. An earlier sandbox may have put a symlink there.
fn programs_in(home: &Path, search_path: &[PathBuf]) -> Vec<PathBuf> {
    let libraries = |programs: &PathBuf| {
        programs
            .parent()
            .filter(|&prefix| prefix != home && programs.ends_with("bin"))
            .map(|prefix| prefix.join("lib"))
    };
    let directories =
        search_path.iter().flat_map(|programs| [Some(programs.clone()), libraries(programs)]).flatten();
    directories
        .filter(|path| is_below(path, home) && path.canonicalize().is_ok_and(|real| real == *path))
        .collect()
}

/// CI jobs and `git clone` leave tokens in a repository's own configuration.
fn config_without_credentials(repository: &Repository) -> Option<(PathBuf, String)> {
    let file = repository.common_dir.join("config");
    let text = git::read_small(&file).filter(|text| {
        !file.is_symlink() && crate::policy::holds_credential(&String::from_utf8_lossy(text))
    })?;
    Some((file, config::write(&git::without_credentials(&config::parse(&text).ok()?)?)))
}
