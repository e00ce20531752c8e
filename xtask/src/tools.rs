//! The browser and the npm packages that the checks use. One that is on the PATH already will do.

use anyhow::Result;
use xshell::cmd;

use crate::host::Host;

pub fn has(host: &Host, program: &str) -> bool {
    cmd!(host.sh, "{program} --version").quiet().ignore_stderr().read().is_ok()
}

pub fn chromium(host: &Host) -> Result<()> {
    if has(host, "chromedriver") {
        return Ok(());
    }
    // Ubuntu's package installs the snap.
    let is_ubuntu = host.sh.read_file("/etc/os-release")?.lines().any(|line| line == "ID=ubuntu");
    host.install(if is_ubuntu { &["chromium-chromedriver"] } else { &["chromium", "chromium-driver"] })
}

/// Installs what package-lock.json names, unless that is what is there.
pub fn node_modules(host: &Host) -> Result<()> {
    if !has(host, "npm") {
        host.install(&["nodejs", "npm"])?;
    }
    let (sh, stamp) = (&host.sh, "node_modules/.installed-from");
    let wanted = sh.read_file("package-lock.json")?;
    if !sh.read_file(stamp).is_ok_and(|installed| installed == wanted) {
        cmd!(sh, "npm ci --ignore-scripts --no-audit --no-fund").run()?;
        sh.write_file(stamp, wanted)?;
    }
    Ok(())
}
