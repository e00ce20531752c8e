//! Real package managers install into the layer of real containers. The tools are the guest's, mounted read-only, so
//! the image is small. The packages are built here.

use libc::EACCES;
use paddock_tests::{AGENT, Daemon, Engine, Fixture, HOST, wait_for};

const LISTED: &str = "version: 1\nname: agents\nmatch: [container: { labels: { role: agent } }]\n";
const WRITABLE: &str = "files: { containerLayer: writable }\n";

/// Builds the image `tools`, and two versions of a Debian package in `/outside`.
fn prepare(engine: &Engine) {
    HOST.sh(&format!(
        r#"mkdir /ws/image; cd /ws/image
        mkdir -p etc/apt/apt.conf.d etc/apt/preferences.d opt root tmp usr/local/bin var/cache/apt/archives/partial var/log/apt
        mkdir -p var/lib/apt/lists/partial var/lib/dpkg/info var/lib/dpkg/updates; touch var/lib/dpkg/status; chmod 1777 tmp
        for name in bin lib lib64 sbin; do ln -s usr/$name .; done
        (cd /etc; cp -a alternatives group gshadow login.defs nsswitch.conf passwd python3* shadow /ws/image/etc)
        cp --parents /etc/ssl/certs/ca-certificates.crt .
        cp /usr/local/bin/act usr/local/bin; tar -c . | {} import - tools
        for version in 1 2; do
            mkdir /ws/$version; cd /ws/$version; mkdir -p DEBIAN etc/ca-certificates/update.d etc/ssh opt/hello/$version usr/local/bin
            printf 'Package: hello\nVersion: %s\nArchitecture: all\nMaintainer: a <a@example.org>\nDescription: a\n' $version >DEBIAN/control
            printf '#!/bin/sh -e\ngetent passwd hello || useradd --system hello\nchown hello /opt/hello\n' >DEBIAN/postinst
            printf '#!/bin/sh\necho hello %s\n' $version >usr/local/bin/hello
            echo $version >etc/ssh/hello.conf; echo /etc/ssh/hello.conf >DEBIAN/conffiles
            chmod 755 DEBIAN/postinst; chmod 4755 usr/local/bin/hello
            ln usr/local/bin/hello opt/hello/$version/link; ln -s hello usr/local/bin/hi
            dpkg-deb -Znone --build . /outside/hello-$version.deb
        done"#,
        engine.command
    ));
}

/// Starts the container `job`, with `/outside` as a volume that no rule lists.
fn start(engine: &Engine, daemon: &Daemon, flags: &str) {
    let tools = ["bin", "lib", "lib64", "sbin", "share"]
        .map(|name| format!("-v /usr/{name}:/usr/{name}:ro"))
        .join(" ");
    engine.sh(&format!(
        "run -d --name job --stop-timeout 0 --network none {AGENT} {tools} -v /outside:/packages {flags} \
         -e PATH=/usr/local/bin:/usr/sbin:/usr/bin tools sleep 3000"
    ));
    daemon.sandbox("job");
}

fn in_job(engine: &Engine, script: &str) -> String {
    engine.sh(&format!("exec job sh -ec '{script}'"))
}

fn serious_violations(daemon: &Daemon) -> u64 {
    let metrics = daemon.metrics();
    metrics.sum("paddock_violations_total") - metrics.sum("paddock_violations_total severity=noise")
}

fn install_upgrade_and_remove(engine: &Engine, daemon: &Daemon) {
    let before = serious_violations(daemon);
    let script = "dpkg -i /packages/hello-1.deb >&2; hi; dpkg -i /packages/hello-2.deb >&2; hi
        ls /opt/hello; stat -c %U /opt/hello; stat -c %a /usr/local/bin/hello; dpkg --purge hello >&2; test ! -e /opt/hello; ls /usr/local/bin";
    assert_eq!(
        in_job(engine, script),
        "hello 1\nhello 2\n2\nhello\n4755\nact",
        "{}",
        HOST.sh("paddock events")
    );
    assert_eq!(serious_violations(daemon), before, "{}", HOST.sh("paddock events"));
    let mounted = ["file create /packages/new", "file write /etc/hosts", "file write /etc/hostname"];
    assert_eq!(engine.act_each("job", mounted), [EACCES; 3]);
}

