//! `paddock run`: makes a policy from a file and flags, and hands it to the launcher.

use std::{ffi::OsString, path::PathBuf};

use agent_common::limits;
use anyhow::{Context, Result, ensure};

use super::offline::real_path;
use crate::{
    launcher,
    policy::{self, AddressRule, Located, PathList, PathPattern, PathRule, Policy},
};

#[derive(clap::Args)]
pub struct Options {
    /// The policy to apply, whatever its `match` says [default: nothing is allowed]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Also allow writing here; repeatable
    #[arg(long, value_name = "DIR")]
    write: Vec<PathBuf>,
    /// Also allow this address or prefix, as in 10.0.0.5:5432 or [fd00::/8]:443; repeatable
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<AddressRule>,
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub async fn run(options: Options) -> Result<u8> {
    let mut policy = match &options.policy {
        Some(file) => policy::load_one(file)?,
        None => Policy::named("run", "the command line"),
    };
    for folder in &options.write {
        let real = real_path(folder)?;
        let pattern =
            real.to_str().context("it is not UTF-8").and_then(|path| Ok(PathPattern::literal(path)?));
        let pattern = pattern.with_context(|| format!("--write {real:?}"))?;
        policy.paths.push(Located { value: PathRule { list: PathList::Write, pattern }, position: None });
    }
    policy.allow.extend(options.allow);
    ensure!(policy.paths.len() <= limits::PATHS, "a policy takes at most {} paths", limits::PATHS);
    ensure!(
        policy.allow.len() + policy.deny.len() <= limits::PREFIXES,
        "a policy takes at most {} prefixes",
        limits::PREFIXES
    );
    policy.warnings(false).iter().for_each(|warning| tracing::warn!("{warning}"));

    let (program, arguments) = options.command.split_first().context("no command was given")?;
    launcher::run(policy, program, arguments).await
}
