//! What `dashboards/` is checked with.

use anyhow::Result;
use xshell::cmd;

use crate::{
    guest,
    host::{Host, progress},
};

const PACKAGES: [&str; 3] = ["prometheus", "promtool", "prometheus-alertmanager"];

/// They are unpacked, as installing them would start services.
pub fn prepare(host: &Host, observers: &[String]) -> Result<()> {
    let folder = host.target.join("monitoring");
    if folder.exists() || !observers.iter().any(|name| name.starts_with("monitoring::")) {
        return Ok(());
    }
    progress("fetching Prometheus and Alertmanager (once)");
    let draft = folder.with_extension("new");
    host.sh.remove_path(&draft)?;
    guest::unpack(host, &PACKAGES, &draft)?;
    // Debian's Alertmanager wants its templates in /usr, and has no flag for that. This relative path is as long.
    let relocate = "s,/usr/share/prometheus/alertmanager,usr//share/prometheus/alertmanager,g";
    cmd!(host.sh, "sed -i {relocate} {draft}/usr/bin/prometheus-alertmanager").env("LC_ALL", "C").run()?;
    Ok(std::fs::rename(draft, folder)?)
}

pub fn lint(host: &Host) -> Result<()> {
    progress("the boards, against Grafana's schema");
    if cmd!(host.sh, "npm --version").quiet().read().is_err() {
        host.install(&["npm"])?;
    }
    let _inside = host.sh.push_dir("dashboards/generator");
    cmd!(host.sh, "npm ci").run()?;
    Ok(cmd!(host.sh, "npm run check").run()?)
}
