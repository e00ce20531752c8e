//! Enforcement inside a pod.

use std::collections::BTreeSet;

use libc::{EACCES, EPERM};
use paddock_tests::{API_SERVICE, Cluster, TOOLS, site};
use serde_json::Value;

pub const FORBIDDEN: &str = "file create /outside/f";
pub const LABEL: &str = "agents.x-k8s.io/sandbox-name-hash: abc";
/// Prints what a container was given.
const SHOW: &str = "echo $API_KEY $SSL_CERT_FILE $JAVA_TOOL_OPTIONS; cat $NODE_EXTRA_CA_CERTS";
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// A StatefulSet in which each container starts with a forbidden operation.
pub fn agent() -> String {
    format!(
        "apiVersion: apps/v1
kind: StatefulSet
metadata: {{ name: agent, namespace: agents }}
spec:
  selector: {{ matchLabels: {{ {LABEL} }} }}
  template:
    metadata: {{ labels: {{ {LABEL} }} }}
    spec:
      initContainers:
        - {{ name: init, image: '{TOOLS}', command: [sh, -c, 'act {FORBIDDEN}; {SHOW}; echo farewell >/dev/termination-log'] }}
        - name: sidecar
          image: '{TOOLS}'
          restartPolicy: Always
          command: [sh, -c, 'act {FORBIDDEN}; {SHOW}; exec httpd -f -p 8080 -h /facts']
          volumeMounts: [{{ name: facts, mountPath: /facts }}]
          readinessProbe: {{ httpGet: {{ path: /name, port: 8080 }}, timeoutSeconds: 60 }}
      containers:
        - name: main
          image: '{TOOLS}'
          command: [sh, -c, 'act {FORBIDDEN}; {SHOW}; exec act pause']
          env: [{{ name: API_KEY, value: own }}, {{ name: JAVA_TOOL_OPTIONS, value: -Xmx1g }}]
          startupProbe: {{ exec: {{ command: [cat, {ACCOUNT}/namespace] }}, timeoutSeconds: 60, periodSeconds: 3 }}
      volumes:
        - name: facts
          projected: {{ sources: [downwardAPI: {{ items: [{{ path: name, fieldRef: {{ fieldPath: metadata.name }} }}] }}] }}"
    )
}

pub fn every_container_is_confined_and_named(cluster: &mut Cluster) {
    cluster.sh(&format!(
        "kubectl -n agents debug agent-0 --profile=baseline -c debugger --image={TOOLS} -- sh -c 'act {FORBIDDEN}; {SHOW}'"
    ));
    let names = ["debugger", "init", "main", "sidecar"];
    assert_eq!(names.map(|name| cluster.first_line(&format!("agent-0 -c {name}"))), ["13"; 4]);
    assert_eq!(cluster.act_each("agent-0", [FORBIDDEN, "file create /tmp/f"]), [EACCES, 0]);
    let termination_message = "kubectl -n agents get pod agent-0 -o 'jsonpath={.status.initContainerStatuses[0].state.terminated.message}'";
    assert_eq!(cluster.sh(termination_message), "farewell");

    let sandbox = cluster.sandbox("agent-0", "agent-sandbox");
    assert!(
        sandbox["gated"] == true && sandbox["name"].to_string().contains("/kubepods/besteffort/pod"),
        "{sandbox}"
    );
    let events = cluster.wait("the events", || {
        let lines = cluster.sh(
            "kubectl -n paddock exec daemonset/paddock -- paddock events --json --sandbox agents/agent-0",
        );
        Some(Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap())))
            .filter(|events| events.len() >= 5)
    });
    // Nothing that the runtime or the probes did was refused.
    assert!(events.len() == 5 && events.iter().all(|event| event["target"] == "/outside/f"), "{events:#?}");
    let containers =
        BTreeSet::from_iter(events.iter().map(|event| event["sandbox"]["container"]["name"].as_str()));
    assert_eq!(Vec::from_iter(containers), names.map(Some));
    assert_eq!(events[0]["sandbox"]["pod"]["owner"], "StatefulSet/agent");

    let (metrics, pod) = (cluster.metrics(), "namespace=agents pod=agent-0 owner=StatefulSet/agent");
    assert_eq!(metrics.sum(&format!("paddock_sandbox_violations_total {pod} control=file")), 5);
    assert_eq!(metrics.sum(&format!("paddock_sandbox_container_violations_total {pod} container=main")), 2);
    assert_eq!(metrics.sum(&format!("paddock_sandbox_container_info {pod} image={TOOLS}")), 4);
}

