//! The licences of the crates that are built in: a check of each, and their notices.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::cmd;

use crate::host::{Host, progress};

/// Those that ask for no more than a notice.
const ALLOWED: [&str; 8] =
    ["Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "ISC", "MIT", "Unicode-3.0", "Unlicense", "Zlib"];
const TARGET: &str = "x86_64-unknown-linux-gnu";
const PREAMBLE: &str = "\
Paddock is under MIT or Apache-2.0, as you choose: see LICENSE-MIT and LICENSE-APACHE.

This binary holds SQLite, which is in the public domain, and Rust's standard library, under MIT or Apache-2.0. It is linked
statically with the GNU C Library, under LGPL-2.1-or-later; `cargo build` links it with another copy. It also holds these crates.
";

struct Crate {
    name: String,
    licence: String,
    folder: PathBuf,
}

fn built_in(host: &Host) -> Result<Vec<Crate>> {
    let tree = cmd!(
        host.sh,
        "cargo tree --locked -p paddock -p agent-ebpf -e normal --prefix none --target {TARGET}"
    );
    let tree = tree.quiet().read()?;
    let used = BTreeSet::from_iter(tree.lines().filter_map(|line| line.split(" (").next()));
    let metadata = cmd!(host.sh, "cargo metadata --locked --format-version 1 --filter-platform {TARGET}");
    let metadata: Value = serde_json::from_str(&metadata.quiet().read()?)?;
    let packages = metadata["packages"].as_array().context("cargo lists no packages")?;
    let others = packages.iter().filter(|package| !package["source"].is_null()).map(|package| {
        let text = |key: &str| package[key].as_str().unwrap_or_default();
        Crate {
            name: format!("{} v{}", text("name"), text("version")),
            licence: text("license").to_owned(),
            folder: Path::new(text("manifest_path")).with_file_name(""),
        }
    });
    Ok(others.filter(|found| used.contains(found.name.as_str())).collect())
}

fn is_allowed(licence: &str) -> bool {
    spdx::Expression::parse_mode(licence, spdx::ParseMode::LAX).is_ok_and(|terms| {
        terms.evaluate(|term| term.license.id().is_some_and(|id| ALLOWED.contains(&id.name)))
    })
}

pub fn check(host: &Host) -> Result<()> {
    progress("the dependencies' licences");
    let crates = built_in(host)?;
    ensure!(!crates.is_empty(), "cargo lists no dependency");
    let refused = crates.iter().filter(|found| !is_allowed(&found.licence));
    let refused = Vec::from_iter(refused.map(|found| format!("{} ({})", found.name, found.licence)));
    ensure!(refused.is_empty(), "these are under no licence of {ALLOWED:?}: {}", refused.join(", "));
    Ok(())
}

/// Writes Paddock's own licences, and `copyright` with each of the others' texts once.
pub fn write(host: &Host, folder: &Path) -> Result<()> {
    let (sh, mut list, mut texts) = (&host.sh, format!("{PREAMBLE}\n"), BTreeMap::<_, Vec<_>>::new());
    let is_notice = |file: &&PathBuf| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
        file.is_file()
            && ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| name.starts_with(start))
    };
    for Crate { name, licence, folder } in built_in(host)? {
        list += &format!("  {name}: {licence}\n");
        for file in sh.read_dir(folder)?.iter().filter(is_notice) {
            texts.entry(sh.read_file(file)?).or_default().push(name.clone());
        }
    }
    let texts = texts.iter().map(|(text, crates)| format!("\n==== {}\n\n{text}", crates.join(", ")));
    sh.write_file(folder.join("copyright"), list + &String::from_iter(texts))?;
    Ok(["LICENSE-APACHE", "LICENSE-MIT"].iter().try_for_each(|licence| sh.copy_file(licence, folder))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_choice_must_be_allowed_in_all_its_parts() {
        assert!(["MIT/Apache-2.0", "MIT OR LGPL-2.1-only", "Apache-2.0 AND ISC"].into_iter().all(is_allowed));
        assert!(!["", "LGPL-2.1-only", "MIT AND GPL-2.0-only", "whatever"].into_iter().any(is_allowed));
    }
}
