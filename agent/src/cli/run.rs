//! `paddock run`: builds a policy from a file and flags, and passes it to the launcher.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use agent_api::NAME_LABEL;
use agent_policy::{
    self, Destination, Located, PathList, PathPattern, PathRule, Policy, Resolvers, SourceFile,
};
use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::{
    launcher::{self, Cpus, Job, Limits, Memory, ResolvedPath, UserChoice, Variable},
    proxy::UpstreamOptions,
};

/// Labels are limited because every event carries a copy of them.
const MAX_LABELS: usize = 32;
const MAX_LABEL_KEY_BYTES: usize = 128;
const MAX_LABEL_VALUE_BYTES: usize = 256;
const MAX_NAME_BYTES: usize = 63;

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    if !(1..=MAX_LABEL_KEY_BYTES).contains(&key.len())
        || !key.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
    {
        return Err(format!("a key is 1 to {MAX_LABEL_KEY_BYTES} letters, digits, `-`, `_`, `.` or `/`"));
    }
    if value.len() > MAX_LABEL_VALUE_BYTES {
        return Err(format!("a value has at most {MAX_LABEL_VALUE_BYTES} bytes"));
    }
    Ok((key.to_owned(), value.to_owned()))
}

/// A name that is a number could be mistaken for a sandbox's id.
fn name(text: &str) -> Result<String, String> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if is_plain && text.len() <= MAX_NAME_BYTES && text.starts_with(|c: char| c.is_ascii_alphabetic()) {
        return Ok(text.to_owned());
    }
    Err(format!(
        "a name starts with a letter, and is at most {MAX_NAME_BYTES} letters, digits, `-`, `_` or `.`"
    ))
}

