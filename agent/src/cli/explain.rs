//! `paddock explain`. It needs neither root nor BPF, and does no DNS lookup.

use std::{
    io::Write,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
};

use agent_api::{Mode, Printable};
use agent_policy::{
    self, Compiled, PATH_QUESTIONS, PathQuestion, Protocol, Question, SOME_PUBLIC_ADDRESS, STANDARD_STREAMS,
};
use agent_proxy::{self, Host};
use anyhow::{Context, Result, bail, ensure};
use clap::{ArgMatches, Command};
use hyper::Uri;

use super::{FAILED, one_of, output};

#[derive(clap::Args)]
pub struct Options {
    /// The policy to evaluate. Its `match` section is ignored
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// Assume that the path is on a volume or on the host, where `files.containerLayer` does not apply
    #[arg(long, global = true)]
    volume: bool,
    /// Assume that the process runs this program, for rules with `programs`. Repeat it for a program that it starts
    #[arg(long, global = true, value_name = "PATH")]
    program: Vec<PathBuf>,
    #[command(subcommand)]
    operation: Operation,
}

#[derive(clap::Subcommand)]
enum Operation {
    #[command(flatten)]
    OnPath(OnPath),
    /// Check whether a sandbox may connect to this address or host. Put an IPv6 address in brackets: [fd00::1]:443
    Connect {
        /// The destination. A host name is not resolved; see --address
        #[arg(value_name = "HOST:PORT")]
        to: String,
        /// The protocol of the connection
        #[arg(long, default_value = "tcp", value_parser = one_of::<Protocol>(Protocol::ALL.map(Protocol::name)))]
        protocol: Protocol,
        /// The address that the host name is assumed to resolve to [default: some public address]
        #[arg(long, value_name = "ADDR")]
        address: Option<IpAddr>,
    },
    /// Check whether a sandbox may send a DNS query for this name
    Lookup {
        /// The DNS name, as it would appear in the query
        name: String,
    },
    /// Check whether the proxy would forward this HTTP request
    Request {
        /// The HTTP method, such as GET
        method: String,
        /// The URL, starting with http:// or https://
        url: String,
    },
}

/// A subcommand for each of `PATH_QUESTIONS`.
struct OnPath(&'static PathQuestion, PathBuf);

fn path_question(name: &str) -> Option<&'static PathQuestion> {
    PATH_QUESTIONS.iter().find(|question| question.operation.name() == name)
}

impl clap::Subcommand for OnPath {
    fn augment_subcommands(command: Command) -> Command {
        let path = clap::arg!(path: <PATH> "The path to check. It need not exist")
            .value_parser(clap::value_parser!(PathBuf));
        command.subcommands(
            PATH_QUESTIONS.iter().map(|it| Command::new(it.operation.name()).about(it.help).arg(&path)),
        )
    }

    fn augment_subcommands_for_update(command: Command) -> Command {
        Self::augment_subcommands(command)
    }

    fn has_subcommand(name: &str) -> bool {
        path_question(name).is_some()
    }
}

impl clap::FromArgMatches for OnPath {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let found = matches
            .subcommand()
            .and_then(|(name, own)| Some(Self(path_question(name)?, own.get_one("path").cloned()?)));
        found.ok_or_else(|| clap::Error::new(clap::error::ErrorKind::InvalidSubcommand))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}

/// Returns the path that the kernel would check: absolute, with this machine's symlinks resolved.
fn real_path(path: &Path) -> Result<PathBuf> {
    let mut real = PathBuf::new();
    std::path::absolute(path)
        .and_then(|path| agent_sys::follow_links(&mut real, &path, &mut Vec::new()))
        .with_context(|| format!("cannot resolve {path:?}"))?;
    Ok(real)
}

