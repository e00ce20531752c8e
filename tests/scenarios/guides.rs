//! Follows the manual's quick starts and guides as an ordinary user with sudo, on a host that has the package.

use std::{fs, path::Path};

use paddock_tests::{Engine, HOST, HowTo, Internet, ROOTFS, SITES_CA, manual, wait_for};

const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Does nothing if an earlier test of this boot has done it.
fn install_package_and_user() {
    if !Path::new("/home/dev").exists() {
        HOST.sh("dpkg -i /usr/local/bin/paddock.deb
            useradd --create-home --groups docker dev; echo 'dev ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/dev
            cd /home/dev; mkdir app .ssh; echo key >.ssh/id_ed25519; chown -R dev .");
    }
}

#[track_caller]
fn follow(page: &HowTo) {
    install_package_and_user();
    page.follow_with(|script| {
        fs::write("/run/step.sh", script).expect("a file");
        HOST.run("cd /home/dev/app; runuser -u dev -- sh /run/step.sh")
    });
}

/// Starts the `.test` sites, and has the host trust them.
fn trusted_internet() -> Internet {
    let internet = Internet::start();
    HOST.sh(&format!("cat {SITES_CA} >>{CA_BUNDLE}"));
    internet
}

fn docker() -> Engine {
    install_package_and_user();
    let docker = Engine::docker();
    let is_connected = || HOST.sh("paddock status --json").contains(r#""state":"connected""#);
    wait_for("the daemon to connect to Docker", || is_connected().then_some(()));
    docker
}

#[test]
fn the_readme_and_the_quick_start_for_one_command() {
    let _internet = trusted_internet();
    follow(&manual!("getting-started/install.md").section("Check the host"));
    follow(&manual!("../README.md").introduction());
    follow(&manual!("getting-started/command.md"));
    follow(&manual!("getting-started/agent.md"));
}

#[test]
fn the_quick_start_for_docker_and_the_guides_that_use_its_policy() {
    let (_internet, _docker) = (Internet::start(), docker());
    follow(&manual!("getting-started/docker.md"));
    follow(&HowTo::fail_closed("Docker"));
    follow(&manual!("guides/export.md"));
    follow(&manual!("guides/denials.md"));
}

#[test]
fn the_guides_to_egress_and_credentials() {
    let (internet, _docker) = (trusted_internet(), docker());
    HOST.sh(&format!(
        "image=$(mktemp -d); cp -a {ROOTFS}/. $image
        cp --parents /usr/bin/curl $(ldd /usr/bin/curl | grep -o '/[^ ]*') {CA_BUNDLE} $image
        tar -cC $image . | docker import - my-agent"
    ));
    follow(&manual!("guides/egress.md"));
    follow(&manual!("guides/credentials.md"));
    let mut requests = internet.requests();
    requests.retain(|request| request.starts_with("api.test"));
    assert_eq!(
        requests,
        ["models", "echo"].map(|path| format!("api.test GET /v1/{path} Bearer sk-example-0123456789"))
    );
}

#[test]
fn the_guide_from_audit_mode_to_enforcement() {
    follow(&manual!("guides/audit-to-enforce.md"));
}

#[test]
fn the_guides_to_an_incident_and_to_monitoring() {
    follow(&manual!("guides/incident.md"));
    HOST.sh("grep -q /etc/profile /home/dev/app/job-42.html");
    wait_for("the unit to end", || (HOST.run("systemctl is-active job-42").code != Some(0)).then_some(()));
    follow(&manual!("guides/monitoring.md"));
}
