//! `process.exec`.

use std::{fs, os::unix::fs::symlink};

use agent_common::{files::Access, violation::Kind};

use super::{compile, errors::check};
use crate::{Compiled, Question};

fn refusal(policy: &Compiled, path: &str, access: Access) -> Option<Kind> {
    policy.explain(&Question::File(path.into(), access), &[]).refusal
}

#[test]
fn deny_wins_over_allow_and_a_writable_file_runs_only_if_that_is_allowed() {
    let rules = |from_writable| {
        compile(&format!(
            "files: {{ write: [/usr/src], readOnly: [/usr/src/tools] }}
process: {{ exec: {{ allow: [/usr, /opt/*/bin], deny: [/usr/bin/tool*], fromWritable: {from_writable} }} }}"
        ))
    };
    let (lenient, strict) = (rules("allow"), rules("deny"));
    for (path, expected) in [
        ("/usr/bin/other", [None; 2]),
        ("/opt/a/bin/b", [None; 2]),
        ("/usr/src/tools/a", [None; 2]),
        ("/usr/src/a", [None, Some(Kind::ExecWritable)]),
        ("/opt/a/b", [Some(Kind::ExecUnlisted); 2]),
        ("/usr2", [Some(Kind::ExecUnlisted); 2]),
        ("/usr/bin/tool-2", [Some(Kind::ExecDenied); 2]),
        ("/bin/tool", [Some(Kind::ExecDenied); 2]),
    ] {
        assert_eq!([&lenient, &strict].map(|it| refusal(it, path, Access::Execute)), expected, "{path}");
    }
}

#[test]
fn a_memfd_runs_only_without_an_allowlist_and_without_from_writable() {
    let runs = ["deny: [/a]", "allow: [/usr]", "fromWritable: deny"]
        .map(|rule| compile(&format!("process: {{ exec: {{ {rule} }} }}")).memfd_verdict().allows());
    assert_eq!(runs, [true, false, false]);
}

#[test]
fn a_denied_program_cannot_be_renamed_or_copied_but_a_denied_write_root_stays_writable() {
    let policy = compile(
        "files: { write: [/ws, /data], containerLayer: writable }
process: { exec: { deny: ['/*/bin/a', /app/tool, /data, /tmp] } }",
    );
    for (path, access, expected) in [
        ("/ws/bin/a", Access::Write, Some(Kind::ReadOnly)),
        ("/app/tool", Access::Write, Some(Kind::ReadOnly)),
        ("/app/tool", Access::Read, Some(Kind::ExecDenied)),
        ("/run/paddock-trust/bin/paddock", Access::Write, Some(Kind::ReadOnly)),
        ("/ws/bin/b", Access::Write, None),
        ("/data/a", Access::Write, None),
        ("/data/a", Access::Read, None),
        ("/data/a", Access::Execute, Some(Kind::ExecDenied)),
        ("/tmp/a", Access::Write, None),
    ] {
        assert_eq!(
            policy.explain(&Question::LayerFile(path.into(), access), &[]).refusal,
            expected,
            "{path} {access:?}"
        );
    }
}

#[test]
fn a_hard_link_of_a_denied_program_is_denied() {
    let directory = tempfile::tempdir().unwrap();
    let [program, link] = ["program", "link"].map(|name| directory.path().join(name));
    fs::write(&program, "").unwrap();
    fs::hard_link(&program, &link).unwrap();
    let policy = compile(&format!("process: {{ exec: {{ deny: [{}] }} }}", program.display()));
    assert_eq!(refusal(&policy, link.to_str().unwrap(), Access::Execute), Some(Kind::ExecDenied));
}

#[test]
fn a_denied_symlink_denies_its_target_except_in_an_image() {
    let directory = tempfile::tempdir().unwrap();
    let [link, target] = ["link", "target"].map(|name| directory.path().join(name));
    fs::write(&target, "").unwrap();
    symlink(&target, &link).unwrap();
    let refusals = ["", "match: [{ container: { name: a } }]\n"].map(|selector| {
        let policy = compile(&format!("{selector}process: {{ exec: {{ deny: [{}] }} }}", link.display()));
        refusal(&policy, target.to_str().unwrap(), Access::Execute)
    });
    assert_eq!(refusals, [Some(Kind::ExecDenied), None]);
}

#[test]
fn each_error_has_its_position_and_cause() {
    for (rules, place, cause) in [
        ("deny: [curl]", "4:18", "write the full path"),
        ("deny: ['**/curl']", "4:18", "write the full path"),
        ("deny: [bin/curl]", "4:18", "must start with `/`"),
        ("allow: [/usr/../a]", "4:19", "`..`"),
        ("allow: []", "4:18", "matches nothing"),
        ("fromWritable: no", "4:25", "`no`"),
        ("allow: [/a/b], deny: [/a]", "4:19", "no effect against process.exec.deny: /a"),
    ] {
        check(&format!("process:\n  exec: {{ {rules} }}"), place, cause);
    }
}

#[test]
fn rules_that_stop_every_program_or_that_other_keys_undo_get_a_warning() {
    for (files, exec, expected) in [
        ("", "allow: [/usr/bin]", "no libraries"),
        ("", "allow: [/usr/bin, /usr/lib]", ""),
        ("containerLayer: writable", "fromWritable: deny", "no program of the image"),
        ("containerLayer: writable", "allow: [/usr]", "can add any program"),
        ("containerLayer: writable, readOnly: [/usr]", "allow: [/usr], fromWritable: deny", ""),
        ("mode: audit", "fromWritable: deny", "audit mode"),
    ] {
        let policy = compile(&format!("files: {{ {files} }}\nprocess: {{ exec: {{ {exec} }} }}")).policy;
        let warnings = String::from_iter(policy.exec_warnings().map(|warning| warning.cause));
        assert!(
            warnings.contains(expected) && warnings.is_empty() == expected.is_empty(),
            "{exec}: {warnings}"
        );
    }
}
