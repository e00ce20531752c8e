//! Everything that is decided before the sandbox exists: its user, its policy, its home and its mounts.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use agent_dataplane::Cgroups;
use agent_policy::{Homes, PathList, PathPattern, Policy, ReadDefault};
use agent_sys::Confinement;
use anyhow::{Context, Result};

use super::{
    Job,
    broad_directories::{is_below, too_broad},
    copies,
    environment::{self, Environment},
    git::{
        self, Identity, Repository,
        config::{self, Setting},
    },
    grants::Grants,
    home::{self, OwnHome},
    installs::Installs,
    mounts::{self, Layout},
    profiles::Profiles,
    seccomp::FilterConfig,
    tools,
    user::User,
    workspace::{Workspace, WorkspaceContext},
};

const OWN_HOME: &str = "paddock-home";
const SSH_AGENT: &str = "SSH_AUTH_SOCK";

pub struct Plan {
    pub user: User,
    pub workspace: Workspace,
    pub profiles: Profiles,
    layout: Layout,
    search_path: Vec<PathBuf>,
    /// Whether a repository's own settings may turn on signing. The sandbox has no key, so that is overridden.
    asks_to_sign: bool,
    /// The socket of the caller's ssh-agent, if the policy lists it.
    ssh_agent: Option<OsString>,
    filter_config: FilterConfig,
}

impl Plan {
    /// Plans the sandbox, and adds the resulting rules to `policy`.
    pub fn make(policy: &mut Policy, job: &Job) -> Result<Self> {
        let (user, current) =
            (User::choose(job.user.as_ref(), &job.current_directory)?, &job.current_directory.real);
        let owner = user.tools_home(job.user.is_some());
        let home = owner.as_ref().map(|home| &*home.path);
        (policy.homes, policy.is_of_run) = (Some(Homes::scan(home)), true);
        let profiles = Profiles::merge(policy, &user, owner.as_ref())?;
        policy.warnings(false).iter().for_each(|warning| tracing::warn!("{warning}"));
        let installs = Installs::of(policy)?;

        let repository = Repository::around(current);
        let git_settings = owner.as_ref().map(|home| git::settings_of(home, current)).unwrap_or_default();
        let mut identity = Identity::new(git_settings.clone(), home.unwrap_or("/nonexistent".as_ref()));
        let search_path = environment::search_path(home.into_iter().flat_map(home::program_directories));
        let with_tools = owner.as_ref().filter(|_| policy.read_default == ReadDefault::Allow);
        let mut toolchains = with_tools.map(tools::toolchains).unwrap_or_default();
        let of_git =
            |home| identity.files.iter().filter_map(move |file| tools::trusted_user_path(home, file));
        let mut readable = Vec::from_iter(owner.iter().flat_map(of_git));
        readable.extend(toolchains.iter().filter(|it| it.is_granted).map(|it| it.real.clone()));
        readable.extend(with_tools.iter().flat_map(|home| tools::programs(home, &search_path)));
        readable.retain(|path| {
            too_broad(path, &user).is_none_or(|_| home.is_some_and(|home| is_below(path, home)))
        });

        let mut grants = Grants::add_to(policy, job, &user, repository.as_ref(), &readable)?;
        grants.real_home.take_if(|_| profiles.needs_own_home);
        toolchains.extend(profiles.links.iter().cloned());
        let scratch = Vec::from_iter(grants.scratch.iter().chain(profiles.state_directories()).cloned());
        let context = WorkspaceContext {
            home,
            git_settings: &git_settings,
            repository: repository.as_ref(),
            scratch: &scratch,
        };
        let workspace = Workspace::protect(policy, &context)?;

        let mut copies = copies::of_git(policy, workspace.git_configs().cloned())?;
        copies.extend(copies::of_yarn(policy, current, home));
        copies.extend(copies::of_accounts(&user));
        let asks_to_sign = workspace
            .git_configs()
            .flat_map(|file| git::read_small(file))
            .any(|text| String::from_utf8_lossy(&text).to_ascii_lowercase().contains("gpgsign"));
        // Git distrusts a working tree that another user owns, such as root's when it runs as `nobody`.
        let foreign_repository = repository.filter(|found| {
            found.top != *current && owner.as_ref().is_some_and(|owner| owner.uid != user.uid.as_raw())
        });
        identity.settings.extend(
            foreign_repository.map(|found| Setting::new("safe.directory", found.top.to_string_lossy())),
        );
        let own_home = OwnHome {
            path: grants.scratch[0].join(OWN_HOME),
            git_config: config::write(&identity.settings),
            toolchains,
        };
        Ok(Self {
            user,
            workspace,
            profiles,
            layout: Layout { grants, own_home, copies, installs },
            asks_to_sign,
            search_path,
            ssh_agent: environment::of_caller(SSH_AGENT)
                .filter(|socket| is_listed_socket(policy, socket.as_ref())),
            filter_config: FilterConfig::of(policy),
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
        } else {
            // Java takes the home from the account, whatever `HOME` says.
            environment.set("MAVEN_OPTS", format!("-Duser.home={}", home.display()));
            environment.set("GRADLE_USER_HOME", home.join(".gradle"));
        }
        self.profiles.variables(home).for_each(|(name, value)| environment.set(name, value));
        self.ssh_agent.iter().for_each(|socket| environment.set(SSH_AGENT, socket));
        if self.asks_to_sign {
            environment.set("GIT_CONFIG_PARAMETERS", "'commit.gpgsign=false' 'tag.gpgsign=false'");
        }
        Ok(environment)
    }

    pub fn confinement(&self, cgroups: &Cgroups, cgroup: &str, tmpfs_bytes: u64) -> Result<Confinement> {
        let view = mounts::build(&self.layout, &self.user, tmpfs_bytes)
            .context("cannot set up the sandbox's mounts")?;
        let forbids_set_id = view.has_idmapped_mount || self.user.uid.is_root() || self.user.gid.is_root();
        Ok(Confinement {
            mount_namespace: view.namespace,
            working_directory: view.current,
            uid: self.user.uid,
            gid: self.user.gid,
            filters: self.filter_config.filters(forbids_set_id).context("cannot build the seccomp filter")?,
            cgroup_procs: cgroups.open_procs(cgroup)?,
        })
    }
}

fn is_listed_socket(policy: &Policy, socket: &Path) -> bool {
    let socket = socket.canonicalize().ok().and_then(|real| PathPattern::of_file(&real));
    socket.is_some_and(|socket| policy.listed(PathList::UnixSockets).any(|listed| listed.covers(&socket)))
}