#[test]
fn dpkg_is_refused_with_a_remedy_and_works_once_that_is_applied() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    prepare(&docker);
    let daemon = fixture.daemon_with(LISTED, "").wait_for_engine("docker");
    start(&docker, &daemon, "");
    assert_ne!(HOST.run("docker exec job dpkg -i /packages/hello-1.deb").code, Some(0));
    let event = wait_for("the denial", || daemon.printed().first().cloned());
    assert_eq!(event["remedy"], format!("add {}", WRITABLE.trim()), "{event}");

    fixture.write_policy(&format!("{LISTED}files: {{ containerLayer: writable, secret: ['**/.env'] }}"));
    HOST.sh("paddock reload");
    install_upgrade_and_remove(&docker, &daemon);
}

#[test]
fn soak_apt_pip_and_npm_work_and_learn_drafts_the_key() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    prepare(&docker);
    HOST.sh(r#"cd /ws; mkdir x-1.dist-info package; echo 'print(42)' >x.py; touch x-1.dist-info/RECORD
        printf 'Metadata-Version: 2.1\nName: x\nVersion: 1\n' >x-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >x-1.dist-info/WHEEL
        python3 -m zipfile -c /outside/x-1-py3-none-any.whl x.py x-1.dist-info
        echo '{"name": "y", "version": "1.0.0", "bin": "y.js"}' >package/package.json
        printf '#!/usr/bin/env node\nconsole.log(43)\n' >package/y.js; tar -czf /outside/y.tgz package"#);
    let daemon = fixture.daemon_with(&format!("{LISTED}mode: audit"), "").wait_for_engine("docker");
    start(&docker, &daemon, "");
    in_job(&docker, "dpkg -i /packages/hello-1.deb");
    let draft = HOST.sh("paddock learn --sandbox job | tee /ws/draft.yaml");
    assert!(draft.contains("\n  containerLayer: writable\n"), "{draft}");
    HOST.run("paddock replay --sandbox job --policy /ws/draft.yaml").expect(0, &[]);

    fixture.write_policy(&format!("{LISTED}{WRITABLE}"));
    HOST.sh("paddock reload");
    let before = serious_violations(&daemon);
    let script = "apt-get install -y /packages/hello-2.deb >&2; hello
        pip -q install --break-system-packages --no-index /packages/x-1-py3-none-any.whl; python3 -m x
        npm install --global --offline --no-audit --no-fund --no-update-notifier --silent /packages/y.tgz; y";
    assert_eq!(in_job(&docker, script), "hello 2\n42\n43");
    assert_eq!(serious_violations(&daemon), before, "{}", HOST.sh("paddock events --action denied"));
    assert_eq!(docker.act_each("job", ["file create /packages/new"]), [EACCES]);
    let report = HOST.run("paddock inspect job").stdout;
    let checks = ["root_user", "writable_root", "movable_volume", "no_container_layer"];
    assert_eq!(checks.map(|it| report.contains(it)), [true, false, false, false], "{report}");
}

#[test]
fn soak_podman_has_a_layer_unless_its_root_is_a_directory() {
    let (fixture, podman) = (Fixture::warm(), Engine::podman());
    prepare(&podman);
    let daemon = fixture.daemon_with(&format!("{LISTED}{WRITABLE}"), "").wait_for_engine("podman");
    start(&podman, &daemon, "");
    install_upgrade_and_remove(&podman, &daemon);

    podman.sh(&format!(
        "run -d --name plain --stop-timeout 0 --network none {AGENT} --rootfs {} /bin/sleep 600",
        paddock_tests::ROOTFS
    ));
    wait_for("the caveat", || {
        daemon.sandbox("plain")["caveat"]
            .as_str()?
            .contains("files.containerLayer has no effect")
            .then_some(())
    });
    assert_eq!(podman.act_each("plain", ["file create /usr/new"]), [EACCES]);
}
