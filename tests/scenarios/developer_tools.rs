//! Real tools that a developer uses under `sudo paddock run`, and that once needed more than the documented flags.

use std::fs;

use paddock_tests::{
    Fixture, HOST, Internet,
    developer::{HOME, add_dana, as_dana, quietly},
    site,
};

const PACKAGE: &str = r#"mkdir package; echo '{"name": "x", "version": "1.0.0"}' >package/package.json
    echo 42 >package/answer; tar -czf x.tgz package"#;

#[test]
fn pnpm_adds_to_a_project_that_was_installed_outside() {
    let _daemon = Fixture::warm().daemon("");
    add_dana();
    HOST.sh("mkdir -p /opt/pnpm; tar -xzf /usr/local/bin/pnpm.tgz -C /opt/pnpm --strip-components 1");
    let add = "node /opt/pnpm/bin/pnpm.cjs add --offline --config.update-notifier=false";
    as_dana(&format!(
        "cd app; {PACKAGE}; echo {{}} >package.json; {add} ./x.tgz
        for name in y z; do sed -i \"s/\\\"[xy]\\\"/\\\"$name\\\"/\" package/package.json; tar -czf $name.tgz package; done
        echo '{{ version: 1, name: a, files: {{ use: [node] }} }}' >~/policy.yaml
        run --policy ~/policy.yaml -- {add} ./y.tgz; run --profile node -- {add} ./z.tgz
        cat node_modules/[xyz]/answer | xargs; test ! -e .pnpm-store; test ! -e ~/.pnpm-store"
    ))
    .expect(0, &["42 42 42"]);
}

#[test]
fn pip_and_npm_install_from_the_registries_that_they_are_configured_with() {
    let (fixture, _internet) = (Fixture::warm(), Internet::trusted());
    let daemon = fixture.daemon("");
    add_dana();
    HOST.sh(&format!(
        r#"rm -rf /srv/files; mkdir -p /srv/files/simple/x /srv/files/npm; cd /srv/files; {PACKAGE}
        echo '{{"name": "x", "dist-tags": {{"latest": "1.0.0"}}, "versions": {{"1.0.0": {{"name": "x", "version": "1.0.0",
            "dist": {{"tarball": "https://private.test/files/x.tgz"}}}}}}}}' >npm/x
        mkdir x-1.dist-info; echo 'print(43)' >x.py; touch x-1.dist-info/RECORD
        printf 'Metadata-Version: 2.1\nName: x\nVersion: 1\n' >x-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >x-1.dist-info/WHEEL
        python3 -m zipfile -c x-1-py3-none-any.whl x.py x-1.dist-info
        echo '<a href="/files/x-1-py3-none-any.whl">x</a>' >simple/x/index.html"#
    ));
    as_dana(
        "mkdir -p .config/pip .npm; printf '[global]\\nindex-url = https://pkg.test/files/simple\\n' >.config/pip/pip.conf
        printf 'registry=https://private.test/files/npm/\\n//private.test/:_authToken=made-up\\n' >.npmrc; cd app; echo {} >package.json
        run --profile python,node -- sh -ec 'pip -q install --target p x; npm install --silent x; echo $(cat node_modules/x/answer) $(python3 p/x.py)'
        test -d ~/.npm/_cacache",
    )
    .expect(0, &["42 43", "from https://pkg.test/files/simple", "from https://private.test/files/npm/, as set in ~/.npmrc"]);
    assert_eq!(
        daemon.metrics().sum("paddock_violations_total"),
        daemon.metrics().sum("paddock_violations_total severity=noise"),
        "{}",
        HOST.sh("paddock events")
    );
}

#[test]
fn ssh_works_through_an_agent_and_raises_no_alarm() {
    let (fixture, _internet) = (Fixture::warm(), Internet::start());
    let daemon = fixture.daemon("");
    add_dana();
    HOST.sh("tar -xf /usr/local/bin/ssh.tar -C / --keep-directory-symlink; mkdir -p /etc/dropbear");
    let mut server = HOST.spawn(&format!("exec ip netns exec peer dropbear -FER -p {}:22", site(1)));
    server.wait_for("Not backgrounding");
    quietly(
        "mkdir -m 700 .ssh; ssh-keygen -qt ed25519 -N '' -f .ssh/id_ed25519; cp .ssh/id_ed25519.pub .ssh/authorized_keys; touch .ssh/config",
    );
    let socket = format!("{HOME}/agent");
    let mut agent =
        HOST.spawn(&format!("exec setpriv --reuid 1800 --regid 1800 --clear-groups ssh-agent -Da {socket}"));
    agent.wait_for("Agent pid");
    let policy = format!(
        "version: 1\nname: a\nnetwork: {{ allow: [{{ host: git.test, ports: [22] }}], unixSockets: [{socket}] }}"
    );
    fs::write("/outside/policy.yaml", policy).unwrap();
    let run = |command: &str| {
        as_dana(&format!(
            "export SSH_AUTH_SOCK={socket}; cd app; run --policy /outside/policy.yaml -- {command}"
        ))
    };
    as_dana(&format!(
        "export SSH_AUTH_SOCK={socket}; ssh-add; ssh -o StrictHostKeyChecking=accept-new git.test true"
    ))
    .expect(0, &[]);

    let listing = run("git ls-remote dana@git.test:app");
    assert!(listing.stdout.contains("refs/heads/main") && listing.stderr.is_empty(), "{listing:#?}");
    assert_eq!(
        daemon.metrics().sum("paddock_violations_total"),
        daemon.metrics().sum("paddock_violations_total severity=noise")
    );
    let theft = run(&format!("cat {HOME}/.ssh/id_ed25519"));
    theft.expect(1, &["load the key into ssh-agent"]);
    assert!(!theft.stderr.contains("allowRead"));
    assert_eq!(daemon.metrics().sum("paddock_violations_total severity=critical"), 1);
}
