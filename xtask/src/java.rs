//! A Java runtime, for the scenario that needs one. It is too large to be in every guest's root.

use anyhow::Result;
use xshell::cmd;

use crate::{artifacts::Artifacts, guest, host::Host};

const ARCHIVE: &str = "java.tar";

/// Fetches the runtime if one of the tests needs it.
pub fn for_guest(host: &Host, tests: &[String]) -> Result<Artifacts> {
    if !tests.iter().any(|name| name.starts_with("proxy_clients::")) {
        return Ok(Artifacts::new());
    }
    let archive = host.target.join(ARCHIVE);
    if !archive.exists() {
        let scratch = host.sh.create_temp_dir()?;
        let (tree, partial) = (scratch.path(), archive.with_extension("partial"));
        guest::unpack(host, &["openjdk-21-jre-headless"], tree)?;
        cmd!(host.sh, "tar -cf {partial} -C {tree} etc usr/lib").quiet().run()?;
        std::fs::rename(partial, &archive)?;
    }
    Ok([(ARCHIVE.to_owned(), archive)].into())
}
