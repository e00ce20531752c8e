//! The chart against a real control plane, whose nodes are only objects. The test plays the kubelets and the daemons.

use std::net::{Ipv4Addr, TcpListener};

use paddock_tests::{ControlPlane, Run, wait_for};

const KEY: &str = "paddock.internal/cannot-enforce";
const UPGRADE: &str = "helm upgrade paddock deploy/chart --namespace paddock --reset-then-reuse-values";
/// The name, architecture and pool of each node.
const NODES: [(&str, &str, &str); 5] = [
    ("arm", "arm64", "a"),
    ("mainframe", "s390x", "a"),
    ("old", "amd64", "b"),
    ("spare", "amd64", "c"),
    ("x86", "amd64", "a"),
];
/// A user's affinity with two terms, which selects the pools `a` and `b`.
const AFFINITY: &str = r#"affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms=[
    { "matchExpressions": [{ "key": "pool", "operator": "In", "values": ["a"] }] },
    { "matchExpressions": [{ "key": "pool", "operator": "In", "values": ["b"] }] }]"#;

struct Api(ControlPlane);

impl Api {
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let run = self.0.run(script);
        assert_eq!(run.code, Some(0), "{script}\n{run:#?}");
        run.stdout
    }

    /// Does the kubelets' work until `script` succeeds: terminating pods end, and those on `ready` nodes become ready.
    #[track_caller]
    fn until(&self, ready: &str, script: &str) {
        let kubelets = format!(
            r#"sleep 0.5
            kubectl -n paddock get pods --no-headers -o 'custom-columns=:metadata.name,:spec.nodeName,:metadata.deletionTimestamp,:status.phase' |
            while read -r pod node deleted phase; do
                case "$deleted $phase {ready} " in
                    2*) kubectl -n paddock delete pod $pod --force --wait=false ;;
                    *Pending*" $node "*) kubectl -n paddock patch pod $pod --subresource=status \
                        -p 'status: {{ phase: Running, conditions: [{{ type: Ready, status: "True" }}] }}' ;;
                esac
            done
            {script}"#
        );
        wait_for(script, || (self.0.run(&kubelets).code == Some(0)).then_some(()));
    }

    /// Waits until the pods are as listed, each as `NODE=DAEMONSET`.
    #[track_caller]
    fn await_pods(&self, expected: &str) {
        let list = "kubectl -n paddock get pods -l app.kubernetes.io/component!=gate -o 'jsonpath={range .items[*]}{.spec.nodeName}={.metadata.ownerReferences[0].name}{\"\\n\"}{end}'";
        self.until("", &format!("test \"$({list} | sort | xargs)\" = '{expected}'"));
    }

    /// Returns a function that runs kubectl with the token of the node's Paddock pod.
    fn as_daemon_on(&self, node: &str) -> impl Fn(&str) -> Run {
        let flags = self.sh(&format!(
            "pod=$(kubectl -n paddock get pods --field-selector spec.nodeName={node} -o jsonpath={{.items[0].metadata.name}})
            echo --kubeconfig=/dev/null --certificate-authority=$HOME/ca.pem \
                --server=$(kubectl config view -o jsonpath={{..server}}) \
                --token=$(kubectl -n paddock create token paddock --bound-object-kind Pod --bound-object-name $pod)"
        ));
        move |arguments| self.0.run(&format!("kubectl {flags} {arguments}"))
    }
}

