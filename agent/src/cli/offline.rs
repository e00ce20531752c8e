//! `check` and `explain`, which need neither root nor a kernel.

use std::{
    collections::HashSet,
    io::{self, Write},
    net::SocketAddr,
    path::{self, Path, PathBuf},
    sync::Arc,
};

use agent_common::files::Access;
use anyhow::{Context, Result};

use super::{BAD_INPUT, FAILED};
use crate::{
    discovery,
    model::{Mode, Printable},
    policy::{self, Compiled, Protocol, Question, Selection},
};

#[derive(clap::Args)]
pub struct ExplainOptions {
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    #[command(subcommand)]
    act: Act,
}

#[derive(clap::Subcommand)]
enum Act {
    /// May a sandbox write, create or remove this path?
    Write { path: PathBuf },
    /// May a sandbox read this path?
    Read { path: PathBuf },
    /// May a sandbox reach this address? An IPv6 one goes in brackets: [fd00::1]:443
    Connect {
        #[arg(value_name = "ADDR:PORT")]
        to: SocketAddr,
        #[arg(long, default_value = "tcp")]
        protocol: Protocol,
    },
}

/// Checks each argument on its own, as a daemon that was given only that would.
pub fn check(files: &[PathBuf]) -> Result<u8> {
    let compile = |file: &PathBuf| -> Result<_, policy::Error> {
        let policies = policy::load(std::slice::from_ref(file))?.into_iter();
        let policies =
            policies.map(|policy| Compiled::new(policy).map(Arc::new)).collect::<Result<Vec<_>, _>>()?;
        Ok((Selection::new(&policies)?, policies))
    };
    let (mut code, mut names) = (0, HashSet::new());
    for file in files {
        match compile(file) {
            Ok((selection, policies)) => {
                for policy in policies.iter().map(|compiled| &compiled.policy) {
                    writeln!(io::stdout(), "{}: policy {} is valid", Printable(&policy.source), policy.name)?;
                    if !names.insert(policy.name.clone()) {
                        writeln!(
                            io::stderr(),
                            "warning: one daemon cannot take two policies named {}",
                            policy.name
                        )?;
                    }
                    policy
                        .warnings(false)
                        .iter()
                        .try_for_each(|warning| writeln!(io::stderr(), "warning: {warning}"))?;
                }
                for shadow in selection.shadows {
                    writeln!(
                        io::stderr(),
                        "warning: policy {} loses {} to policy {}",
                        shadow.policy,
                        shadow.cgroup,
                        shadow.by
                    )?;
                }
            }
            Err(error) => {
                code = BAD_INPUT;
                writeln!(io::stderr(), "{error}")?;
            }
        }
    }
    Ok(code)
}

pub fn explain(options: ExplainOptions) -> Result<u8> {
    let policy = Compiled::new(policy::load_one(&options.policy)?)?;
    let about_file = |verb: &str, path: &Path, access| -> Result<_> {
        // These lead to wherever this process's own streams go.
        let is_stream = ["/dev/stdout", "/dev/stderr"].iter().any(|stream| path == Path::new(stream));
        let real = if is_stream { path.to_owned() } else { real_path(path)? };
        Ok((format!("{verb} {}", real.display()), Question::File(real, access)))
    };
    let (act, question) = match options.act {
        Act::Write { path } => about_file("write", &path, Access::Write)?,
        Act::Read { path } => about_file("read", &path, Access::Read)?,
        Act::Connect { to, protocol } => (
            format!("connect {to}/{protocol}"),
            Question::Connect { address: to.ip(), port: to.port(), protocol },
        ),
    };
    let answer = policy
        .explain(&question, &discovery::node_addresses().context("cannot list this machine's addresses")?);

    let mut out = io::stdout();
    writeln!(out, "{}: {}", if answer.refusal.is_some() { "denied" } else { "allowed" }, Printable(&act))?;
    writeln!(out, "  rule: {}", Printable(&answer.rule))?;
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

/// The name that the kernel would judge: absolute, and after the symlinks that exist on this machine.
pub fn real_path(path: &Path) -> Result<PathBuf> {
    let mut real = PathBuf::new();
    for component in path::absolute(path).with_context(|| format!("cannot resolve {path:?}"))?.components() {
        if component == path::Component::ParentDir {
            real.pop();
        } else {
            real.push(component);
            real = real.canonicalize().unwrap_or(real);
        }
    }
    Ok(real)
}