pub fn run(options: Options) -> Result<u8> {
    let policy = Arc::new(Compiled::new(agent_policy::load_one(&options.policy)?)?);
    let programs = options.program.iter().map(|path| real_path(path)).collect::<Result<Vec<_>>>()?;
    let policy = policy.for_tags(policy.tags_after(&programs));
    let (description, question) = match options.operation {
        Operation::OnPath(OnPath(PathQuestion { operation, access, .. }, path)) => {
            // Following the link would find this process's own stream.
            let is_stream = STANDARD_STREAMS.iter().any(|stream| path == Path::new(stream));
            let real = if is_stream { path } else { real_path(&path)? };
            let in_layer = policy.policy.has_writable_layer() && !options.volume;
            let question = if in_layer { Question::LayerFile } else { Question::File };
            (format!("{operation} {}", real.display()), question(real, *access))
        }
        Operation::Connect { to, protocol, address } => connection(&to, protocol, address)?,
        Operation::Lookup { name } => (format!("lookup {name}"), Question::Lookup(host_name(&name)?)),
        Operation::Request { method, url } => (format!("request {method} {url}"), request(&method, &url)?),
    };
    let answer = policy.explain(
        &question,
        &agent_dataplane::host::node_addresses().context("cannot list this machine's addresses")?,
    );

    let mut out = output::stdout();
    writeln!(
        out,
        "{}: {}",
        if answer.refusal.is_some() { "denied" } else { "allowed" },
        Printable(&description)
    )?;
    writeln!(out, "  rule: {}", Printable(&answer.rule.to_string()))?;
    if let (Question::Request { host, port, .. }, None) = (&question, answer.refusal) {
        for credential in policy.credentials_for_any_program(host, *port) {
            let is_sent = policy.credentials_at(host, *port).any(|sent| sent == credential);
            let heading =
                if is_sent { "credential" } else { "credential withheld, as it is for other programs" };
            writeln!(
                out,
                "  {heading}: {} from {}",
                credential.header,
                Printable(&credential.source.to_string())
            )?;
        }
    }
    if let Question::LayerFile(path, access) = question
        && answer.refusal.is_none()
        && policy.explain(&Question::File(path, access), &[]).refusal.is_some()
    {
        writeln!(
            out,
            "  only in a container's layer; on a volume or on the host it is denied, as --volume shows"
        )?;
    }
    let Some(kind) = answer.refusal else { return Ok(0) };
    writeln!(out, "  reason: {}", kind.labels().1.name())?;
    if let Some(remedy) = &answer.remedy {
        writeln!(out, "  to allow it, {}", Printable(remedy))?;
    }
    if answer.mode == Mode::Audit {
        writeln!(out, "  the policy is in audit mode, so this would be recorded and not stopped")?;
    }
    Ok(FAILED)
}

fn host_name(text: &str) -> Result<String> {
    match Host::parse(text) {
        Some(Host::Name(name)) => Ok(name),
        _ => bail!("{text:?} is not a host name"),
    }
}

fn connection(to: &str, protocol: Protocol, address: Option<IpAddr>) -> Result<(String, Question)> {
    if let Ok(to) = to.parse::<SocketAddr>() {
        ensure!(address.is_none(), "--address applies only to a host name, and {to} is already an address");
        let question = Question::Connect { address: to.ip(), port: to.port(), protocol };
        return Ok((format!("connect {to}/{protocol}"), question));
    }
    let parts = to.rsplit_once(':').and_then(|(name, port)| Some((name, port.parse().ok()?)));
    let (name, port) = parts.with_context(|| format!("{to:?} is neither ADDR:PORT nor HOST:PORT"))?;
    let name = host_name(name)?;
    let address = address.or((name == "localhost").then_some(std::net::Ipv4Addr::LOCALHOST.into()));
    let at = address.map_or("a public address".to_owned(), |address| address.to_string());
    let address = address.unwrap_or(SOME_PUBLIC_ADDRESS.into());
    Ok((
        format!("connect {name}:{port}/{protocol} at {at}"),
        Question::ConnectByName { name, address, port, protocol },
    ))
}

fn request(method: &str, url: &str) -> Result<Question> {
    let url: Uri = url.parse().with_context(|| format!("{url:?} is not a URL"))?;
    let default_port = match url.scheme_str() {
        Some("https") => 443,
        Some("http") => 80,
        _ => bail!("the URL must start with https:// or http://"),
    };
    Ok(Question::Request {
        host: host_name(url.host().unwrap_or_default())?,
        port: url.port_u16().unwrap_or(default_port),
        method: method.to_ascii_uppercase(),
        path: agent_proxy::normalise_path(url.path())?,
    })
}
