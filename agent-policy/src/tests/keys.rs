//! The table of fixed rules refers to policy keys as strings. These tests check that those keys exist.

use agent_common::{
    files::Access,
    rule::{Fixed, Remedy, Verdict},
    violation::Kind,
};

use crate::{Policy, Refused};

fn policy(body: &str) -> Policy {
    crate::parse(&format!("version: 1\nname: a\n{body}"), "test").unwrap().remove(0)
}

#[test]
fn each_remedy_is_valid_and_changes_the_key_that_its_rule_names() {
    for rule in Fixed::ALL {
        let remedied = |refused: Refused| {
            let remedy = refused.remedy(None, Verdict::refuse(Kind::OutsideRoots, rule.id())).unwrap();
            policy(&remedy["add ".len()..=remedy.rfind('}').unwrap()])
        };
        match rule.facts().remedy {
            Remedy::None | Remedy::Destination => {}
            Remedy::List(key) | Remedy::Root(key) => {
                let keys = remedied(Refused::File(b"/a/b", Access::Write)).keys();
                assert!(keys.contains(&(key, vec!["/a/b".to_owned()])), "{rule:?}");
            }
            Remedy::Set(key, value) => {
                assert_eq!(
                    remedied(Refused::Other).setting(key).unwrap().value.as_deref(),
                    Some(value),
                    "{rule:?}"
                );
            }
            Remedy::Raise(key) => {
                let mut raised = remedied(Refused::Limit(3000));
                for (limit, expected) in [(1, 6000), (7000, 7000)] {
                    raised.process.raise(key, limit);
                    assert_eq!(raised.setting(key).unwrap().permissiveness, expected, "{rule:?}");
                }
            }
        }
    }
}

#[test]
fn each_stricter_key_whose_allowed_operations_are_not_recorded_is_reported_once() {
    let lax = policy(
        "network: { unixSockets: ['@bus'] }\nprocess: { ptrace: inside, maxProcesses: 5000, forksPerSecond: 5000 }",
    );
    let expected = [
        "lists fewer Unix sockets, but allowed connections to Unix sockets",
        "denies ptrace, but allowed uses of ptrace",
        "lowers a limit on processes, but peak values",
    ];
    assert_eq!(policy("").blind_spots(std::slice::from_ref(&lax)), expected);
    assert_eq!(lax.blind_spots(&[policy("")]), [""; 0]);
}
