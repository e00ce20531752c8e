//! Coding agents and pnpm, from their makers' npm packages. They are only unpacked here, and run only in guests.

use anyhow::{Context, Result};
use xshell::cmd;

use crate::{
    artifacts::Artifacts,
    host::{Host, progress},
    tools,
};

struct Package {
    /// The prefix of the names of the tests that need it.
    tests: &'static str,
    spec: &'static str,
    /// The files to put on the guest's PATH. With none, the guest gets the package's archive under `archive`.
    programs: &'static [&'static str],
    archive: &'static str,
}

/// A profile's `tested` names the same version.
const PACKAGES: [Package; 5] = [
    Package {
        tests: "agents::claude_code",
        spec: "@anthropic-ai/claude-code-linux-x64@2.1.358",
        programs: &["claude"],
        archive: "",
    },
    Package {
        tests: "agents::codex",
        spec: "@openai/codex@0.177.3-linux-x64",
        programs: &[
            "vendor/x86_64-unknown-linux-musl/bin/codex",
            "vendor/x86_64-unknown-linux-musl/bin/codex-code-mode-host",
        ],
        archive: "",
    },
    Package {
        tests: "agents::gemini_cli",
        spec: "@google/gemini-cli@0.72.0",
        programs: &[],
        archive: "gemini.tgz",
    },
    Package {
        tests: "agents::opencode",
        spec: "opencode-linux-x64@1.19.6",
        programs: &["bin/opencode"],
        archive: "",
    },
    Package { tests: "developer_tools::pnpm", spec: "pnpm@10.18.0", programs: &[], archive: "pnpm.tgz" },
];

/// Fetches the packages that one of the tests needs.
pub fn for_guest(host: &Host, tests: &[String]) -> Result<Artifacts> {
    let (sh, mut files) = (&host.sh, Artifacts::new());
    for Package { spec, programs, archive, .. } in
        PACKAGES.iter().filter(|it| tests.iter().any(|test| test.starts_with(it.tests)))
    {
        let directory = host.target.join("npm").join(spec.replace('/', "-"));
        if !directory.exists() {
            tools::npm(host)?;
            progress(format_args!("fetching {spec} (once)"));
            let partial = host.target.join("npm/partial");
            sh.remove_path(&partial)?;
            sh.create_dir(&partial)?;
            let _inside = sh.push_dir(&partial);
            let packed = cmd!(sh, "npm pack --silent --ignore-scripts {spec}").read()?;
            std::fs::rename(partial.join(packed.trim()), partial.join("package.tgz"))?;
            if !programs.is_empty() {
                let members = programs.iter().map(|program| format!("package/{program}"));
                cmd!(sh, "tar -xzf package.tgz {members...}").quiet().run()?;
                sh.remove_path("package.tgz")?;
            }
            std::fs::rename(&partial, &directory)?;
        }
        files.extend(programs.is_empty().then(|| ((*archive).to_owned(), directory.join("package.tgz"))));
        for program in *programs {
            let name = program.rsplit('/').next().context("a program has a name")?;
            files.insert(name.to_owned(), directory.join("package").join(program));
        }
    }
    Ok(files)
}