#[test]
fn pods_are_admitted_and_no_node_stalls_a_rollout_or_can_change_another() {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|held| held.local_addr()).unwrap().port();
    let api = Api(ControlPlane::start(port));
    for (name, arch, pool) in NODES {
        api.sh(&format!(
            "echo '{{ apiVersion: v1, kind: Node, metadata: {{ name: {name}, labels: {{ kubernetes.io/os: linux, kubernetes.io/arch: {arch}, pool: {pool} }} }},
                spec: {{ taints: [{{ key: paddock.internal/not-enforcing, effect: NoSchedule }}, {{ key: other, effect: NoSchedule }}] }},
                status: {{ capacity: {{ cpu: 4, memory: 4Gi, pods: 10 }}, conditions: [{{ type: Ready, status: \"True\" }}] }} }}' |
            sed '1i ---' | kubectl create -f -"
        ));
    }
    api.sh("helm install paddock deploy/chart --namespace paddock --create-namespace --set minReadySeconds=0,startupTaint.enabled=true");
    api.await_pods("arm=paddock old=paddock spare=paddock x86=paddock");
    api.0
        .run("kubectl -n default run a --image a --overrides '{\"spec\":{\"priorityClassName\":\"system-node-critical\"}}'")
        .expect(1, &["insufficient quota to match these scopes"]);
    check_scc(&api);
    check_secrets(&api);
    check_node_patches(&api);

    // `old` is never ready. With three nodes, `maxUnavailable` is one pod.
    api.await_pods("arm=paddock old=paddock-cannot-enforce spare=paddock x86=paddock");
    let rolled_out = "kubectl -n paddock rollout status daemonset/paddock --watch=false | grep successfully";
    api.until("arm spare x86", rolled_out);
    api.sh(&format!("{UPGRADE} --set-json '{}'", AFFINITY.replace('\n', "")));
    api.until("arm x86", rolled_out);
    api.await_pods("arm=paddock old=paddock-cannot-enforce x86=paddock");

    api.until("arm old x86", &rolled_out.replace("/paddock", "/paddock-gate"));

    api.sh(&format!("{UPGRADE} --set unload=true"));
    api.await_pods("arm=paddock old=paddock x86=paddock");
}

/// OpenShift's admission plugin asks this question of the authorizer.
fn check_scc(api: &Api) {
    let may_use = |account: &str| {
        api.sh(&format!(
            "echo '---\n{{ apiVersion: authorization.k8s.io/v1, kind: SubjectAccessReview, spec: {{ user: \"system:serviceaccount:paddock:{account}\",
                resourceAttributes: {{ namespace: paddock, verb: use, group: security.openshift.io, resource: securitycontextconstraints, name: privileged }} }} }}' |
            kubectl create -f - -o jsonpath={{.status.allowed}}"
        ))
    };
    assert_eq!(["paddock", "default"].map(may_use), ["true", "false"]);
}

fn check_secrets(api: &Api) {
    let kubectl = api.as_daemon_on("x86");
    kubectl("-n paddock get secrets --field-selector metadata.name=paddock-credentials").expect(0, &[]);
    for others in [
        "-n paddock",
        "-n paddock --field-selector metadata.name=a",
        "-n kube-system --field-selector metadata.name=paddock-credentials",
        "--all-namespaces",
    ] {
        kubectl(&format!("get secrets {others}")).expect(1, &["forbidden"]);
    }
    let rule = |flags: &str| {
        api.sh(&format!(
            "helm template paddock deploy/chart -s templates/rbac.yaml {flags} | grep '\\[secrets\\]' || true"
        ))
    };
    assert_eq!(rule("--set-json credentialSecrets=[]"), "");
    assert!(rule("--set credentialSecrets={a}").contains(r#"resourceNames: ["a"]"#));
}

/// Leaves the node `old` labelled as its daemon would.
fn check_node_patches(api: &Api) {
    let kubectl = api.as_daemon_on("old");
    let patch = |node: &str, patch: &str| kubectl(&format!("patch node {node} --type=merge -p '{patch}'"));
    let mark = |value: &str| {
        format!("metadata: {{ labels: {{ {KEY}: {value} }}, annotations: {{ {KEY}: {value} }} }}")
    };
    wait_for("the admission policy", || {
        kubectl("label node x86 a=b --dry-run=server").stderr.contains("only its own node").then_some(())
    });
    for (node, change, cause) in [
        ("x86", mark("\"true\"").as_str(), "only its own node"),
        ("old", "metadata: { labels: { pool: a } }", "no labels but"),
        ("old", "metadata: { labels: { pool: null } }", "no labels but"),
        ("old", "metadata: { annotations: { a: b } }", "no annotations but"),
        ("old", "spec: { taints: [] }", "no taints"),
        ("old", "spec: { unschedulable: true }", "schedulable"),
    ] {
        patch(node, change).expect(1, &[cause]);
    }
    kubectl(r#"patch node old --type=json -p '[{ "op": "remove", "path": "/spec/taints/0" }]'"#)
        .expect(0, &[]);
    for value in ["null", "\"true\""] {
        patch("old", &mark(value)).expect(0, &[]);
    }
}
