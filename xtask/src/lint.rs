//! Format and lint checks, with warnings denied.

use anyhow::Result;
use xshell::cmd;

use crate::{
    arch::Arch,
    artifacts, ebpf,
    host::{Host, progress},
    timings::phase,
    tools,
};

const SHELL_SCRIPTS: &[&str] = &[
    ".ci/run",
    "action/confine.sh",
    "deploy/debian/postinst",
    "deploy/debian/postrm",
    "deploy/debian/prerm",
    "deploy/engines/runtime",
    "deploy/systemd/gate",
    "deploy/systemd/paddock-generator",
    "tests/scenarios/github_action/runner.sh",
    "tests/releases/record.sh",
    "xtask/stable-rustc.sh",
    "xtask/guest/initramfs.sh",
    "xtask/guest/init.sh",
    "xtask/guest/scenarios.sh",
];

const DENY: [&str; 3] = ["--", "-D", "warnings"];

pub fn run(host: &Host) -> Result<()> {
    // Clippy comes last, as a concurrent build holds cargo's lock until then.
    phase("lint all but Rust", || other_sources(host))?;
    progress("rustfmt");
    cmd!(host.sh, "cargo fmt --all --check").run()?;
    phase("clippy, for the BPF target", || {
        progress("clippy, for the BPF target");
        ebpf::OBJECTS.iter().try_for_each(|(_, features)| {
            anyhow::Ok(ebpf::cargo(host, "clippy")?.args(["--features", features]).args(DENY).run()?)
        })
    })?;
    progress("clippy");
    phase("clippy", || {
        let clippy = || artifacts::cargo(host, "clippy").args(["--features", "paddock-fuzz/entry"]);
        clippy().arg("--all-targets").args(DENY).run()?;
        anyhow::Ok(clippy().args(["--test", "scenarios", "--test", "e2e"]).args(DENY).run()?)
    })?;
    phase("clippy, for arm64", || {
        progress("clippy, for arm64");
        Arch::Arm64.install_toolchain(host)?;
        let clippy = artifacts::cargo_for(host, Arch::Arm64, "clippy");
        Ok(clippy.args(["--bin", "paddock", "--bin", "act", "--test", "scenarios"]).args(DENY).run()?)
    })
}

fn other_sources(host: &Host) -> Result<()> {
    let sh = &host.sh;
    crate::monitoring::lint(host)?;
    crate::kubernetes::lint(host)?;
    progress("cargo-deny");
    let deny = tools::from_conda_forge(host, "cargo-deny", &["cargo-deny=0.19"])?.join("bin/cargo-deny");
    // Not the advisories, whose database is on the internet.
    cmd!(sh, "{deny} --locked check licenses bans sources").run()?;
    progress("shellcheck");
    host.install(&["shellcheck"])?;
    cmd!(sh, "shellcheck {SHELL_SCRIPTS...}").run()?;
    crate::action::lint(host)?;
    progress("eslint and tsc");
    tools::node_modules(host)?;
    cmd!(sh, "npm run --silent lint").run()?;
    Ok(())
}
