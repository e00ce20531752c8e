//! Measures the journal on one core: its write rate, and the time to read a sandbox's timeline, at each size.
//!
//! Writing is timed from creating the events until they are redacted, chained and on disk. A timeline is timed
//! from opening the journal to the last line of text, with the file in the page cache as far as it fits.
//!
//! The output is Markdown, which `cargo xtask bench journal` copies into the manual.

use std::{
    collections::BTreeMap,
    hint::black_box,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use agent_api::{
    Category, Details, Disposition, Event, Operation, ProcessRef, Rule, SandboxRef, Target, testing,
};
use agent_common::{
    rule::Fixed,
    violation::{Control, Reason, Severity},
};
use agent_journal::{Filter, Journal, Limits, Reader, report::format_count};
use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use jiff::Timestamp;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

const TARGET_RATE: f64 = 50_000.0;
const TARGET_TIMELINE: Duration = Duration::from_millis(100);
/// The timeline's target applies up to this many events, and grows in proportion beyond it.
const TARGET_SIZE: u64 = 1_000_000;

const RUNNING_SANDBOXES: u64 = 50;
const EVENTS_PER_JOB: u64 = 1000;
/// One long-lived sandbox produces one in this many events. The number is prime, so that it gets every kind of event.
const LONG_LIVED_PERIOD: u64 = 997;
/// Fewer than the journal's queue holds.
const EVENTS_PER_SYNC: u64 = 20_000;
const TIMELINE_RUNS: usize = 5;

#[derive(Parser)]
struct Options {
    /// The journal sizes to measure at, in events and in ascending order
    #[arg(long, value_delimiter = ',', default_value = "1000000,10000000")]
    events: Vec<u64>,
    /// The directory in which to create the journal, which is removed afterwards
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    directory: PathBuf,
    /// Ignored; `cargo bench` always passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

fn sandbox_of(number: u64) -> String {
    if number.is_multiple_of(LONG_LIVED_PERIOD) {
        return "resident".to_owned();
    }
    format!("job-{}-{}", number / (RUNNING_SANDBOXES * EVENTS_PER_JOB), number % RUNNING_SANDBOXES)
}

/// Creates an event of the mix. Every twenty have four forks, four executions, four exits, five file changes,
/// a DNS lookup, a connection and a violation.
fn event(number: u64) -> Event {
    let exec = |args: &[&str]| Details::Exec {
        args: args.iter().map(|&arg| arg.to_owned()).collect(),
        truncated: false,
    };
    let (source, object) =
        (format!("src/part_{number}.c"), format!("/workspace/build/objects/part_{number}.o"));
    let (control, operation, target, details) = match number / RUNNING_SANDBOXES % 20 {
        0..4 => (Category::Process, Operation::Fork, Target::Comm("make".to_owned()), None),
        4..7 => (
            Category::Process,
            Operation::Exec,
            Target::Path("/usr/bin/cc".to_owned()),
            Some(exec(&["cc", "-O2", "-Wall", "-Iinclude", "-DNDEBUG", "-c", &source, "-o", &object])),
        ),
        7 => {
            let args = [
                "curl",
                "-H",
                "Authorization: Bearer not-a-real-token",
                "https://ci:pass@example.org/a?token=made-up",
            ];
            (Category::Process, Operation::Exec, Target::Path("/usr/bin/curl".to_owned()), Some(exec(&args)))
        }
        8..12 => (
            Category::Process,
            Operation::Exit,
            Target::Comm("cc".to_owned()),
            Some(Details::Exit { code: Some(0), signal: None }),
        ),
        12..17 => (Control::File.into(), Operation::Create, Target::Path(object), None),
        17 => (Control::Network.into(), Operation::Lookup, Target::DnsName("example.org".to_owned()), None),
        18 => (
            Control::Network.into(),
            Operation::Connect,
            Target::address([203, 0, 113, 7].into(), 443, 6),
            None,
        ),
        _ => (Control::File.into(), Operation::Write, Target::Path("/etc/profile".to_owned()), None),
    };
    let (action, reason, severity, rule) = match operation {
        Operation::Write => {
            (Disposition::Denied, Reason::OutsideRoots, Severity::Warning, Rule::Fixed(Fixed::OutsideRoots))
        }
        _ => (Disposition::Allowed, Reason::Other, Severity::Noise, Rule::None),
    };
    let (name, pid) = (sandbox_of(number), (number % 30_000) as u32 + 2);
    Event {
        tool_call: None,
        version: Event::VERSION,
        seq: number,
        time: Timestamp::now(),
        node: "node.test".to_owned(),
        sandbox: SandboxRef {
            name: format!("/sandboxes/{name}"),
            id: testing::id(&name),
            policy: "coding-agent".to_owned(),
            container: None,
            pod: None,
            labels: BTreeMap::new(),
        },
        control,
        operation,
        action,
        reason,
        severity,
        target,
        host: (control == Control::Network.into()).then(|| "example.org".to_owned()),
        proxy: None,
        rule,
        remedy: None,
        count: 1,
        process: Some(ProcessRef {
            pid,
            ppid: pid - 1,
            uid: 1000,
            comm: "cc".to_owned(),
            started: number,
            parent_started: 1,
        }),
        details,
    }
}

/// Reads a sandbox's timeline, and returns its number of events and the median time taken.
fn timeline(state_dir: &Path, sandbox: &str) -> Result<(u64, Duration)> {
    let filter = Filter { sandbox: Some(sandbox.to_owned()), ..Filter::default() };
    let (mut events, mut times) = (0, Vec::new());
    for _ in 0..TIMELINE_RUNS {
        let start = Instant::now();
        events = 0;
        Reader::open(state_dir)?.each(&filter, |entry| {
            black_box(format!("{:.3} {}", entry.event.time, entry.event));
            events += 1;
        })?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok((events, times[TIMELINE_RUNS / 2]))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let options = Options::parse();
    ensure!(
        options.events.is_sorted_by(|a, b| a < b) && options.events[0] > 1,
        "--events must be in ascending order and start at 2 or more"
    );
    // The journal's writer thread inherits this affinity.
    let mut core = CpuSet::new();
    core.set(sched_getcpu());
    sched_setaffinity(None, &core)?;

    let state = tempfile::tempdir_in(&options.directory)?;
    let journal = Journal::start(state.path(), Limits { size: 1 << 40, ..Limits::default() });
    let (mut written, mut missed) = (0, 0);
    let mut result = |is_met: bool| {
        missed += usize::from(!is_met);
        if is_met { "within the limit" } else { "**missed**" }
    };
    println!("\n## Journal\n");
    println!(
        "| Events in the journal | Measurement | Value | Limit | Result |\n| ---: | --- | ---: | ---: | ---: |"
    );
    for size in options.events {
        let start = Instant::now();
        for number in written..size {
            journal.append(Arc::new(event(number)));
            if (number + 1).is_multiple_of(EVENTS_PER_SYNC) || number + 1 == size {
                journal.sync().await.map_err(|cause| anyhow!(cause))?;
            }
        }
        let (rate, health) = ((size - written) as f64 / start.elapsed().as_secs_f64(), journal.health());
        ensure!(health.stored == size, "only {} of {size} events were stored", health.stored);
        written = size;
        let stored = format_count(size);
        println!("| {stored} | Size on disk | {} MiB | | |", format_count(health.bytes >> 20));
        println!(
            "| {stored} | Events written per second | {} | at least {} | {} |",
            format_count(rate as u64),
            format_count(TARGET_RATE as u64),
            result(rate >= TARGET_RATE)
        );

        let target = TARGET_TIMELINE.mul_f64((size as f64 / TARGET_SIZE as f64).max(1.0));
        let job = format!("job-{}-1", size / 2 / (RUNNING_SANDBOXES * EVENTS_PER_JOB));
        for (sandbox, kind) in [(job.as_str(), "short-lived"), ("resident", "long-lived")] {
            let (events, time) = timeline(state.path(), sandbox)?;
            ensure!(events > 0, "the timeline of {sandbox} is empty");
            println!(
                "| {stored} | Reading the timeline of a {kind} sandbox ({} events) | {} ms | under {} ms | {} |",
                format_count(events),
                format_count(time.as_millis() as u64),
                format_count(target.as_millis() as u64),
                result(time < target)
            );
        }
    }
    // `cargo xtask bench` knows from these lines that the run was complete.
    println!("\n<!-- end -->\n\nFinished. Targets missed: {missed}");
    Ok(if missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
