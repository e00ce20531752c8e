//! At each limit the last entry still takes effect, and one more entry is rejected.

use std::fs;

use agent_common::files::Access;

use super::HEAD;
use crate::{Compiled, Protocol, Question, load};

struct Limit {
    most: usize,
    /// Builds a policy file with that many entries.
    text: fn(usize) -> String,
    /// An operation that the entry with that number, counted from 1, allows.
    question: fn(usize) -> Question,
    refusal: &'static str,
}

impl Limit {
    #[track_caller]
    fn check(self) {
        let file = tempfile::NamedTempFile::new().unwrap();
        let load_with = |count| {
            fs::write(&file, (self.text)(count)).unwrap();
            load(&[file.path().to_owned()])
        };
        let compiled =
            load_with(self.most).unwrap().into_iter().map(|policy| Compiled::new(policy).unwrap().into());
        let policies = Vec::from_iter(compiled);
        crate::Selection::new(&policies).unwrap();
        let allows = |entry| policies.last().unwrap().explain(&(self.question)(entry), &[]).refusal.is_none();
        assert_eq!([self.most, self.most + 1].map(allows), [true, false]);

        let message = load_with(self.most + 1).unwrap_err().to_string();
        assert!(message.ends_with(self.refusal), "{message}");
    }
}

fn listing(key: &str, count: usize, entry: fn(usize) -> String) -> String {
    format!("{HEAD}{key}:{}", String::from_iter((1..=count).map(|n| format!("\n    - {}", entry(n)))))
}

fn write(path: String) -> Question {
    Question::File(path.into(), Access::Write)
}

#[test]
fn a_file_of_1_mib() {
    Limit {
        most: 1 << 20,
        text: |bytes| {
            let last = format!("\nfiles: {{ write: [/{bytes}] }}");
            format!("{HEAD}{}{last}", "#".repeat(bytes - HEAD.len() - last.len()))
        },
        question: |bytes| write(format!("/{bytes}/a")),
        refusal: ": a policy file may be at most 1 MiB",
    }
    .check();
}

#[test]
fn a_policy_of_1024_paths() {
    fn path(n: usize) -> String {
        format!("/{n}{}", "/a".repeat(15))
    }
    Limit {
        most: 1024,
        text: |count| listing("files:\n  write", count, path),
        question: |n| write(path(n)),
        refusal: ":1029:7: a policy takes at most 1024 paths",
    }
    .check();
}

#[test]
fn a_path_of_16_components() {
    fn path(depth: usize) -> String {
        format!("{}/last", "/a".repeat(depth - 1))
    }
    Limit {
        most: 16,
        text: |depth| format!("{HEAD}files: {{ write: [{}] }}", path(depth)),
        question: |depth| write(format!("{}/below", path(depth))),
        refusal: "a path has at most 16 components",
    }
    .check();
}

#[test]
fn a_policy_of_4096_prefixes() {
    Limit {
        most: 4096,
        text: |count| {
            listing("network:\n  allow", count, |n| format!("{{ cidr: 'fd01:{n:x}::/32', ports: [{n}] }}"))
        },
        question: |n| Question::Connect {
            address: format!("fd01:{n:x}::1").parse().unwrap(),
            port: n as u16,
            protocol: Protocol::Tcp,
        },
        refusal: ":4101:7: a policy takes at most 4096 prefixes",
    }
    .check();
}

#[test]
fn a_policy_of_1024_host_rules() {
    Limit {
        most: 1024,
        text: |count| listing("network:\n  allow", count, |n| format!("{{ host: h{n}.test, ports: [443] }}")),
        question: |n| Question::ConnectByName {
            name: format!("h{n}.test"),
            address: [93, 184, 215, 14].into(),
            port: 443,
            protocol: Protocol::Tcp,
        },
        refusal: ":1029:7: a policy takes at most 1024 host rules",
    }
    .check();
}

#[test]
fn a_node_of_256_policies() {
    Limit {
        most: 256,
        text: |count| {
            let policy = |n| {
                format!(
                    "--- {{ version: 1, name: p{n}, match: [cgroup: /c{n}], files: {{ write: [/{n}] }} }}\n"
                )
            };
            (1..=count).map(policy).collect()
        },
        question: |n| write(format!("/{n}/a")),
        refusal: ":257:25: a node takes at most 256 policies",
    }
    .check();
}

#[test]
fn a_node_of_4096_matches_of_any_kind_in_any_number_of_policies() {
    const KINDS: [&str; 3] = ["container: { name: c# }", "pod: { namespace: n# }", "cgroup: /c"];
    for (kinds, per_policy, line) in [(0..1, 5000, 4101), (1..2, 5000, 4101), (0..3, 1000, 4117)] {
        let select = |count: usize| {
            let entry = |n: usize| {
                let head = format!("---\nversion: 1\nname: p{n}\nmatch:\n");
                let entry = KINDS[kinds.start + n % kinds.len()].replace('#', &n.to_string());
                format!("{}- {entry}\n", if n.is_multiple_of(per_policy) { &head } else { "" })
            };
            let policies = crate::parse(&String::from_iter((0..count).map(entry)), "p.yaml").unwrap();
            crate::Selection::new(&Vec::from_iter(
                policies.into_iter().map(|it| Compiled::new(it).unwrap().into()),
            ))
        };
        select(4096).unwrap();
        let message = select(4097).map(drop).unwrap_err().to_string();
        assert!(message.starts_with(&format!("p.yaml:{line}:")), "{message}");
        assert!(message.ends_with("a node takes at most 4096 matches"), "{message}");
    }
}

#[test]
fn network_rules_that_would_fill_a_map_of_the_node_together_are_refused() {
    let ports = listing("network:\n  allow", 4000, |n| {
        format!("{{ cidr: 'fd01:{n:x}::/32', ports: [{n}, 5001, 5003] }}")
    });
    let suffixes = Vec::from_iter((0..8).map(|n| format!("s{n}.example"))).join(", ");
    let hosts = listing("network:\n  allow", 1024, |n| format!("host: h{n}.test"))
        + &format!("\n  search: [{suffixes}]");
    for (text, refusal) in [
        (ports, "ports together compile to over 1048576"),
        (hosts, "host rules together compile to over 524288"),
    ] {
        let policy =
            std::sync::Arc::new(Compiled::new(crate::parse(&text, "p.yaml").unwrap().remove(0)).unwrap());
        crate::Selection::new(&vec![policy.clone(); 16]).unwrap();
        let message = crate::Selection::new(&vec![policy; 256]).map(drop).unwrap_err().to_string();
        assert!(message.contains(refusal), "{message}");
    }
}

#[test]
fn an_exec_section_of_1024_paths() {
    Limit {
        most: 1024,
        text: |count| listing("process:\n exec:\n  allow", count, |n| format!("/lib{n}")),
        question: |n| Question::File(format!("/lib{n}").into(), Access::Execute),
        refusal: ":1030:7: process.exec takes at most 1024 paths",
    }
    .check();
}
