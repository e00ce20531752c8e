//! The sources of a credential's secret, and who may name a command.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use serde_json::json;
use tempfile::TempDir;

use super::{HEAD, compile, try_compile};
use crate::{Compiled, Policy, SecretSource, check_commands_out_of_reach, load_one, parse, resource::Spec};

fn credential(keys: &str) -> String {
    format!("credentials: [{{ host: a.test, {keys} }}]")
}

/// A directory that only root can change.
struct Tree(TempDir);

impl Tree {
    fn new() -> Self {
        Self(agent_sys::root_only_test_directory().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Replaces `DIR` with this directory.
    fn fill(&self, text: &str) -> String {
        text.replace("DIR", self.0.path().to_str().unwrap())
    }

    fn write(&self, name: &str, text: &str) {
        agent_sys::create_private_directory(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), self.fill(text)).unwrap();
        self.chmod(name, 0o755);
    }

    fn chmod(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).unwrap();
    }

    fn policy(&self, command: &str) -> Policy {
        self.write("policies/a.yaml", &format!("{HEAD}{}", credential(&format!("command: [{command}]"))));
        load_one(&self.path("policies/a.yaml")).unwrap()
    }
}

fn authorise(policy: &Policy) -> Result<PathBuf, String> {
    let SecretSource::Command(command) = &policy.credentials[0].value.source else { panic!("no command") };
    command.authorise([])
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T, impl ToString>, words: &str) {
    let cause = outcome.map_err(|error| error.to_string()).unwrap_err();
    assert!(cause.contains(words), "no {words:?} in {cause:?}");
}

#[test]
fn a_wrong_source_is_named_and_never_quoted() {
    for (keys, cause) in [
        ("scheme: Bearer", "needs `file`, `command` or `secretKeyRef`"),
        ("file: /k, command: [a]", "only one of"),
        ("command: [a], secretKeyRef: { name: a, key: b }", "only one of"),
        ("command: []", "is empty"),
        ("command: null", "is empty"),
        ("command: ['op read sk-pasted']", "no shell splits"),
        ("command: [./sk-pasted]", "a name, such as vault, or an absolute path"),
        ("command: ['KEY=sk-pasted', op]", "a name, such as vault"),
        ("command: [/opt/../sk-pasted]", "`..`"),
        ("command: [a, \"sk-pasted\\0\"]", "zero byte"),
        ("command: [a], refresh: 600", "from 1s to 24h"),
        ("command: [a], refresh: 0s", "from 1s to 24h"),
        ("command: [a], commandEnvFile: sk-pasted", "absolute path"),
        ("file: /k, refresh: 1m", "`refresh` needs `command`"),
        ("file: /k, commandEnvFile: /e", "`commandEnvFile` needs `command`"),
        ("secretKeyRef: { name: a/sk-pasted, key: b }", "goes in `namespace`"),
        ("secretKeyRef: { name: 'a,sk-pasted=b', key: b }", "a Secret's name"),
        ("secretKeyRef: { namespace: ../sk-pasted, name: a, key: b }", "a namespace's name"),
        ("secretKeyRef: { name: a, key: 'sk-pasted=' }", "a Secret's key"),
    ] {
        let error = try_compile(&credential(keys)).unwrap_err().to_string();
        assert!(
            error.starts_with("p.yaml:3:") && error.contains(cause) && !error.contains("sk-pasted"),
            "{error}"
        );
    }
    assert_fails(try_compile(&credential("secretKeyRef: { name: a }")), "key");
}

#[test]
fn each_source_survives_storage_and_a_draft() {
    for (keys, name) in [
        ("file: /etc/k", "k"),
        ("command: [/bin/get, --version, 010, true], refresh: 1h30m, commandEnvFile: /etc/e", "get"),
        ("secretKeyRef: { name: a.b, key: API_KEY }", "a.b/API_KEY"),
        ("secretKeyRef: { namespace: n, name: a, key: k }", "a/k"),
    ] {
        let policy = compile(&credential(keys)).policy;
        let source = &policy.credentials[0].value.source;
        assert_eq!(source.name(), name);
        assert_eq!(serde_json::from_value::<Policy>(json!(policy)).unwrap(), policy);
        let written = source.as_written().to_string();
        let again = compile(&credential(&written[1..written.len() - 1])).policy;
        assert_eq!(again.credentials[0].value.source, *source);
    }
}

#[test]
fn no_sandbox_reads_a_commands_variables() {
    let compiled = compile(&credential("command: [a], commandEnvFile: /srv/vault.env"));
    assert!(
        !compiled.path_trie.verdict(Path::new("/srv/vault.env"), agent_common::files::Access::Read).allows()
    );
}

#[test]
fn a_resource_may_name_a_secret_but_no_command() {
    let spec = |source: &str, value| {
        Spec::new("a", &json!({ "credentials": [{ "host": "a.test", source: value }] }))
    };
    spec("secretKeyRef", json!({ "name": "a", "key": "b" })).policy().unwrap();
    assert_fails(spec("command", json!(["true"])).policy(), "a resource cannot have a `command`");
}

