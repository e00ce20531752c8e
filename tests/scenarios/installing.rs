//! Installs, upgrades and removes the package and the archive with the manual's own commands, in a guest without Paddock.

use libc::EACCES;
use paddock_tests::{HOST, HowTo, errnos, manual, wait_for};

const POLICY: &str = "/etc/paddock/policies/example.yaml";

/// Runs the section's commands in `/tmp`, and returns their output.
fn follow(page: &HowTo, heading: &str) -> String {
    HOST.sh(&format!("cd /tmp; exec 2>&1\n{}", page.section(heading).block("sh")))
}

fn install(heading: &str) -> String {
    follow(&manual!("getting-started/install.md"), heading)
}

fn forbidden_write() -> [i32; 1] {
    errnos(&HOST.sh("systemd-run --quiet --pipe --collect --slice agents act file create /root/f"))
}

/// Counts the files through which Docker and Podman run Paddock.
fn links() -> String {
    let directories = "/var/lib/containerd/opt /opt /usr/share/containers /etc/containers";
    HOST.sh(&format!("find {directories} -name runc -o -name '*paddock*' 2>/dev/null | wc -l"))
}

fn assert_nothing_is_loaded() {
    assert_eq!(forbidden_write(), [0]);
    assert_eq!(
        HOST.sh(
            "rm /root/f; bpftool prog show | grep -w path_mknod || true; find /sys/fs/bpf -path '*paddock/*'"
        ),
        ""
    );
    assert_eq!(HOST.run("command -v paddock; systemctl is-active paddock").stdout, "inactive");
    assert_eq!(links(), "0");
}

#[test]
fn the_package_enforces_from_its_install_through_an_upgrade_to_its_removal() {
    HOST.sh("cp /usr/local/bin/paddock.deb /tmp/paddock_0_amd64.deb");
    assert_nothing_is_loaded();
    assert!(install("Debian and Ubuntu").contains("example (enforce"));
    assert_eq!((forbidden_write(), links()), ([EACCES], "4".to_owned()));
    HOST.sh("bpftool prog show | grep -w path_mknod; systemctl is-enabled paddock; zcat /usr/share/man/man1/paddock-run.1.gz | grep -q timeout
        grep -q 'tokio v' /usr/share/doc/paddock/copyright");
    let complete = ". /usr/share/bash-completion/completions/paddock; COMP_WORDS=(paddock doc) COMP_CWORD=1; _paddock paddock doc paddock; echo $COMPREPLY";
    assert_eq!(HOST.sh(&format!("bash -c '{complete}'")), "doctor");

    HOST.sh(&format!("sed -i 's|write: .|&/srv, |' {POLICY}; systemctl reload paddock"));
    let main_pid = || HOST.sh("systemctl show --value -p MainPID paddock");
    let first = main_pid();
    let mut tries = HOST.spawn(
        "exec systemd-run --quiet --pipe --collect --slice agents sh -c 'for round in $(seq 5000); do
            echo $(act file create /root/f) $(act file create /srv/f); test -e /srv/stop && break; sleep 0.2; done'",
    );
    tries.wait_for("13 0");
    HOST.sh("cp /usr/local/bin/later.deb /tmp/paddock_0_amd64.deb");
    follow(&manual!("guides/upgrade.md"), "Upgrade a host");
    HOST.sh("touch /srv/stop");
    let rounds = tries.wait().stdout;
    assert!(main_pid() != first && rounds.lines().all(|round| round == "13 0"), "{rounds}");
    wait_for("every violation in the journal", || {
        let events = HOST.sh("paddock events --json");
        let counts = events
            .lines()
            .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["count"].as_u64().unwrap());
        (counts.sum::<u64>() == rounds.lines().count() as u64 + 1).then_some(())
    });

    HOST.sh(&format!("dpkg -r paddock; grep -q /srv {POLICY}"));
    assert_nothing_is_loaded();
    HOST.sh(
        "dpkg -P paddock; test ! -e /etc/paddock; test -d /var/lib/paddock/journal; rm -r /var/lib/paddock",
    );
    assert_eq!(HOST.sh("find /etc/systemd -name paddock.service"), "");
}

#[test]
fn the_static_archive_enforces() {
    HOST.sh("cp /usr/local/bin/paddock.tar.gz /tmp/paddock-0-x86_64-linux.tar.gz");
    assert_nothing_is_loaded();
    install("Other systems");
    follow(&manual!("guides/upgrade.md"), "Upgrade from the archive");
    assert_eq!((forbidden_write(), links()), ([EACCES], "4".to_owned()));
    // The example holds units only once it has been enforced, which the generator sees at its next run.
    HOST.sh("systemctl daemon-reload");
    let requirements = || HOST.sh("systemctl show -p Requires agents.slice docker.service");
    assert_eq!(requirements().matches("paddock-gate.service").count(), 2);
    HOST.sh("systemctl start paddock-gate");
    follow(&manual!("guides/upgrade.md"), "Remove Paddock from a host");
    assert!(!requirements().contains("paddock"));
    HOST.sh("rm -r /etc/paddock /var/lib/paddock");
    assert_nothing_is_loaded();
}
