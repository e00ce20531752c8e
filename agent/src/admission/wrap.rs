//! `paddock wrap`, which an engine runs in place of its OCI runtime.

use std::{
    ffi::OsString,
    fs::File,
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use agent_api::{Printable, json_line};
use anyhow::{Context, Result};

use super::{OciState, Options, admit, admit_other, arguments::Arguments, is_host_root};
use crate::{control::Admission, engines::Bundle};

#[derive(clap::Args)]
pub struct WrapOptions {
    #[command(flatten)]
    holding: Options,
    /// The real runtime, such as /usr/bin/runc
    runtime: PathBuf,
    /// The arguments that the container engine passes to its runtime
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

/// Executes the real runtime, so it returns only on failure.
pub async fn wrap(options: WrapOptions) -> Result<()> {
    let arguments = Arguments::new(&options.arguments);
    options.prepare(&arguments).await.inspect_err(|error| log_for_containerd(&arguments, error))?;
    let WrapOptions { runtime, arguments, .. } = options;
    Err(Command::new(&runtime).args(arguments).exec()).with_context(|| format!("cannot run {runtime:?}"))
}

impl WrapOptions {
    async fn prepare(&self, arguments: &Arguments) -> Result<()> {
        let Some((position, command, id)) = arguments.command() else { return Ok(()) };
        let bundle = |directory: &Path| Bundle { directory: directory.to_owned(), id: id.to_owned() };
        match command {
            _ if self.holding.only_engines && !is_host_root() => Ok(()),
            "create" | "run" | "restore" => {
                let directory = arguments.path("--bundle").or(arguments.path("-b")).unwrap_or(".".as_ref());
                self.admit(&bundle(&std::path::absolute(directory)?), Stage::Create).await
            }
            // The BPF maps may have had no space for the cgroup that `create` created.
            "start" => {
                let state = self.state(position, id)?;
                self.admit(&bundle(&state.bundle), Stage::Start(state.pid.filter(|&pid| pid != 0))).await
            }
            "exec" => {
                let bundle = arguments.path("--pid-file").and_then(|file| Bundle::around(file, id));
                let process = bundle.zip(arguments.path("--process"));
                // The command is confined anyway, and may not need the variables.
                if let Some(Err(error)) = process.map(|(bundle, file)| bundle.inject_into_exec(file)) {
                    tracing::warn!("this command gets no credential placeholders: {error:#}");
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    async fn admit(&self, bundle: &Bundle, stage: Stage) -> Result<()> {
        // The runtime reports a spec that cannot be read.
        let mut spec = bundle.spec().unwrap_or_default();
        let (pid, wants_injection) = match stage {
            Stage::Create => (None, spec.0.is_object()),
            Stage::Start(pid) => (pid, false),
        };
        let (id, description) = (bundle.id.clone(), bundle.describe(&spec));
        let admission = Admission { id, pid, description, cgroup: spec.cgroup(), wants_injection };
        let injection = match admission.description.is_some() || bundle.is_dockers() || bundle.is_podmans() {
            true => admit(&admission, self.holding.wait).await?,
            false if self.holding.only_engines => None,
            false => admit_other(&admission).await?,
        };
        if wants_injection && (injection.is_some() || bundle.is_podmans()) {
            bundle.keep(injection.as_ref())?;
        }
        let Some(injection) = injection else { return Ok(()) };
        spec.inject(&injection)?;
        bundle.write_spec(&spec)
    }

    /// Asks the runtime for the OCI state of a container that it has created, which tells the daemon the real cgroup.
    fn state(&self, command: usize, id: &str) -> Result<OciState> {
        let (runtime, global_flags) = (&self.runtime, &self.arguments[..command]);
        let output =
            Command::new(runtime).args(global_flags).args(["state", id]).stderr(Stdio::inherit()).output();
        serde_json::from_slice(&output.with_context(|| format!("cannot run {runtime:?}"))?.stdout)
            .with_context(|| format!("{runtime:?} returned no OCI state for {}", Printable(id)))
    }
}

#[derive(Clone, Copy)]
enum Stage {
    Create,
    /// It has the container's first process.
    Start(Option<u32>),
}

/// Appends the error to the runtime's `--log` file. containerd shows the user only the last error in that file.
fn log_for_containerd(arguments: &Arguments, error: &anyhow::Error) {
    if let Some(Ok(mut log)) =
        arguments.path("--log").map(|log| File::options().create(true).append(true).open(log))
    {
        let entry = serde_json::json!({ "level": "error", "msg": format!("paddock: {error:#}") });
        // Standard error gets it too.
        let _ = writeln!(log, "{}", json_line(&entry));
    }
}
