//! `record` and `respond`.

use std::time::Duration;

use agent_common::violation::{
    Action::{self, Audited, Denied},
    Kind,
};

use super::{compile, errors::check};
use crate::{Compiled, Policy, Record, Response, ResponseAction};

fn response(rule: &str) -> Response {
    compile(&format!("respond:\n  - {rule}")).policy.respond.remove(0)
}

fn counted(rule: &str, action: Action) -> Vec<Kind> {
    let response = response(rule);
    Kind::ALL.iter().copied().filter(|&kind| response.counts(kind, action)).collect()
}

#[test]
fn everything_is_recorded_unless_it_is_turned_off() {
    for (body, expected) in [
        ("", Record::ALL),
        ("record:", Record::ALL),
        ("record: all", Record::ALL),
        ("record: none", Record::NONE),
        ("record: { arguments: false }", Record { arguments: false, ..Record::ALL }),
        ("record: { processes: false }", Record { processes: false, arguments: false, ..Record::ALL }),
        ("record: { files: false, network: true }", Record { files: false, ..Record::ALL }),
        ("record: { network: false }", Record { network: false, ..Record::ALL }),
    ] {
        assert_eq!(compile(body).policy.record, expected, "{body}");
    }
}

#[test]
fn a_rule_counts_the_violations_that_fit_every_key() {
    assert_eq!(counted("{ when: { reason: secret }, do: freeze }", Denied), [Kind::Secret]);
    assert_eq!(
        counted("{ when: { control: [network, file], severity: critical }, do: kill }", Denied),
        [Kind::Metadata, Kind::Secret]
    );
}

#[test]
fn noise_and_audited_violations_count_only_when_asked_for() {
    let all = counted("{ do: kill }", Denied);
    let noise = counted("{ when: { severity: noise }, do: kill }", Denied);
    assert_eq!(noise, [Kind::Expected, Kind::SecretProbe, Kind::NetworkNoise]);
    assert!(
        all.len() + noise.len() + Kind::ROUTINE.len() == Kind::COUNT
            && !all.iter().any(|kind| noise.contains(kind))
    );

    assert_eq!(counted("{ do: kill }", Audited), []);
    let audited = "{ when: { action: audited }, do: kill }";
    assert_eq!([Denied, Audited].map(|action| counted(audited, action)), [Vec::new(), all.clone()]);
    let both = "{ when: { action: [denied, audited] }, do: kill }";
    assert!([Denied, Audited].iter().all(|&action| counted(both, action) == all));
}

#[test]
fn a_rule_has_defaults_and_is_shown_with_its_position() {
    let plain = response("do: freeze");
    assert_eq!(
        (plain.action, plain.count, plain.within),
        (ResponseAction::Freeze, 1, Duration::from_secs(60))
    );
    assert_eq!(plain.to_string(), "p.yaml:4:5: respond: { do: freeze }");

    let rule =
        "{ when: { control: [file, network], severity: critical }, count: 20, within: 5m, do: isolate }";
    assert_eq!(response(rule).to_string(), format!("p.yaml:4:5: respond: {rule}"));
    let widest = response("{ count: '100000', within: 24h, do: kill }");
    assert_eq!((widest.count, widest.within), (100_000, Duration::from_secs(86_400)));
}

#[test]
fn each_error_in_record_and_respond_has_its_position_and_cause() {
    check("record: some", "3:1", "`all`, `none` or parts");
    check("record: { file: false }", "3:11", "did you mean `files`?");
    check("record: { processes: false, arguments: true }", "3:40", "no effect without `processes`");
    for (rule, column, cause) in [
        ("{ when: {} }", 5, "`do`"),
        ("{ do: frezee }", 11, "did you mean `freeze`?"),
        ("{ on: {}, do: kill }", 7, "unknown field `on`, expected one of `when`"),
        ("{ when: ~, do: kill }", 13, "`when` is empty"),
        ("{ when: { reason: ~ }, do: kill }", 15, "a word or a list"),
        ("{ when: { reason: [] }, do: kill }", 23, "matches nothing"),
        ("{ when: { reason: readOnly }, do: kill }", 23, "did you mean `read_only`?"),
        ("{ when: { action: allowed }, do: kill }", 23, "expected one of denied, audited"),
        ("{ when: { control: network, reason: secret }, do: kill }", 24, "`network` never matches"),
        ("{ when: { control: [file, bpf], reason: secret }, do: kill }", 24, "`bpf` never matches"),
        ("{ count: 0, do: kill }", 14, "from 1 to 100000"),
        ("{ count: 100001, do: kill }", 14, "from 1 to 100000"),
        ("{ within: 60, do: kill }", 15, "from 1s to 24h"),
        ("{ within: 999ms, do: kill }", 15, "from 1s to 24h"),
        ("{ within: 24h1s, do: kill }", 15, "from 1s to 24h"),
    ] {
        check(&format!("respond:\n  - {rule}"), &format!("4:{column}"), cause);
    }
    let rules = |count| format!("respond:{}", "\n  - do: kill".repeat(count));
    assert_eq!(compile(&rules(32)).policy.respond.len(), 32);
    check(&rules(33), "36:5", "at most 32 rules");
}

#[test]
fn record_reaches_the_kernel_and_both_survive_being_stored() {
    let compiled = compile("record: none\nrespond: [{ when: { reason: secret }, count: 2, do: freeze }]");
    assert_ne!(compiled.settings.flags, compile("").settings.flags);
    let stored = serde_json::to_string(&compiled.policy).unwrap();
    assert_eq!(serde_json::from_str::<Policy>(&stored).unwrap(), compiled.policy);
}

#[test]
fn a_policy_that_was_stored_without_them_records_all_and_responds_to_nothing() {
    let stored = r#"{"name":"test","source":"p.yaml","position":{"line":2,"column":7},"priority":0,
        "modes":{"files":"enforce","network":"enforce","process":"enforce"},"selectors":[],"containers":[],
        "paths":[{"value":{"list":"Write","pattern":"/ws"},"position":{"line":3,"column":18}}],"presets":[],
        "abstract_names":[],"default":"deny","allow":[],"deny":[],"hosts":[],"denied_hosts":[],
        "resolvers":{"Listed":[]},"search":[],"lookups":"listed","credentials":[],"hidden":[],"labels":{},
        "ptrace":"deny","mount":"deny","max_processes":1024,"forks_per_second":2000}"#;
    let policy = Compiled::new(serde_json::from_str(stored).unwrap()).unwrap().policy;
    assert_eq!((policy.record, policy.respond.len()), (Record::ALL, 0));
    assert_eq!(policy, compile("files: { write: [/ws] }").policy);
}
