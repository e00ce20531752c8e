//! Format and lint checks, with warnings denied.

use anyhow::Result;
use xshell::cmd;

use crate::{
    ebpf,
    host::{Host, progress},
    tools,
};

const SHELL_SCRIPTS: &[&str] = &[
    ".ci/run",
    "deploy/debian/postinst",
    "deploy/debian/postrm",
    "deploy/debian/prerm",
    "xtask/stable-rustc.sh",
    "xtask/guest/initramfs.sh",
    "xtask/guest/init.sh",
    "xtask/guest/scenarios.sh",
];

pub fn run(host: &Host) -> Result<()> {
    let sh = &host.sh;
    progress("rustfmt");
    cmd!(sh, "cargo fmt --all --check").run()?;
    progress("clippy");
    cmd!(sh, "cargo clippy --locked --workspace --all-targets --features paddock-fuzz/entry -- -D warnings")
        .run()?;
    cmd!(sh, "cargo clippy --locked -p paddock-tests --test scenarios --test observers -- -D warnings")
        .run()?;
    progress("clippy, for the BPF target");
    for (_, features) in ebpf::OBJECTS {
        ebpf::cargo(host, "clippy")?.args(["--features", features, "--", "-D", "warnings"]).run()?;
    }
    crate::monitoring::lint(host)?;
    crate::kubernetes::lint(host)?;
    crate::licences::check(host)?;
    progress("shellcheck");
    host.install(&["shellcheck"])?;
    cmd!(sh, "shellcheck {SHELL_SCRIPTS...}").run()?;
    progress("eslint and tsc");
    tools::node_modules(host)?;
    cmd!(sh, "npm run --silent lint").run()?;
    Ok(())
}
