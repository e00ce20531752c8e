//! The package and the archive, by the manual's own commands, in a guest that has no Paddock. And the manual's two walks.

use libc::EACCES;
use paddock_tests::{HOST, HowTo, errnos, wait_for};

const PAGE: &str = include_str!("../../docs/installing.md");
const POLICY: &str = "/etc/paddock/policies/example.yaml";

/// The guest's root has no sudo.
fn follow(page: &'static str, heading: &str) -> String {
    let script = HowTo::section(page, heading).block("sh").replace("sudo ", "");
    HOST.sh(&format!("cd /tmp; exec 2>&1\n{script}"))
}

fn forbidden_act() -> [i32; 1] {
    errnos(&HOST.sh("systemd-run --quiet --pipe --collect --slice agents act file create /root/f"))
}

fn assert_nothing_is_loaded() {
    assert_eq!(forbidden_act(), [0]);
    assert_eq!(
        HOST.sh(
            "rm /root/f; bpftool prog show | grep -w path_mknod || true; find /sys/fs/bpf -path '*paddock/*'"
        ),
        ""
    );
    assert_eq!(HOST.run("command -v paddock; systemctl is-active paddock").stdout, "inactive");
}

#[test]
fn the_package_enforces_from_its_install_through_an_upgrade_to_its_removal() {
    HOST.sh("cp /usr/local/bin/paddock.deb /tmp/paddock_0_amd64.deb");
    assert_nothing_is_loaded();
    assert!(follow(PAGE, "Debian and Ubuntu").contains("example (enforce"));
    assert_eq!(forbidden_act(), [EACCES]);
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
    HOST.sh("dpkg -i /usr/local/bin/later.deb; paddock status; touch /srv/stop");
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
fn the_static_archive_enforces_and_the_walks_of_the_manual_work() {
    HOST.sh("cp /usr/local/bin/paddock.tar.gz /tmp/paddock-0-x86_64-linux.tar.gz");
    assert_nothing_is_loaded();
    follow(PAGE, "Other systems");
    assert_eq!(forbidden_act(), [EACCES]);
    roll_out();
    investigate();
    HOST.sh("paddock unload; systemctl disable paddock; rm -r /usr/local/bin/paddock /usr/local/lib/systemd /etc/paddock /var/lib/paddock");
    assert_nothing_is_loaded();
}

#[track_caller]
fn assert_says(output: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| output.contains(part)), "{parts:?} in {output}");
}

fn roll_out() {
    let step = |heading| follow(include_str!("../../docs/rollout.md"), heading);
    assert_says(&step("1. Audit"), &["audited (not stopped) mkdir /srv/build/project"]);
    assert_says(&step("2. Draft"), &["/srv/build", "NEWLY STOPPED: 0"]);
    assert_says(&step("3. Enforce"), &["builds (enforce"]);
    HOST.sh("test -s /srv/build/next/stamp");
    let outside = HOST.sh("systemd-run --quiet --pipe --collect --slice builds act file create /root/f");
    assert_eq!(errnos(&outside), [EACCES]);
}

fn investigate() {
    let step = |heading| follow(include_str!("../../docs/incident.md"), heading);
    step("To practise");
    wait_for("the last attempt", || HOST.sh("paddock events").contains("/root/.profile").then_some(()));
    assert_says(&step("1. Find it"), &["job-42.service", "denied read /tmp/.env"]);
    assert_says(&step("2. Hold it"), &["FROZEN"]);
    assert_says(&step("3. See what got through"), &["cat /tmp/.env", "allowed create /tmp/notes"]);
    step("4. Keep the evidence");
    step("5. End it");
    HOST.sh("grep -q /root/.profile /tmp/job-42.html");
    wait_for("the unit's end", || (HOST.run("systemctl is-active job-42").code != Some(0)).then_some(()));
}
