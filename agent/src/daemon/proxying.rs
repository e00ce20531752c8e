//! Starts the proxy once a policy needs it, keeps its secrets from every sandbox, and hands out its variables.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use agent_api::{Printable, parse_age};
use agent_policy::{PathPattern, Policy};
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Daemon;
use crate::{
    control::Newcomer,
    gateway::{self, Gateway, Variables},
};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Where the proxy listens, once a policy needs it; repeatable. Containers need an address that they can reach
    #[arg(long, default_value = "127.0.0.1:9745", value_name = "ADDR:PORT")]
    proxy_listen: Vec<SocketAddr>,
    /// How long a sandbox's token for the proxy is good, at most
    #[arg(long, default_value = "12h", value_name = "AGE", value_parser = parse_age)]
    token_life: Duration,
}

/// It holds the live page's token too. Every release hides it, so a sandbox that an older one started cannot read that.
pub(super) fn keys_folder(state_dir: &Path) -> PathBuf {
    state_dir.join("proxy")
}

impl super::Options {
    pub(super) fn listens_on_low_port(&self) -> bool {
        self.proxy
            .proxy_listen
            .iter()
            .chain([&self.listen])
            .any(|address| (1..1024).contains(&address.port()))
    }

    pub(super) fn start_proxy(&self) -> Result<Gateway, gateway::Error> {
        let gateway = Gateway::start(
            &self.proxy.proxy_listen,
            Some(&keys_folder(&self.state_dir)),
            agent_sys::TRUST_DIR.into(),
        )?;
        // Each connection through it takes two descriptors.
        let most = getrlimit(Resource::Nofile).maximum;
        if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }) {
            tracing::warn!("cannot raise the limit on open files: {error}");
        }
        gateway.addresses.iter().for_each(|address| tracing::info!("the proxy listens on {address}"));
        Ok(gateway)
    }

    /// What root in any sandbox must not read, whichever policy names it.
    pub(super) fn secrets<'a>(&self, policies: impl Iterator<Item = &'a Policy>) -> Vec<PathPattern> {
        let state_dir = self.state_dir.canonicalize().or_else(|_| std::path::absolute(&self.state_dir));
        let own: Option<Vec<_>> = state_dir.ok().and_then(|state_dir| {
            let folders = [keys_folder(&state_dir), agent_journal::folder(&state_dir)];
            folders.iter().map(|folder| PathPattern::literal(folder.to_str()?).ok()).collect()
        });
        if own.is_none() {
            tracing::warn!(
                "no rule can name {:?}, so add the folder above it to files.secret",
                self.state_dir
            );
        }
        let of_flags = [&self.page.page_token_file, &self.otlp.otlp_headers, &self.alerts.alert_headers];
        let of_flags = of_flags.into_iter().flatten().filter_map(|file| PathPattern::of_file(file));
        let own = own.unwrap_or_default().into_iter().chain(of_flags.flat_map(|file| file.with_real_name()));
        policies.flat_map(Policy::secret_files).chain(own).collect()
    }
}

impl Daemon {
    pub(super) fn start_proxy_for<'a>(
        &mut self,
        mut policies: impl Iterator<Item = &'a Policy>,
    ) -> Result<()> {
        if self.supervisor.gateway.is_none() && policies.any(Policy::needs_proxy) {
            self.supervisor.attach(self.options.start_proxy()?)?;
        }
        Ok(())
    }

    pub(super) fn variables_of_run(&self, policy: &Policy, cgroup: &str) -> Variables {
        let gateway = self.supervisor.gateway.as_ref().filter(|_| policy.needs_proxy());
        let life = self.options.proxy.token_life;
        gateway
            .map(|gateway| gateway.variables(policy, cgroup, gateway.local_address(), life))
            .unwrap_or_default()
    }

    pub(super) fn variables_of(&self, newcomer: &Newcomer) -> Result<Variables> {
        let policies = self.supervisor.enforcer.policies().iter().map(|compiled| &compiled.policy);
        let is_meant = |policy: &&Policy| newcomer.policy.as_ref().is_none_or(|name| *name == policy.name);
        let policy =
            match policies.filter(is_meant).filter(|policy| policy.needs_proxy()).collect::<Vec<_>>()[..] {
                [policy] => policy,
                [] => match &newcomer.policy {
                    Some(name) => bail!("no policy called {} needs the proxy", Printable(name)),
                    None => bail!("no policy needs the proxy"),
                },
                ref several => {
                    let names: Vec<_> = several.iter().map(|policy| policy.name.as_str()).collect();
                    bail!("say with --policy which of these it will get: {}", names.join(", "))
                }
            };
        let longest = self.options.proxy.token_life;
        let life = newcomer.life.unwrap_or(longest);
        ensure!(life <= longest, "the daemon's --token-life allows at most {} seconds", longest.as_secs());
        let gateway = self.supervisor.gateway.as_ref().context("the proxy is not running")?;
        let address = gateway.address_for(newcomer.via).map_err(|cause| anyhow!(cause))?;
        Ok(gateway.variables(policy, &newcomer.sandbox, address, life))
    }
}