#[test]
fn only_a_file_that_nobody_else_can_change_may_name_a_command() {
    let tree = Tree::new();
    let (policy, load) = (tree.policy("sh"), |name: &str| load_one(&tree.path(name)).unwrap());
    policy.confirm_provenance().unwrap();
    assert!(authorise(&policy).unwrap().ends_with("bin/sh"));

    for (name, mode) in [("policies/a.yaml", 0o664), ("policies", 0o775), ("policies", 0o1777), ("", 0o757)] {
        tree.chmod(name, mode);
        let cause = format!("{:?} has the mode {mode:04o}", PathBuf::from_iter(tree.path(name).components()));
        assert_fails(load("policies").check_provenance(), &cause);
        assert_fails(authorise(&load("policies/a.yaml")), &cause);
        assert_fails(policy.confirm_provenance(), &cause);
        tree.chmod(name, 0o755);
    }

    // Others can replace a symlink in their directory, wherever it leads.
    tree.write("shared/x", "");
    tree.chmod("shared", 0o777);
    symlink("../policies/a.yaml", tree.path("shared/link.yaml")).unwrap();
    symlink("shared/link.yaml", tree.path("chain.yaml")).unwrap();
    symlink("policies/a.yaml", tree.path("direct.yaml")).unwrap();
    for name in ["shared/link.yaml", "chain.yaml", "shared/../policies/a.yaml"] {
        assert_fails(load(name).check_provenance(), "shared\" has the mode 0777");
    }
    load("direct.yaml").check_provenance().unwrap();
    let through_proc = load_one(tree.fill("/proc/self/rootDIR/direct.yaml").as_ref()).unwrap();
    assert_fails(through_proc.check_provenance(), "\"/proc\" has links");

    assert_fails(authorise(&policy.clone().restored_from(&tree.path("shared/x"))), "was restored from");
    authorise(&policy.restored_from(&tree.path("direct.yaml"))).unwrap();

    symlink(".", tree.path("policies/..data")).unwrap();
    assert_fails(load("policies").check_provenance(), "Kubernetes volume");
}

#[test]
fn a_file_of_another_user_does_not_qualify() {
    let tree = Tree::new();
    tree.policy("sh");
    // Without root this fails, and the file then belongs to a user other than root anyway.
    let _ = std::os::unix::fs::chown(tree.path("policies/a.yaml"), Some(1000), None);
    let policy = load_one(&tree.path("policies/a.yaml")).unwrap();
    assert_fails(policy.command_warnings().next().map_or(Ok(()), Err), "belongs to user");
}

#[test]
fn a_command_counts_only_if_the_checked_file_has_it() {
    let tree = Tree::new();
    let genuine = tree.policy("sh");
    let text = format!("{HEAD}{}", credential("command: [id]"));
    let mut other = parse(&text, "a.yaml").unwrap().remove(0);
    assert_fails(authorise(&other), "not read from a file");
    // As if the path had led to another file at first.
    other.set_provenance(&tree.path("policies/a.yaml"), &text);
    assert_fails(authorise(&other), "changed while it was read");

    tree.policy("id");
    assert_fails(genuine.confirm_provenance(), "no longer has this credential");
}

#[test]
fn nobody_else_may_be_able_to_change_the_program_its_interpreter_or_its_script() {
    let tree = Tree::new();
    for (name, text) in [
        ("shared/get", ""),
        ("bin/loose", ""),
        ("bin/direct", "#!DIR/shared/get -e\n"),
        ("bin/indirect", "#! /usr/bin/env -S DIR/shared/get\n"),
        ("bin/windows", "#!/bin/sh\r\n"),
        ("bin/good", "#!/usr/bin/env sh\n"),
    ] {
        tree.write(name, text);
    }
    tree.chmod("shared", 0o777);
    tree.chmod("bin/loose", 0o775);
    symlink("../shared/get", tree.path("bin/link")).unwrap();
    for command in
        ["DIR/shared/get", "DIR/bin/link", "DIR/bin/direct", "DIR/bin/indirect", "sh, -e, DIR/shared/get"]
    {
        assert_fails(authorise(&tree.policy(command)), "shared\" has the mode 0777");
    }
    assert_fails(authorise(&tree.policy("DIR/bin/loose")), "loose\" has the mode 0775");
    assert_fails(authorise(&tree.policy("DIR/bin/windows")), r#"no program at "/bin/sh\r""#);
    assert_fails(authorise(&tree.policy("no-such-tool")), "no program \"no-such-tool\" in /usr/local/sbin:");
    assert_eq!(authorise(&tree.policy("DIR/bin/good")), Ok(tree.path("bin/good")));
}

#[test]
fn no_sandbox_may_be_able_to_write_what_a_command_depends_on() {
    let tree = Tree::new();
    tree.write("real/get", "#!/bin/sh\n");
    tree.write("links/x", "");
    symlink("../real/get", tree.path("links/get")).unwrap();
    let check = |command: &str, writer: &str| {
        let owner = Compiled::new(tree.policy(command)).unwrap();
        check_commands_out_of_reach(&[&owner], &[&compile(&tree.fill(writer))])
    };
    for (command, root, path) in [
        ("DIR/links/get", "DIR/real", "real/get"),
        ("DIR/links/get", "DIR/links", "links/get"),
        ("DIR/links/get", "DIR/policies", "policies/a.yaml"),
        ("DIR/links/get", "/usr", "/usr/bin/"),
        ("sh", "/usr/local/sbin", "/sh\""),
    ] {
        assert_fails(check(command, &format!("files: {{ write: [{root}] }}")), path);
    }
    assert_fails(check("sh", "files: { write: [DIR], readOnly: [DIR/policies/a.yaml] }"), "policies\"");
    check("DIR/links/get", "files: { write: [DIR/work, /tmp] }").unwrap();
    let of_container = |root| format!("match: [container: {{ name: a }}]\nfiles: {{ write: [{root}] }}");
    check("sh", &of_container("/usr")).unwrap();
    assert_fails(check("DIR/links/get", &of_container("DIR/real")), "policy test lets a sandbox write");

    for audited in ["mode: audit", "files: { mode: audit }"] {
        assert_fails(check("sh", audited), "it only audits files");
    }
    assert_fails(
        check("DIR/links/get", "match: [container: { name: a }]\nmode: audit"),
        "it only audits files",
    );
    check("sh", "mode: audit\nfiles: { mode: enforce }").unwrap();
}
