//! Debian's packages that only a few scenarios need. Each set is an archive that those scenarios unpack.

use anyhow::Result;
use xshell::cmd;

use crate::{artifacts::Artifacts, guest, host::Host};

/// The prefix of the tests' names, the archive, and its packages with the dependencies that the guests lack.
const SETS: [(&str, &str, &[&str]); 3] = [
    ("proxy_clients::", "java.tar", &["openjdk-21-jre-headless"]),
    ("agents::claude_code", "socat.tar", &["socat", "libwrap0"]),
    (
        "developer_tools::ssh",
        "ssh.tar",
        &[
            "openssh-client",
            "libedit2",
            "libfido2-1",
            "libcbor0.10",
            "dropbear-bin",
            "libtomcrypt1",
            "libtommath1",
        ],
    ),
];

/// Fetches the sets that one of the tests needs.
pub fn for_guest(host: &Host, tests: &[String]) -> Result<Artifacts> {
    let mut archives = Artifacts::new();
    for (_, name, packages) in SETS.iter().filter(|set| tests.iter().any(|test| test.starts_with(set.0))) {
        let archive = host.target.join(name);
        if !archive.exists() {
            let scratch = host.sh.create_temp_dir()?;
            let (tree, partial) = (scratch.path(), archive.with_extension("partial"));
            guest::unpack(host, packages, tree)?;
            host.sh.create_dir(tree.join("etc"))?;
            cmd!(host.sh, "tar -cf {partial} -C {tree} --exclude=usr/share etc usr").quiet().run()?;
            std::fs::rename(partial, &archive)?;
        }
        archives.insert((*name).to_owned(), archive);
    }
    Ok(archives)
}