/// `install` gave the example's policy a credential. This takes it away again, and the containers keep what they got.
pub fn every_container_gets_the_authority_and_the_placeholder(cluster: &mut Cluster) {
    cluster.sh("kubectl patch sandboxpolicy agent-sandbox --type=merge -p 'spec: { credentials: null, network: { default: public } }'");
    cluster.until("kubectl wait --for=jsonpath={.status.lastGood.generation}=3 sandboxpolicy/agent-sandbox");
    let authority = cluster.on_node("cat /run/paddock-trust/ca.pem");
    let logs = ["debugger", "init", "main", "sidecar"].map(|name| format!("logs agent-0 -c {name}"));
    for command in logs.into_iter().chain([format!("exec agent-0 -c main -- sh -c '{SHOW}'")]) {
        let shown = cluster
            .until(&format!("kubectl -n agents {command} | grep -B99 'END CERTIFICATE' | grep -vx 13"));
        let (variables, certificate) = shown.split_once('\n').unwrap();
        let variables = Vec::from_iter(variables.split(' '));
        assert!(
            variables[0] == "paddock-placeholder" && variables[1].starts_with("/run/paddock-trust/"),
            "{command}: {shown}"
        );
        assert_eq!(variables.contains(&"-Xmx1g"), command.contains("main"), "{command}: {shown}");
        assert_eq!(certificate, authority, "{command}");
    }
    let mount = cluster.sh("kubectl -n agents exec agent-0 -c main -- cat /proc/mounts | grep paddock-trust");
    assert!(mount.contains(" ro,"), "{mount}");
}

/// The pod `late` has no policy yet, and shows that each operation works without one.
pub fn cluster_addresses_are_refused_while_dns_and_probes_work(cluster: &mut Cluster) {
    cluster.apply(&format!(
        "{{ apiVersion: v1, kind: Pod, metadata: {{ name: late, namespace: agents }},
           spec: {{ containers: [{{ name: main, image: '{TOOLS}', command: [httpd, -f, -p, '8080'] }}] }} }}"
    ));
    cluster.until("kubectl -n agents wait --for=condition=Ready pod/late");
    let given = "kubectl -n agents exec late -- sh -c 'echo $API_KEY$SSL_CERT_FILE /run/paddock*'";
    assert_eq!(cluster.sh(given), "/run/paddock*");
    let other = cluster.sh("kubectl -n agents get pod late -o jsonpath={.status.podIP}");
    let places = [format!("{other}:8080"), "10.244.0.1:9744".to_owned(), format!("{API_SERVICE}:443")];
    let public = [200, 130, 1].map(|last| format!("{}:443", site(last)));
    let [pod, node, service] = places.map(|place| format!("net open {place}"));
    let [server, in_range, site] = public.map(|place| format!("net open {place}"));
    let [token, authority] = ["token", "ca.crt"].map(|name| format!("file read {ACCOUNT}/{name}"));
    let operations =
        [&pod, &node, &service, &server, &in_range, &site, &token, &authority].map(String::as_str);
    assert_eq!(cluster.act_each("late", operations), [0; 8]);
    assert_eq!(cluster.act_each("agent-0", operations), [EPERM, EPERM, EPERM, EPERM, EPERM, 0, EACCES, 0]);
    let fetched = cluster.sh("kubectl -n agents exec agent-0 -c main -- sh -c 'wget -qO /dev/null pkg.test && wget -qO- 127.0.0.1:8080/name'");
    assert_eq!(fetched, "agent-0");

    cluster.sh(&format!(
        "kubectl patch sandboxpolicy agent-sandbox --type=merge -p 'spec: {{ files: {{ allowRead: [{ACCOUNT}] }},
            network: {{ allow: [{{ cidr: {other}, ports: [8080] }}, cidr: {API_SERVICE}] }} }}'"
    ));
    cluster.until("kubectl wait --for=jsonpath={.status.lastGood.generation}=4 sandboxpolicy/agent-sandbox");
    assert_eq!(cluster.act_each("agent-0", operations), [0, EPERM, 0, EPERM, EPERM, 0, 0, 0]);
}

pub fn serious_violations_become_a_few_events_on_the_pod(cluster: &mut Cluster) {
    // Each calls bpf(2) under a different command name, so that no event is deduplicated.
    cluster.sh("kubectl -n agents exec agent-0 -c main -- sh -c 'for n in $(seq 15); do busybox ln -s /usr/bin/act /tmp/a$n; /tmp/a$n call 321 0 0 0; done'");
    let described = cluster.until("kubectl -n agents describe pod agent-0 | grep SandboxViolation");
    assert!(
        described.contains("container main, policy agent-sandbox: denied read")
            && described.contains("/token"),
        "{described}"
    );
    let withheld = cluster.wait("the limit", || {
        Some(cluster.metrics().0).filter(|text| !text.contains("events_withheld_total 0"))
    });
    assert!(withheld.contains("paddock_kubernetes_events_withheld_total "));
    assert!(!described.contains("/outside/f"), "{described}");
}
