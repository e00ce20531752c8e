//! What a grant opens, and what it never does.

use agent_api::Scope;
use agent_common::{files::Access, violation::Kind};

use super::compile;
use crate::{Compiled, Policy, Protocol, Question};

const RULES: &str = "files: { use: [protect-workspace], readOnly: [/data/kept], secret: [/data/key] }
network: { deny: [{ cidr: 10.9.0.0/16 }, { host: '*.denied.test' }] }
credentials: [{ host: keyed.test, file: /srv/key }]";

fn granted(policy: &Compiled, flag: &str) -> Result<Compiled, String> {
    let scope = match flag.split_once(' ').unwrap() {
        ("allow", to) => Scope::Allow(to.to_owned()),
        ("read", path) => Scope::Read(path.to_owned()),
        (_, path) => Scope::Write(path.to_owned()),
    };
    policy.with_grants(&[&scope], &[])
}

fn connect(address: &str, port: u16) -> Question {
    Question::Connect { address: address.parse().unwrap(), port, protocol: Protocol::Tcp }
}

fn file(path: &str, access: Access) -> Question {
    Question::File(path.into(), access)
}

#[test]
fn a_grant_opens_what_it_names_and_the_event_says_so() {
    let policy = compile(RULES);
    for (flag, opened, still_closed) in [
        ("allow 10.0.0.1:80", connect("10.0.0.1", 80), connect("10.0.0.1", 81)),
        ("allow 10.0.0.0/8", connect("10.0.0.1", 80), connect("10.9.0.1", 80)),
        ("allow 169.254.0.0/16", connect("169.254.7.7", 80), connect("169.254.169.254", 80)),
        ("allow fd00::/8", connect("fd00::1", 80), connect("fd00:ec2::254", 80)),
        ("allow 10.0.0.1:22", connect("10.0.0.1", 22), file("/root/.ssh/known_hosts", Access::Read)),
        ("read /root", file("/root/notes", Access::Read), file("/root/.ssh/id", Access::Read)),
        ("write /root", file("/root/notes", Access::Write), file("/root/.ssh/id", Access::Write)),
        ("write /data", file("/data/a", Access::Write), file("/data/kept/a", Access::Write)),
        ("write /data", file("/data/a", Access::Write), file("/data/key", Access::Read)),
    ] {
        let wider = granted(&policy, flag).unwrap_or_else(|cause| panic!("{flag}: {cause}"));
        let allows = |policy: &Compiled, question| policy.explain(question, &[]).refusal.is_none();
        let verdicts = [allows(&policy, &opened), allows(&wider, &opened), allows(&wider, &still_closed)];
        assert_eq!(verdicts, [false, true, false], "{flag}");
        let rule = wider.explain(&opened, &[]).rule.to_string();
        assert!(flag.starts_with("read") || rule.starts_with("grant"), "{flag}: {rule}");
    }
}

#[test]
fn no_grant_opens_a_secret_a_metadata_address_or_the_host() {
    let policy = compile(RULES);
    for (flag, cause) in [
        ("allow 169.254.169.254:80", "a metadata address"),
        ("allow [fd00:ec2::254]:80", "a metadata address"),
        ("allow [::ffff:169.254.169.254]:80", "169.254.169.254"),
        ("allow 10.9.0.1", "network.deny"),
        ("allow a.denied.test:443", "network.deny"),
        ("allow keyed.test:443", "has a credential"),
        ("read /root/.ssh", "it is secret"),
        ("read /etc/shadow", "it is secret"),
        ("read /srv/key", "it is secret"),
        ("write /data/key", "it is secret"),
        ("write /data/kept/a", "read-only"),
        ("write /data/.git/hooks", "read-only"),
        ("write /", "as root on the host"),
        ("write /var", "as root on the host"),
        ("write /etc/cron.d", "as root on the host"),
        ("write /data/*", "*"),
    ] {
        let outcome = granted(&policy, flag).err();
        assert!(outcome.as_ref().is_some_and(|it| it.contains(cause)), "{flag}: {outcome:?}");
    }
}

#[test]
fn a_granted_volume_of_a_container_keeps_the_secrets_of_a_home_and_takes_nothing_away() {
    let policy =
        compile("match: [{ container: { name: a } }]\nfiles: { write: [/mnt/ws], allowRead: [/mnt/.npmrc] }");
    let wider = granted(&policy, "write /mnt").unwrap();
    let refusals = ["/mnt/.ssh/id", "/mnt/a", "/mnt/.npmrc", "/mnt/ws/.npmrc"]
        .map(|path| wider.explain(&file(path, Access::Read), &[]).refusal);
    assert_eq!(refusals, [Some(Kind::Secret), None, None, None]);
}

#[test]
fn a_run_cannot_write_what_the_host_would_execute_in_a_granted_directory() {
    let run = Compiled::new(Policy { is_of_run: true, ..Policy::named("run", "") }).unwrap();
    let wider = granted(&run, "write /other").unwrap();
    let refusals = ["/other/a", "/other/.envrc", "/other/.git/config", "/other/.git/hooks/a"]
        .map(|path| wider.explain(&file(path, Access::Write), &[]).refusal);
    assert_eq!(refusals, [None, Some(Kind::ReadOnly), Some(Kind::ReadOnly), Some(Kind::ReadOnly)]);
}
