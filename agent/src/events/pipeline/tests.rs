use agent_api::ContainerRef;
use agent_common::{
    hook::Hook,
    record::End,
    rule::{Fixed, Verdict},
    violation::Kind,
};
use zerocopy::{FromZeros, IntoBytes};

use super::*;

const MILLISECOND: u64 = 1_000_000;
const NOTHING: &Option<ContainerRef> = &None;

/// The record of an allowed operation on `/ws/NAME`.
fn record(sandbox: u64, pid: u32, hook: Hook, name: &str, millisecond: u64) -> Violation {
    let mut record = Violation::new_zeroed();
    (record.sandbox, record.process.pid, record.hook, record.header.time) =
        (sandbox, pid, hook as u8, millisecond * MILLISECOND);
    (record.verdict, record.access) =
        (Verdict::allow(Fixed::Readable.id()), agent_common::files::Access::Write as u8);
    let names = format!("{name}\0ws\0");
    for text in &mut record.texts {
        text.bytes[..names.len()].copy_from_slice(names.as_bytes());
        text.length = names.len() as u32;
    }
    record
}

fn allowed(record: Violation) -> Record {
    Record::Activity(Activity::new(record.as_bytes()))
}

fn events(records: impl IntoIterator<Item = Record>) -> Vec<Event> {
    let mut pipeline = Pipeline::new(true);
    let taken = Vec::from_iter(records.into_iter().flat_map(|record| pipeline.take(record, NOTHING)));
    [taken, pipeline.end_bursts(NOTHING), pipeline.flush_all(NOTHING)].concat()
}

/// For each event, its sandbox, its process and what it expands into.
fn summaries(records: impl IntoIterator<Item = Record>) -> Vec<String> {
    let line = |event: Event| {
        let who = format!("{} {}", event.sandbox.id, event.process.as_ref().map_or(0, |process| process.pid));
        let describe = |event: Event| format!(", {} {} x{}", event.operation, event.target, event.count);
        who + &String::from_iter(event.expand().into_iter().map(describe))
    };
    events(records).into_iter().map(line).collect()
}

#[test]
fn a_burst_expands_into_the_events_that_its_changes_would_make_alone() {
    let hooks =
        Hook::ALL.iter().filter(|hook| hook.facts().control == Some(agent_common::violation::Control::File));
    let records = Vec::from_iter(hooks.zip(0..).map(|(&hook, time)| record(1, 7, hook, "caf\u{e9}\n", time)));
    let [burst] = &events(records.iter().copied().map(allowed))[..] else { panic!("not one event") };
    let alone = records.iter().map(|record| Event {
        time: burst.time
            - std::time::Duration::from_nanos(records[records.len() - 1].header.time - record.header.time),
        ..events([allowed(*record)]).remove(0)
    });
    assert_eq!(burst.clone().expand(), Vec::from_iter(alone));
}

#[test]
fn any_other_operation_of_its_sandbox_ends_a_burst_and_a_neighbours_does_not() {
    let create = |sandbox, pid, name, time| allowed(record(sandbox, pid, Hook::Create, name, time));
    let refused =
        Violation { verdict: Verdict::refuse(Kind::OutsideRoots, 0), ..record(1, 8, Hook::Mkdir, "no", 5) };
    let records = [
        create(1, 7, "a", 1),
        create(2, 9, "other", 2),
        create(1, 7, "b", 3),
        create(1, 8, "c", 4),
        Record::Violation(Box::new(refused)),
        create(1, 8, "d", 6),
        create(1, 8, "late", 1007),
        allowed(record(1, 8, Hook::Executed, "program", 1008)),
        create(1, 8, "e", 1009),
        Record::End(End { sandbox: 1, ..End::new_zeroed() }),
    ];
    let expected = [
        "1 7, create /ws/a x1, create /ws/b x1",
        "1 8, create /ws/c x1",
        "1 8, mkdir /ws/no x1",
        "1 8, create /ws/d x1",
        "1 8, create /ws/late x1",
        "1 8, exec /ws/program x1",
        "1 8, create /ws/e x1",
        "1 0, end cgroup-1 x1",
        "2 9, create /ws/other x1",
    ];
    assert_eq!(summaries(records), expected);
}

#[test]
fn repeats_are_counted_and_a_long_run_is_split() {
    let write = |name: &str, time| allowed(record(1, 7, Hook::Open, name, time));
    let repeated = [write("a", 1), write("a", 2), write("b", 3), write("a", 4)];
    assert_eq!(summaries(repeated), ["1 7, write /ws/a x1, write /ws/b x1", "1 7, write /ws/a x2"]);
    let spans =
        events((0..600).map(|index| write(&index.to_string(), 1))).into_iter().map(|event| event.span());
    assert_eq!(Vec::from_iter(spans), [256, 256, 88]);
    let long = events((0..100).map(|index| write(&format!("{index:0252}"), 1)));
    assert_eq!(Vec::from_iter(long.iter().map(Event::span)), [64, 36]);
}

#[test]
fn no_event_leaves_with_a_secret_and_different_secrets_are_no_repeats() {
    let token = |filler: &str| format!("ghp_{}", filler.repeat(18));
    let verdict = Verdict::refuse(Kind::OutsideRoots, Fixed::OutsideRoots.id());
    let refused = |name: &str| {
        Record::Violation(Box::new(Violation { verdict, ..record(1, 7, Hook::Create, name, 1) }))
    };
    let create = |name: &str| allowed(record(1, 7, Hook::Create, name, 2));
    let [first, second] = ["a1", "b2"].map(token);
    let mut all =
        events([refused(&first), refused(&second), refused(&first), create(&first), create(&second)]);
    assert_eq!(all[0].remedy.as_deref(), Some(r#"add files: { write: ["/ws/ghp_***"] }"#));
    let targets = all.iter().cloned().flat_map(Event::expand).map(|event| event.target.to_string());
    assert_eq!(Vec::from_iter(targets), ["/ws/ghp_***"; 5]);

    let mut pipeline = Pipeline::new(true);
    let request = Report {
        process: None,
        sandbox: SandboxRef::default(),
        operation: agent_api::Operation::Request,
        target: agent_api::testing::event(
            "a",
            "allowed network request",
            &format!("GET https://api.test/{first}"),
        )
        .target,
        host: Some(format!("sk-{}.x.test", "a1".repeat(12))),
        outcome: agent_proxy::Outcome::Allowed { rule: agent_api::Rule::None },
        status: None,
        credentials: Vec::new(),
        failure: Some(format!("no answer for /{second}")),
    };
    all.extend(pipeline.take_request(request, NOTHING));
    let details = Details::Response { by: "root".to_owned(), note: Some(format!("it leaked {first}")) };
    all.extend(pipeline.take_lifecycle(
        Lifecycle::Response(agent_api::Response::Kill, details),
        None,
        NOTHING,
    ));
    let text = agent_api::json_line(&all);
    assert!(text.contains("sk-***.x.test") && text.contains("it leaked ghp_***"), "{text}");
    assert!(!text.contains("a1a1") && !text.contains("b2b2"), "{text}");
}