/// Adds the arguments of `--registry`. clap would quote one in its error, with any password in it.
fn add_registries(policy: &mut Policy, arguments: &[String]) -> Result<()> {
    for argument in arguments {
        let (profile, url) = (argument.split_once('=').filter(|(profile, _)| !profile.contains(':')))
            .context("--registry takes PROFILE=URL, as in python=https://packages.example.org/simple")?;
        let url = url.parse().map_err(|cause| anyhow!("--registry: {cause}"))?;
        let urls = policy.registries.entry(profile.to_owned());
        urls.or_insert(Located { value: Vec::new(), position: None }).value.push(url);
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Options {
    /// The policy to apply. Its `match` section is ignored. The current directory and /tmp are writable with or without
    /// a policy
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Add the rules of this profile, such as claude-code or python; repeatable. `paddock profiles` lists them
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    profile: Vec<String>,
    /// Allow a language's profile downloads from this package registry; repeatable [default: the one that the tool is
    /// configured with]
    #[arg(long, value_name = "PROFILE=URL")]
    registry: Vec<String>,
    /// A name for the sandbox, which events show and the other commands take
    #[arg(long, value_name = "NAME", value_parser = name)]
    name: Option<String>,
    /// Also allow reading this directory, which is needed inside home directories; repeatable
    #[arg(long, value_name = "DIR")]
    read: Vec<PathBuf>,
    /// Also allow writing to this directory; repeatable
    #[arg(long, value_name = "DIR")]
    write: Vec<PathBuf>,
    /// Do not make the current directory writable
    #[arg(long)]
    no_write_cwd: bool,
    /// Also allow connections to this host, address or CIDR range, such as example.org:443, 10.0.0.5:5432 or
    /// [fd00::/8]:443; repeatable
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<Destination>,
    /// Add this label to each of the sandbox's events, to link them to a task or a tool call; repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// Run the command as this user, by name or id [default: the user who ran sudo, else the current directory's owner,
    /// else nobody]
    #[arg(long, value_name = "USER[:GROUP]")]
    user: Option<UserChoice>,
    /// Set this environment variable, or pass on its current value if none is given; repeatable
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(Variable::parse))]
    env: Vec<Variable>,
    /// The memory limit, such as 512M or 2G. The sandbox cannot use swap
    #[arg(long, value_name = "SIZE")]
    memory: Option<Memory>,
    /// The CPU limit, as a number of CPUs, such as 1.5
    #[arg(long, value_name = "NUMBER")]
    cpus: Option<Cpus>,
    /// Terminate the command after this time, such as 30s or 5m, and exit 124
    #[arg(long, value_name = "TIME", value_parser = launcher::parse_timeout)]
    timeout: Option<Duration>,
    #[command(flatten)]
    upstream: UpstreamOptions,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub async fn run(options: Options) -> Result<u8> {
    let mut policy = match &options.policy {
        Some(file) => agent_policy::load_without_profiles(file)?,
        None => Policy::named("run", "the command line"),
    };
    let current_directory = ResolvedPath::current_directory()?;
    // If `--policy` is a directory, this is the one file in it that held a policy.
    let policy_file =
        options.policy.map(|path| if path.is_dir() { policy.source.clone().into() } else { path });
    let policy_file = policy_file.map(|file| current_directory.join(&file)).transpose()?;
    policy.file_of_run = policy_file.as_ref().and_then(|file| SourceFile::of(&file.real));
    let profiles = options.profile.into_iter().map(|name| Located { value: name, position: None });
    policy.wanted_profiles.names.extend(profiles);
    add_registries(&mut policy, &options.registry)?;
    for (flag, list, directories) in
        [("--read", PathList::Read, &options.read), ("--write", PathList::Write, &options.write)]
    {
        for directory in directories {
            let real = current_directory.join(directory).and_then(ResolvedPath::trusted);
            let real = real.with_context(|| format!("{flag} {directory:?}"))?;
            let pattern =
                real.to_str().context("it is not UTF-8").and_then(|path| Ok(PathPattern::literal(path)?));
            let pattern = pattern.with_context(|| format!("{flag} {real:?}"))?;
            policy.paths.push(Located { value: PathRule { list, pattern }, position: None });
        }
    }
    let upstream_proxy = options.upstream.check()?;
    if let Some(file) = &options.upstream.upstream_proxy_auth {
        policy.hidden.extend(PathPattern::of_file(file).iter().flat_map(PathPattern::with_resolved_path));
    }
    for destination in options.allow {
        match destination {
            Destination::Address(rule) => policy.allow.push(rule),
            Destination::Host(rule) => {
                policy.hosts.push(Located { value: rule, position: None });
                if policy.resolvers == Resolvers::Listed(Vec::new()) {
                    policy.resolvers = Resolvers::Auto(None);
                }
            }
        }
    }
    for (key, value) in
        options.name.map(|name| (NAME_LABEL.to_owned(), name)).into_iter().chain(options.label)
    {
        ensure!(policy.labels.insert(key.clone(), value).is_none(), "--label {key} is given twice");
    }
    ensure!(policy.labels.len() <= MAX_LABELS, "a run takes at most {MAX_LABELS} labels");

    let (program, arguments) = options.command.split_first().context("no command was given")?;
    let job = Job {
        program: program.clone(),
        arguments: arguments.to_vec(),
        user: options.user,
        variables: options.env,
        policy_file,
        current_directory,
        writes_current_directory: !options.no_write_cwd,
        limits: Limits { memory: options.memory, cpus: options.cpus, timeout: options.timeout },
        upstream_proxy,
    };
    launcher::run(policy, &job).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_a_name_an_address_or_a_prefix() {
        let shown = |text: &str| match text.parse() {
            Ok(Destination::Address(rule)) => rule.to_string(),
            Ok(Destination::Host(rule)) => rule.to_string(),
            Err(cause) => cause,
        };
        assert_eq!(shown("Example.org:443"), r#"{ host: "example.org", ports: [443] }"#);
        assert_eq!(shown("*.example.org"), r#"{ host: "*.example.org" }"#);
        assert_eq!(shown("fd00::a"), r#"{ cidr: "fd00::a/128" }"#);
        assert_eq!(shown("10.0.0.0/8:80"), "{ cidr: 10.0.0.0/8, ports: [80] }");
        assert!(shown("https://example.org:443/").contains("no scheme"));
    }

    #[test]
    fn a_label_is_split_at_its_first_equals_sign() {
        assert_eq!(label("tool.call=a=b"), Ok(("tool.call".to_owned(), "a=b".to_owned())));
        assert!(
            ["task", "=a", "a b=c", &format!("a={}", "b".repeat(257))]
                .iter()
                .all(|text| label(text).is_err())
        );
    }
}
