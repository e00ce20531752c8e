//! Copies the expected files out of a folder that a hostile workload may be changing. `source` and
//! `sandbox` open the folder, `walk` picks the files, `secrets` holds them against the policy, `copy` reads each,
//! and `staging` makes them appear at once.

mod copy;
mod error;
mod expected;
mod handle;
mod limits;
mod manifest;
mod name_glob;
mod names;
mod sandbox;
mod secrets;
mod source;
mod staging;
mod walk;

use std::io::Write;

use self::secrets::Secrets;
pub use self::{
    error::Error,
    expected::Glob,
    limits::Limits,
    manifest::Manifest,
    sandbox::View,
    source::{Source, parse_from},
    staging::Staging,
};
use agent_api::json_line;
use agent_policy::Compiled;

/// After an error, dropping or discarding `staging` removes all that was copied.
pub fn run(
    source: &Source,
    policy: &Compiled,
    globs: &[Glob],
    limits: &Limits,
    staging: &Staging,
) -> Result<Manifest, Error> {
    let secrets = Secrets::of(source, policy)?;
    staging.begin(source)?;
    let haul = walk::collect(&source.folder, &secrets, globs, limits, staging)?;
    let manifest = Manifest::new(source, globs, haul);
    let mut file = staging.create(manifest::NAME)?;
    let written = file.write_all((json_line(&manifest) + "\n").as_bytes()).and_then(|()| file.sync_all());
    written.map_err(Error::writing(manifest::NAME))?;
    staging.publish()?;
    Ok(manifest)
}
