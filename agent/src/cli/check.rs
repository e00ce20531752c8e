//! `paddock check`. It needs neither root nor BPF.

use std::{collections::HashSet, io::Write, path::PathBuf, sync::Arc};

use agent_api::Printable;
use agent_policy::{self, Compiled, Selection};
use anyhow::Result;

use super::{BAD_INPUT, output};

/// Validates each argument separately, as if a daemon had been given only that one.
pub fn run(files: &[PathBuf]) -> Result<u8> {
    let compile = |file: &PathBuf| -> Result<_, agent_policy::Error> {
        let policies = agent_policy::load(std::slice::from_ref(file))?.into_iter();
        let policies =
            policies.map(|policy| Compiled::new(policy).map(Arc::new)).collect::<Result<Vec<_>, _>>()?;
        let all = Vec::from_iter(policies.iter().map(Arc::as_ref));
        agent_policy::check_commands_out_of_reach(&all, &all)?;
        Ok((Selection::new(&policies)?, policies))
    };
    let (mut code, mut names) = (0, HashSet::new());
    for file in files {
        match compile(file) {
            Ok((selection, policies)) => {
                for policy in policies.iter().map(|compiled| &compiled.policy) {
                    writeln!(
                        output::stdout(),
                        "{}: policy {} is valid",
                        Printable(&policy.source),
                        policy.name
                    )?;
                    if !names.insert(policy.name.clone()) {
                        writeln!(
                            output::stderr(),
                            "warning: one daemon cannot load two policies named {}",
                            policy.name
                        )?;
                    }
                    policy
                        .warnings(false)
                        .into_iter()
                        .chain(policy.absent_roots())
                        .chain(policy.command_warnings())
                        .try_for_each(|warning| writeln!(output::stderr(), "warning: {warning}"))?;
                }
                for shadow in selection.shadows {
                    writeln!(
                        output::stderr(),
                        "warning: policy {} is shadowed at {} by policy {}",
                        shadow.policy,
                        shadow.cgroup,
                        shadow.by
                    )?;
                }
            }
            Err(error) => {
                code = BAD_INPUT;
                writeln!(output::stderr(), "{error}")?;
            }
        }
    }
    Ok(code)
}
