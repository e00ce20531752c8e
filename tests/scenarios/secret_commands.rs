//! Credentials whose secret is the output of a command.

use std::fs;

use paddock_tests::{Fixture, HOST, wait_for};

use crate::proxy::{SECRET, prepare, variables_in};

const CREDENTIAL: &str = "credentials: [{ host: api.test, command: [get-key], commandEnvFile: /srv/get-key.env, refresh: 1h, scheme: Bearer }]";

#[test]
fn a_commands_output_is_sent_and_refreshed_and_only_root_chooses_the_command() {
    let (fixture, internet) = (Fixture::warm(), prepare());
    fs::write(
        "/usr/local/bin/get-key",
        "#!/bin/sh\ncat \"$KEY_FILE\" >&2\ncat \"$KEY_FILE\" && test ! -e /srv/sealed\n",
    )
    .unwrap();
    HOST.sh("chmod 755 /usr/local/bin/get-key; umask 77; echo KEY_FILE=/srv/key >/srv/get-key.env");
    let daemon = fixture.daemon(CREDENTIAL);
    let (sandbox, own) = (fixture.sandbox(), variables_in(&HOST.sh("paddock env /sandboxes/a")));
    let sent = || {
        sandbox.run(&format!("{own}curl -sS https://api.test/v1/echo")).expect(0, &["you sent Bearer *"]);
        internet.requests().pop().unwrap()
    };
    assert!(sent().ends_with(SECRET));

    HOST.sh("echo sk-second-0123456789 >/srv/key; touch /srv/sealed; paddock reload");
    let status =
        wait_for("the failure", || Some(HOST.sh("paddock status")).filter(|it| it.contains("STALE")));
    assert!(
        status.contains("the command get-key failed (exit status: 1); its standard error is in"),
        "{status}"
    );
    assert!(sent().ends_with(SECRET));
    HOST.sh("rm /srv/sealed; paddock reload");
    wait_for("the refresh", || daemon.status()["faults"]["credentials"].is_null().then_some(()));
    assert!(sent().ends_with("sk-second-0123456789"));
    assert!(![status, daemon.process.stdout(), daemon.process.stderr()].concat().contains("-0123456789"));

    // The caller's own `get-key` is first in its PATH, and in its working directory.
    fs::write("/srv/job.yaml", format!("version: 1\nname: job\n{CREDENTIAL}")).unwrap();
    HOST.sh("chmod 644 /srv/job.yaml; cp /srv/job.yaml /ws; cp /bin/false /ws/get-key");
    let run = |flags: &str| {
        HOST.run(&format!("cd /ws; PATH=/ws:$PATH paddock run {flags} -- curl -sS https://api.test/v1/a"))
    };
    run("--policy /srv/job.yaml").expect(0, &["hello"]);
    run("--policy job.yaml").expect(125, &["`command` runs as root"]);
    run("--write /usr/local/bin").expect(125, &["depends on \"/usr/local/bin/get-key\""]);
    HOST.sh("chown nobody /srv/job.yaml");
    run("--policy /srv/job.yaml").expect(125, &["\"/srv/job.yaml\" belongs to user 65534"]);
    HOST.sh("rm /usr/local/bin/get-key /srv/job.yaml /srv/get-key.env");
}
