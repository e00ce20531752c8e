//! The table of fixed rules names keys by their text, which these tests hold to the keys that a policy has.

use agent_common::{
    files::Access,
    rule::{Fixed, Remedy, Verdict},
    violation::Kind,
};

use crate::{PathList, Policy, Refused};

fn policy(body: &str) -> Policy {
    crate::parse(&format!("version: 1\nname: a\n{body}"), "test").unwrap().remove(0)
}

#[test]
fn each_advised_line_is_valid_and_changes_the_key_that_its_rule_names() {
    for rule in Fixed::ALL {
        let advised = |refused: Refused| {
            let advice = refused.remedy(None, Verdict::refuse(Kind::OutsideRoots, rule.id())).unwrap();
            policy(&advice["add ".len()..=advice.rfind('}').unwrap()])
        };
        match rule.facts().remedy {
            Remedy::None | Remedy::Destination => {}
            Remedy::List(key) | Remedy::Root(key) => {
                let list = *PathList::ALL.iter().find(|list| list.key() == key).unwrap();
                assert_eq!(
                    advised(Refused::File(b"/a/b", Access::Write)).entries(list),
                    ["/a/b"],
                    "{rule:?}"
                );
            }
            Remedy::Set(key, value) => {
                assert_eq!(
                    advised(Refused::Other).setting(key).unwrap().value.as_deref(),
                    Some(value),
                    "{rule:?}"
                );
            }
            Remedy::Raise(key) => {
                let mut raised = advised(Refused::Limit(3000));
                for (limit, expected) in [(1, 6000), (7000, 7000)] {
                    raised.process.raise(key, limit);
                    assert_eq!(raised.setting(key).unwrap().laxness, expected, "{rule:?}");
                }
            }
        }
    }
}

#[test]
fn each_stricter_key_whose_allowed_acts_leave_no_event_is_named_once() {
    let lax = policy(
        "network: { unixSockets: ['@bus'] }\nprocess: { ptrace: inside, maxProcesses: 5000, forksPerSecond: 5000 }",
    );
    let expected = [
        "lists fewer Unix sockets, and allowed connections to those",
        "denies ptrace, and allowed uses of it",
        "lowers a limit on processes, and their peaks",
    ];
    assert_eq!(policy("").blind_spots(std::slice::from_ref(&lax)), expected);
    assert_eq!(lax.blind_spots(&[policy("")]), [""; 0]);
}
