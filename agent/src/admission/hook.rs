//! `paddock hook`, for the OCI stage `createRuntime` and for Podman's own stage `precreate`.

use std::{
    fs::File,
    io::{self, Write},
};

use anyhow::{Context, Result};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getppid, pidfd_getfd, pidfd_open};
use serde::Deserialize;
use serde_json::Value;

use super::{OciState, Wait, admit, admit_other, is_host_root};
use crate::{
    control::Admission,
    engines::{Bundle, Spec},
};

const EXPECTED: &str = "expected a container's OCI state on standard input";

pub async fn hook(wait: Wait) -> Result<()> {
    // Only one value is read, as a runtime may keep the pipe open.
    let input =
        Value::deserialize(&mut serde_json::Deserializer::from_reader(io::stdin())).context(EXPECTED)?;
    if input["process"].is_object() {
        let spec = precreate(Spec(input), wait).await.inspect_err(|error| _ = tell_podman(error))?;
        return Ok(writeln!(io::stdout(), "{}", spec.0)?);
    }
    let OciState { id, pid, bundle, annotations } = OciState::deserialize(input).context(EXPECTED)?;
    if !is_host_root() {
        return Ok(());
    }
    let mut admission = Admission { id, pid, ..Admission::default() };
    if annotations.unwrap_or_default().get("io.container.manager").is_none_or(|manager| manager != "libpod") {
        return admit_other(&admission).await.map(drop);
    }
    let bundle = Bundle { directory: bundle, id: admission.id.clone() };
    let spec = bundle.spec().unwrap_or_default();
    (admission.description, admission.cgroup) = (bundle.describe(&spec), spec.cgroup());
    admit(&admission, wait).await.map(drop)
}

/// Podman passes the spec, and uses the one that comes back. Only the working directory tells which container it is for,
/// and Podman 4.3 does not set that. The later stage holds the start in any case.
async fn precreate(mut spec: Spec, wait: Wait) -> Result<Spec> {
    let bundle = std::env::current_dir().ok().and_then(Bundle::of_podman);
    let Some(bundle) = bundle.filter(|_| is_host_root()) else { return Ok(spec) };
    let (id, description) = (bundle.id.clone(), bundle.describe(&spec));
    let admission = Admission { id, pid: None, description, cgroup: spec.cgroup(), wants_injection: true };
    let injection = admit(&admission, wait).await?;
    injection.iter().try_for_each(|injection| spec.inject(injection))?;
    bundle.keep(injection.as_ref())?;
    Ok(spec)
}

/// Podman discards a hook's standard error, so the cause goes to Podman's own.
fn tell_podman(error: &anyhow::Error) -> Result<()> {
    let podman = pidfd_open(getppid().context("no parent")?, PidfdFlags::empty())?;
    let stderr = pidfd_getfd(podman, libc::STDERR_FILENO, PidfdGetfdFlags::empty())?;
    Ok(writeln!(File::from(stderr), "paddock: {error:#}")?)
}
