use std::path::Path;

use agent_common::files::Access;

use super::{Compiled, compile, source, try_compile};
use crate::Policy;

fn matches(selector: &str, namespace: &str, labels: &str) -> bool {
    let labels = labels.split(' ').filter_map(|label| label.split_once('='));
    let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
    compile(&format!("match: [pod: {selector}]")).policy.pods[0].value.matches(namespace, &labels)
}

#[test]
fn every_part_must_hold_and_a_system_namespace_must_be_named() {
    let expression =
        |rest: &str| format!("{{ namespace: a, matchExpressions: [{{ key: k, operator: {rest} }}] }}");
    for (selector, namespace, labels, expected) in [
        ("{ namespace: 'a*', labels: { k: 1 } }".to_owned(), "agents", "k=1 l=2", true),
        ("{ namespace: a, matchLabels: { k: v } }".to_owned(), "a", "k=w", false),
        ("{ labels: { k: '*' } }".to_owned(), "kube-system", "k=v", false),
        ("{ namespace: 'kube-*' }".to_owned(), "kube-system", "", false),
        ("{ namespace: kube-system }".to_owned(), "kube-system", "", true),
        (expression("In, values: [v, w]"), "a", "k=w", true),
        (expression("In, values: [v]"), "a", "", false),
        (expression("NotIn, values: [v]"), "a", "", true),
        (expression("NotIn, values: [v]"), "a", "k=v", false),
        (expression("Exists"), "a", "k=", true),
        (expression("DoesNotExist"), "a", "k=", false),
    ] {
        assert_eq!(matches(&selector, namespace, labels), expected, "{selector} on {namespace} {labels}");
    }
}

#[test]
fn a_match_for_every_pod_or_for_none_is_rejected() {
    for (body, cause) in [
        ("match: [pod: {}]", "needs a namespace"),
        ("match: [pod: { namespace: '*' }]", "needs a namespace"),
        ("match: [pod: { matchExpressions: [{ key: k, operator: DoesNotExist }] }]", "needs a namespace"),
        ("match: [pod: { namespace: 'a, b' }]", "list a match for each"),
        ("match: [pod: { namespace: a, labels: {} }]", "lists no label"),
        ("match: [pod: { labels: { 'k=v': x } }]", "can match no label"),
        ("match: [pod: { matchExpressions: [{ key: k, operator: In }] }]", "needs `values`"),
        ("match: [pod: { matchExpressions: [{ key: k, operator: exists }] }]", "did you mean `Exists`"),
        ("handOverTo: [other]", "no effect without a `pod` match"),
    ] {
        let message = try_compile(body).unwrap_err().to_string();
        assert!(message.contains(cause), "{body}: {message}");
    }
}

#[test]
fn a_pods_token_is_secret_at_every_path_until_allow_read_lists_one() {
    let reads = |more: &str, path: &str| {
        compile(&format!("match: [pod: {{ namespace: a }}]\n{more}"))
            .path_trie
            .verdict(Path::new(path), Access::Read)
            .allows()
    };
    let real = "/run/secrets/kubernetes.io/serviceaccount/..2026_01_01/token";
    assert!(!reads("", real) && !reads("", &format!("/var{real}")));
    assert!(reads("", &real.replace("token", "ca.crt")));
    assert!(reads("files: { allowRead: [/var/run/secrets/kubernetes.io/serviceaccount/token] }", real));
    assert!(reads("files: { allowRead: [/var/run/secrets/kubernetes.io] }", real));
    assert!(!reads("files: { allowRead: [/var/run/secrets/azure] }", real));
}

#[test]
fn a_pods_namespace_becomes_a_search_suffix() {
    let policy =
        compile("network: { allow: [host: pkg.test], resolvers: [10.0.0.2], search: [svc.cluster.test] }")
            .policy;
    let fitted = Compiled::new(Policy { namespaces: vec!["agents".to_owned()], ..policy }).unwrap();
    let may_leave =
        |namespace| fitted.hosts.route(&format!("pkg.test.{namespace}.svc.cluster.test")).verdict.allows();
    assert_eq!(["agents", "other"].map(may_leave), [true, false]);
}

#[test]
fn a_manifest_is_read_as_its_spec_and_an_error_names_its_field() {
    let read = |spec: &str| {
        let text = format!(
            "apiVersion: paddock.internal/v1\nkind: SandboxPolicy\nmetadata: {{ name: a }}\nspec: {spec}"
        );
        source::parse(&text, "p.yaml")
            .map(|mut policies| policies.remove(0))
            .map_err(|error| error.to_string())
    };
    assert_eq!(read("{ priority: 3 }").map(|policy| (policy.name, policy.priority)), Ok(("a".to_owned(), 3)));
    for (spec, cause) in [
        ("{ network: { allow: [cidr: 10.0.0.1, cidr: 10.0.0.0/33] } }", "spec.network.allow[1].cidr: "),
        (
            "{ network: { allow: [{ cidr: 10.0.0.1, ports: }] } }",
            "spec.network.allow[0].ports: an empty list",
        ),
        ("{ name: b }", "spec.name: `name` differs"),
        (
            "{ credentials: [{ host: a.test, file: /proc/1/root/etc/shadow }] }",
            "must be in /etc/paddock/secrets",
        ),
    ] {
        let message = read(spec).unwrap_err();
        assert!(message.starts_with("p.yaml: SandboxPolicy/a: ") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_label_called_api_version_does_not_make_a_policy_a_manifest() {
    let text = "version: 1\nname: a\nmatch:\n  - container:\n      labels:\n        apiVersion: v1";
    assert_eq!(source::parse(text, "p.yaml").unwrap()[0].containers.len(), 1);
}

#[test]
fn a_credential_that_any_namespace_can_use_gets_a_warning() {
    for (namespace, is_warned) in [("", true), ("namespace: '*',", true), ("namespace: agents,", false)] {
        let text = format!(
            "match: [pod: {{ {namespace} labels: {{ k: v }} }}]\ncredentials: [{{ host: api.test, file: /etc/paddock/secrets/a }}]"
        );
        let warnings = compile(&text).policy.warnings(true);
        assert_eq!(
            warnings.iter().any(|it| it.to_string().contains("in any namespace")),
            is_warned,
            "{text}"
        );
    }
}

#[test]
fn both_schemas_have_match_labels() {
    let schema: serde_json::Value = serde_json::from_str(&crate::json_schema()).unwrap();
    let spec = crate::schema::structural::spec();
    for pod in [&schema["$defs"]["Pod"], &spec["properties"]["match"]["items"]["properties"]["pod"]] {
        let [labels, alias] =
            ["labels", "matchLabels"].map(|key| &pod["properties"][key]["additionalProperties"]);
        assert!(labels.is_object() && alias == labels, "{pod}");
    }
}
