//! Installs the programs that the checks use.

use std::{
    path::PathBuf,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result};
use xshell::cmd;

use crate::host::{Host, progress};

pub fn has(host: &Host, program: &str) -> bool {
    cmd!(host.sh, "{program} --version").quiet().ignore_stderr().read().is_ok()
}

/// Installs packages in `target/NAME` unless they are already there, and returns that directory.
pub fn from_conda_forge(host: &Host, name: &str, packages: &[&str]) -> Result<PathBuf> {
    // The lint runs beside the tests, and both need Kubernetes.
    static FETCH: Mutex<()> = Mutex::new(());
    let _turn = FETCH.lock().unwrap_or_else(PoisonError::into_inner);
    let directory = host.target.join(name);
    let stamp = directory.join("packages");
    if !host.sh.read_file(&stamp).is_ok_and(|installed| installed == packages.join(" ")) {
        if !has(host, "micromamba") {
            host.install(&["micromamba"])
                .with_context(|| format!("{name} comes from conda-forge; put micromamba on the PATH"))?;
        }
        progress(format_args!("fetching {name} (once)"));
        host.sh.remove_path(&directory)?;
        cmd!(
            host.sh,
            "micromamba create -qy -p {directory} --override-channels -c conda-forge {packages...}"
        )
        .run()?;
        host.sh.write_file(stamp, packages.join(" "))?;
    }
    Ok(directory)
}

/// Installs Chromium and chromedriver, unless chromedriver is on the PATH already.
pub fn chromium(host: &Host) -> Result<()> {
    if has(host, "chromedriver") {
        return Ok(());
    }
    // Ubuntu's package installs the snap.
    let is_ubuntu = host.sh.read_file("/etc/os-release")?.lines().any(|line| line == "ID=ubuntu");
    host.install(if is_ubuntu { &["chromium-chromedriver"] } else { &["chromium", "chromium-driver"] })
}

pub fn npm(host: &Host) -> Result<()> {
    if has(host, "npm") { Ok(()) } else { host.install(&["nodejs", "npm"]) }
}

/// Installs the packages in package-lock.json, unless they are already installed.
pub fn node_modules(host: &Host) -> Result<()> {
    npm(host)?;
    let (sh, stamp) = (&host.sh, "node_modules/.installed-from");
    let wanted = sh.read_file("package-lock.json")?;
    if !sh.read_file(stamp).is_ok_and(|installed| installed == wanted) {
        cmd!(sh, "npm ci --ignore-scripts --no-audit --no-fund").run()?;
        sh.write_file(stamp, wanted)?;
    }
    Ok(())
}
