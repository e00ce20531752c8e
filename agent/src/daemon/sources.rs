//! Where the daemon's policies come from: the files, or the last good set while the files are wrong.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use agent_policy::{self, Compiled, Homes, Policy, Stamp};
use agent_sys::{self, WholeFile};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::{error, warn};

use super::{Options, versioned};
use crate::{discovery::Cgroups, enforcer::Enforcer, kernel::Requirement};

const FILE: &str = "policies.json";
const FORMAT: u32 = 1;
/// A ConfigMap's files change all at once, but are read one by one.
const READINGS: usize = 3;
const RESCAN_HOMES_EVERY: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    /// A daemon that is given other files is not meant to go on with these.
    paths: Vec<String>,
    policies: Vec<Policy>,
}

#[derive(Default)]
pub struct Sources {
    /// Why the files are not what is in force.
    pub rejection: Option<String>,
    /// Those in force.
    pub good: Vec<Arc<Compiled>>,
    read: Stamp,
    seen: Stamp,
    /// As the policies in force know them.
    homes: Arc<Homes>,
}

impl Sources {
    pub fn read(&mut self, options: &Options) -> Result<Vec<Arc<Compiled>>> {
        self.homes = Homes::rescan();
        for _ in 0..READINGS {
            self.read = Stamp::of(&options.policy);
            let policies = agent_policy::load(&options.policy);
            if Stamp::of(&options.policy) == self.read {
                return compile(policies?, options);
            }
        }
        anyhow::bail!("the policy files kept changing while they were read")
    }

    pub fn read_or_recall(&mut self, options: &Options) -> Result<Vec<Arc<Compiled>>> {
        self.read(options).or_else(|rejection| match recall(options) {
            Ok(Some(policies)) => {
                error!("starting with the last good policies: {rejection:#}");
                self.rejection = Some(format!("{rejection:#}"));
                Ok(policies)
            }
            Ok(None) => Err(rejection),
            Err(error) => {
                warn!("cannot fall back on the last good policies: {error:#}");
                Err(rejection)
            }
        })
    }

    /// True once a change has stood from one call to the next, as half a file may be a valid policy too.
    pub fn have_changed(&mut self, options: &Options) -> bool {
        let earlier = std::mem::replace(&mut self.seen, Stamp::of(&options.policy));
        self.seen == earlier && self.seen != self.read
    }

    /// The policies in force, compiled anew, if a scan has found that the host's homes have changed.
    pub fn follow_homes(&mut self, options: &Options) -> Option<Result<Vec<Arc<Compiled>>>> {
        let earlier = std::mem::replace(&mut self.homes, Homes::of_host());
        let policies = self.good.iter().map(|compiled| compiled.policy.clone());
        (earlier != self.homes).then(|| compile(policies.collect(), options))
    }
}

/// On a thread of its own, as a home's file server may hang.
pub fn keep_scanning_homes() {
    thread::spawn(|| {
        loop {
            thread::sleep(RESCAN_HOMES_EVERY);
            Homes::rescan();
        }
    });
}

fn compile(policies: Vec<Policy>, options: &Options) -> Result<Vec<Arc<Compiled>>> {
    let mut for_pods = policies.iter().filter_map(|policy| Some((policy, policy.pods.first()?)));
    if let (Some((policy, first)), None) = (for_pods.next(), &options.kubernetes.kubernetes_node) {
        return Err(policy
            .error(first.position, "only a daemon with --kubernetes-node can match pods")
            .into());
    }
    let hidden = options.secrets(policies.iter());
    let compiled = policies
        .into_iter()
        .map(|policy| Compiled::new(Policy { hidden: hidden.clone(), ..policy }).map(Arc::new));
    let compiled = compiled.collect::<Result<Vec<_>, _>>()?;
    // Where this host is unfit, there is nothing to check against, and the daemon's start says so.
    if [Requirement::Root, Requirement::HostNamespaces].iter().all(|needed| needed.check().is_ok())
        && Cgroups::find().is_some()
    {
        Enforcer::select(&compiled)?;
    }
    Ok(compiled)
}

fn absolute_paths(options: &Options) -> Vec<String> {
    let absolute = |path: &PathBuf| std::path::absolute(path).unwrap_or_else(|_| path.clone());
    options
        .policy
        .iter()
        .map(|path| absolute(path).components().collect::<PathBuf>().display().to_string())
        .collect()
}

fn recall(options: &Options) -> Result<Option<Vec<Arc<Compiled>>>> {
    let file = options.state_dir.join(FILE);
    if !file.exists() {
        return Ok(None);
    }
    let stored: Stored = versioned::read(&file, FORMAT)?;
    (stored.paths == absolute_paths(options)).then(|| compile(stored.policies, options)).transpose()
}

/// Call it once they are in force. A failure costs only the fallback.
pub fn remember(policies: &[Arc<Compiled>], options: &Options) {
    let policies = policies.iter().map(|compiled| compiled.policy.clone()).collect();
    let stored = Stored { format: FORMAT, paths: absolute_paths(options), policies };
    if let Err(error) = replace(&options.state_dir, &stored) {
        warn!("a restart may not find the last good policies: {error:#}");
    }
}

/// It must outlast a loss of power, after which no pin holds the policies either.
fn replace(folder: &Path, stored: &Stored) -> Result<()> {
    agent_sys::make_private_folder(folder)?;
    Ok(WholeFile::PRIVATE.replace(&folder.join(FILE), &serde_json::to_vec(stored)?)?)
}
