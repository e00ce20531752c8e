//! Lookups on a host with systemd-resolved, nscd and systemd's user database, through the real NSS modules.

use std::fs;

use libc::EPERM;
use paddock_tests::{BASE, Fixture, HOST, Internet, site, wait_for};

use crate::name_resolution::event_summaries;

const NSSWITCH: &str = "/etc/nsswitch.conf";
const RESOLVED: &str = "/run/systemd/resolve/io.systemd.Resolve";
const NSCD: &str = "/run/nscd/socket";
const USERDB: &str = "/run/systemd/userdb/io.systemd.DynamicUser";
/// `cargo xtask` puts the modules beside the programs.
const GETENT: &str = "LD_LIBRARY_PATH=/usr/local/bin getent";

/// Configures NSS as Fedora does, until it is dropped.
struct Nss(String);

impl Nss {
    fn configure() -> Self {
        let original = fs::read_to_string(NSSWITCH).unwrap();
        fs::write(NSSWITCH, "passwd: files systemd\nhosts: files resolve [!UNAVAIL=return] dns\n").unwrap();
        HOST.sh("mkdir -p /run/systemd/resolve /run/nscd /run/systemd/userdb");
        Self(original)
    }
}

impl Drop for Nss {
    fn drop(&mut self) {
        fs::write(NSSWITCH, &self.0).unwrap();
        HOST.sh("rm -rf /run/systemd/resolve /run/nscd /run/systemd/userdb");
    }
}

#[test]
fn lookups_fall_back_on_dns_without_a_violation_and_audit_mode_sees_their_names() {
    let (fixture, _internet) = (Fixture::warm(), Internet::start());
    let policy = "files: { write: [/ws] }\nnetwork:\n  allow: [{ host: at4.test, ports: [80] }]\n";
    let (daemon, sandbox, _nss) = (fixture.daemon(policy), fixture.sandbox(), Nss::configure());
    // They never answer, so a lookup that reached one would stall.
    let mut listeners = HOST.spawn(&format!("exec act socket listen {RESOLVED} {NSCD} {USERDB}"));
    listeners.wait_for("listening");
    let refusals =
        || daemon.metrics().sum("paddock_violations_total control=socket action=denied severity=noise");

    assert!(sandbox.sh(&format!("{GETENT} ahostsv4 at4.test")).starts_with(&site(4).to_string()));
    // Those of nscd's client, which is part of glibc, and at least one of nss-resolve's.
    let with_resolved = refusals();
    sandbox.sh("getent ahostsv4 at4.test");
    let only_nscd = refusals() - with_resolved;
    assert!(only_nscd > 0 && with_resolved > only_nscd, "{only_nscd}, {with_resolved}");
    sandbox.run(&format!("{GETENT} passwd 61234")).expect(2, &[]);
    assert!(refusals() > with_resolved + only_nscd);
    assert_eq!(sandbox.act(&format!("net open {}:80", site(4))), 0);
    let connect = || [RESOLVED, NSCD, USERDB].map(|socket| sandbox.act(&format!("socket connect {socket}")));
    assert_eq!(connect(), [EPERM; 3]);

    fixture.write_policy(&format!("{BASE}{policy}  mode: audit"));
    HOST.sh("paddock reload");
    assert_eq!(connect(), [EPERM, 0, 0]);
    HOST.sh(&format!("rm {NSCD}"));
    sandbox.sh(&format!("{GETENT} ahostsv4 at5.test"));
    assert_eq!(sandbox.act(&format!("net open {}:80", site(5))), 0);
    let connection = format!("audited connect unlisted {}:80/tcp at5.test", site(5));
    wait_for(&connection, || event_summaries(&daemon).contains(&connection).then_some(()));
    let events = event_summaries(&daemon);
    assert!(
        events.iter().all(|event| event.starts_with("audited") && !event.contains("/run/")),
        "{events:?}"
    );
    HOST.run("paddock learn --name draft").expect(0, &[r#"host: "at5.test""#]);
}

#[test]
fn a_user_whom_only_a_directory_service_knows_has_a_name_in_a_run() {
    let _daemon = Fixture::warm().daemon("");
    let _nss = Nss::configure();
    // Only root can read the records, as a sandbox cannot reach a directory service.
    HOST.sh(
        r#"cp /usr/local/bin/libnss_systemd.so.2 /usr/lib; echo 'group: files systemd' >>/etc/nsswitch.conf
        install -d -m 700 /run/userdb; cd /run/userdb
        echo '{"userName": "remote", "uid": 4321, "gid": 4321}' | tee remote.user >4321.user
        echo '{"groupName": "staff2", "gid": 4321}' | tee staff2.group >4321.group"#,
    );
    let run = HOST.run("cd /ws; SUDO_UID=4321 paddock run -- sh -c 'whoami; id -gn; id -un 0'");
    HOST.sh("rm -r /usr/lib/libnss_systemd.so.2 /run/userdb; ! grep -q remote /etc/passwd");
    assert_eq!((run.stdout.as_str(), run.stderr.as_str()), ("remote\nstaff2\nroot", ""));
}
