//! `paddock hook`, for the OCI stage `createRuntime`.

use std::io;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{OciState, Options, admit, admit_other, is_host_root};
use crate::{control::Admission, engines::Bundle};

pub async fn hook(options: Options) -> Result<()> {
    // Only one value is read, as a runtime may keep the pipe open.
    let OciState { id, pid, bundle } =
        OciState::deserialize(&mut serde_json::Deserializer::from_reader(io::stdin()))
            .context("expected a container's OCI state on standard input")?;
    if !is_host_root() {
        return Ok(());
    }
    let bundle = Bundle { directory: bundle, id: id.clone() };
    let mut admission = Admission { id, pid, ..Admission::default() };
    if bundle.is_podmans() {
        let spec = bundle.spec().unwrap_or_default();
        (admission.description, admission.cgroup) = (bundle.describe(&spec), spec.cgroup());
        admit(&admission, options.wait).await?;
    } else if !options.only_engines {
        admit_other(&admission).await?;
    }
    Ok(())
}
