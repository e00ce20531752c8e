//! Each language's own TLS client uses a credential from a container that has only a label. None is told of the proxy.

use paddock_tests::{AGENT, DefaultSetup, Engine, Fixture, HOST};

use crate::{
    container_egress::{HEAD, TOOLS},
    proxy::prepare,
    transparent_proxy::{RULES, with_secret},
};

/// Each command, and the path that it requests. Docker's client stands for Go, and keytool for Java: they fail on
/// the mock's answer, but only after they have verified its certificate and sent their request.
const CLIENTS: [(&str, &str); 5] = [
    (r#"curl -sS -H "Authorization: Bearer $API_KEY" https://api.test/v1/curl"#, "/v1/curl"),
    (
        r#"python3 -c "import urllib.request as web; web.urlopen(\"https://api.test/v1/python\")""#,
        "/v1/python",
    ),
    (r#"node -e "fetch(\"https://api.test/v1/node\")""#, "/v1/node"),
    ("docker manifest inspect api.test/image", "/v2/"),
    ("/usr/lib/jvm/java-21-openjdk-amd64/bin/keytool -printcrl -file https://api.test/v1/java", "/v1/java"),
];

#[test]
fn openssl_python_node_go_and_java_need_only_a_label() {
    let (fixture, internet, docker) = (Fixture::warm(), prepare(), Engine::docker());
    let (_setup, daemon) = (DefaultSetup::install(), fixture.daemon_with(&format!("{HEAD}{RULES}"), ""));
    HOST.sh("tar -xf /usr/local/bin/java.tar -C /");
    docker.start("job", &format!("{AGENT} {TOOLS} -v /etc/java-21-openjdk:/etc/java-21-openjdk:ro"));
    let environment = docker.sh("exec job env");
    assert!(!environment.to_lowercase().contains("proxy"), "{environment}");
    for (command, path) in CLIENTS {
        let run = HOST.run(&format!("docker exec job sh -c '{command}'"));
        assert!(internet.requests().contains(&with_secret(&format!("api.test GET {path}"))), "{run:#?}");
    }
    assert_eq!(
        daemon.metrics().sum("paddock_violations_total control=network"),
        0,
        "{:#?}",
        daemon.printed()
    );
}

#[test]
fn podman_needs_only_a_label() {
    let (fixture, internet, podman) = (Fixture::warm(), prepare(), Engine::podman());
    let (_setup, _daemon) = (DefaultSetup::install(), fixture.daemon_with(&format!("{HEAD}{RULES}"), ""));
    // Docker, which an earlier scenario may have started, drops the packets that other bridges forward.
    HOST.sh("iptables -P FORWARD ACCEPT");
    let output = podman.sh(&format!("run --rm {AGENT} {TOOLS} busybox sh -c '{}'", CLIENTS[0].0));
    assert_eq!((&*output, internet.requests()), ("hello", vec![with_secret("api.test GET /v1/curl")]));
}
