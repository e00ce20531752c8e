//! Measures Paddock beside the kernel's own sandboxes. Its figures are nanoseconds, which are instructions under `-icount`.

mod contenders;
mod daemon;
mod operations;
mod responsiveness;
mod stage;
mod workloads;

use std::{collections::BTreeMap, env, io, process::ExitCode};

use paddock_tests::{HOST, Place};

use self::{
    daemon::Daemon,
    stage::{OUTSIDER, Rules, SANDBOX, Stage, TOP, policy},
    workloads::WORKLOADS,
};

const OPERATIONS: [(&str, &str); 11] = [
    ("write", "open to write"),
    ("create", "create and unlink"),
    ("read", "open to read"),
    ("udp", "UDP send and receive"),
    ("sendto", "the same, unconnected"),
    ("turns", "the same, to two peers in turn"),
    ("stream", "16 KiB over TCP"),
    ("connect", "TCP connect and accept"),
    ("io", "read and write on an open file"),
    ("fork", "fork and wait"),
    ("exec", "fork and exec"),
];

type Costs = BTreeMap<&'static str, f64>;

/// The contender first shows that it refuses exactly `refused`.
fn costs(place: Place<'_>, contender: &str, refused: &str) -> Costs {
    // A fork's cost depends on where the process's memory lies.
    let output =
        contenders::with_rules(contender, || place.sh(&format!("exec setarch -R bench measure {contender}")));
    let mut lines = output.lines();
    assert_eq!(lines.next(), Some(format!("refused: {refused}").as_str()), "{contender}");
    OPERATIONS.iter().zip(lines).map(|((name, _), cost)| (*name, cost.parse().expect("a number"))).collect()
}

fn main() -> io::Result<ExitCode> {
    let words: Vec<_> = env::args().skip(1).collect();
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["measure", contender] => {
            contenders::enter(contender)?;
            println!("refused: {}", operations::refusals());
            OPERATIONS
                .iter()
                .try_for_each(|(name, _)| operations::measure(name).map(|cost| println!("{cost}")))?;
        }
        ["flood", times] => operations::flood(times.parse().expect("a number")),
        ["request", times, server] => operations::request(times.parse().expect("a number"), server)?,
        ["compare", ref only @ ..] => return Ok(ExitCode::from(u8::from(!compare(only.is_empty())))),
        ["responsiveness"] => return Ok(ExitCode::from(u8::from(!responsiveness::measure()))),
        _ => panic!("run it with `cargo xtask bench`"),
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints each row as it comes.
struct Targets {
    are_met: bool,
}

impl Targets {
    fn begin() -> Self {
        println!("\n| work | Paddock | must | aim | |\n|{}", " --- |".repeat(5));
        Self { are_met: true }
    }

    fn row(&mut self, work: &str, unit: &str, value: f64, [must, aim]: [f64; 2]) {
        let digits = if must < 100.0 && !unit.is_empty() { 2 } else { 0 };
        let result = if value > must {
            "MISSED"
        } else if value > aim {
            "met"
        } else {
            "at the aim"
        };
        self.are_met &= value <= must;
        println!("| {work} | {value:.digits$}{unit} | {must:.digits$} | {aim:.digits$} | {result} |");
    }
}

/// Returns whether every target was met.
fn compare(is_whole: bool) -> bool {
    assert!(HOST.run("paddock unload --dry-run").stdout == "nothing is loaded", "Paddock must not be loaded");
    let _stage = Stage::build();
    let bare = costs(SANDBOX, "nothing", "");
    let added = |place, contender, refused| {
        Costs::from_iter(
            costs(place, contender, refused).into_iter().map(|(name, cost)| (name, cost - bare[name])),
        )
    };
    let [landlock, apparmor, nftables] =
        [("Landlock", "write"), ("AppArmor", "write secret"), ("nftables", "send")]
            .map(|(name, refused)| added(SANDBOX, name, refused));
    let bare_workloads = is_whole.then(|| {
        workloads::prepare();
        // The first run fills the caches.
        workloads::measure();
        workloads::measure()
    });

    let (daemon, start) = Daemon::start(&policy(Rules::Plain));
    let of_paddock = || added(SANDBOX, "Paddock", "write secret send");
    let (idle_memory, paddock, outsider) = (daemon.memory(), of_paddock(), added(OUTSIDER, "Paddock", ""));
    let [floating, named, recording] = [Rules::Floating, Rules::Named, Rules::Recording].map(|rules| {
        daemon.apply(&policy(rules));
        of_paddock()
    });
    println!(
        "| operation | bare | Landlock | AppArmor | nftables | Paddock | with `**/.env` | with recording | outside |\n|{}",
        " --- |".repeat(9)
    );
    for (name, words) in OPERATIONS {
        let added = [&landlock, &apparmor, &nftables, &paddock, &floating, &recording, &outsider]
            .map(|costs| format!("{:+}", costs[name]));
        println!("| {words} | {} | {} |", bare[name], added.join(" | "));
    }

    let mut targets = Targets::begin();
    for (name, must, aim) in [
        ("write", landlock["write"], 1.0 / 2.0),
        ("create", landlock["create"], 1.0 / 2.0),
        ("read", apparmor["read"], 1.0 / 3.0),
        ("udp", nftables["udp"], 1.0 / 2.0),
        // The clock's own error.
        ("io", 5.0, 1.0),
        ("fork", bare["fork"] * 0.05, 2.0 / 5.0),
        ("exec", bare["exec"] * 0.05, 2.0 / 5.0),
    ] {
        let words = OPERATIONS.iter().find(|operation| operation.0 == name).expect("an operation").1;
        targets.row(words, "", paddock[name], [must, must * aim]);
    }
    targets.row(
        "outside every sandbox, the dearer open",
        "",
        outsider["read"].max(outsider["write"]),
        [800.0, 300.0],
    );
    targets.row("outside every sandbox, a packet sent and received", "", outsider["udp"], [800.0, 300.0]);
    targets.row("memory, idle", " MiB", idle_memory.iter().sum(), [40.0, 20.0]);
    targets.row("`paddock run -- true`", " million", daemon::run_true() / 1e6, [50.0, 15.0]);
    let mut notes = vec![
        format!("start-up to ready: {:.0} million", start / 1e6),
        format!("idle memory: {:.1} MiB resident, {:.1} MiB of maps", idle_memory[0], idle_memory[1]),
        format!("two peers in turn, with one rule on a name: {:+}", named["turns"]),
    ];
    if let Some(bare) = bare_workloads {
        let recorded = workloads::measure();
        daemon.apply(&policy(Rules::Plain));
        for ((((work, _, limits), bare), recorded), enforced) in
            WORKLOADS.into_iter().zip(bare).zip(recorded).zip(workloads::measure())
        {
            let share = |cost: f64| 100.0 * (cost - bare) / bare;
            targets.row(work, "%", share(recorded), limits);
            notes.push(format!(
                "{work}: {:.0} million bare; {:.2}% with recording off",
                bare / 1e6,
                share(enforced)
            ));
        }
        targets.row("idle daemon", "% of a core", daemon.idle_share(), [0.5, 0.1]);
        notes.push(format!("a refusal in a flood, with the daemon's work: {:.0}", daemon::refusal()));
        let reload = at_scale(&daemon, &mut targets, &paddock, of_paddock);
        notes
            .push(format!("a reload of the largest policy for 1,000 sandboxes: {:.0} million", reload / 1e6));
        notes.push(format!("added to a request by the proxy: {:.0}", daemon::proxied_request(&daemon)));
    }
    println!("\n- {}", notes.join("\n- "));
    targets.are_met
}

/// Gives the cost of the reload.
fn at_scale(daemon: &Daemon, targets: &mut Targets, small: &Costs, measure: impl Fn() -> Costs) -> f64 {
    let crowd = HOST.sh(&format!(
        "cd /sys/fs/cgroup{TOP}/sandboxes; mkdir $(seq 999)
        for sandbox in $(seq 999); do (echo 0 >$sandbox/cgroup.procs; exec act pause) >/dev/null 2>&1 & done; sleep 65; paddock status --json"
    ));
    assert!(crowd.matches(r#""processes":1,"#).count() == 999, "{crowd:.2000}");
    targets.row("memory, 1,000 sandboxes", " MiB", daemon.memory().iter().sum(), [64.0, 40.0]);
    let reload = daemon.apply(&policy(Rules::AtLimits));
    let large = measure();
    // What is added to the others is nothing, or less than they vary by.
    let steady = OPERATIONS.iter().filter(|(name, _)| !["io", "fork", "exec"].contains(name));
    let ratios = steady.map(|(name, words)| (large[name] / small[name], words));
    let (ratio, words) = ratios.max_by(|one, other| one.0.total_cmp(&other.0)).expect("an operation");
    targets.row(
        &format!("1,000 sandboxes and the largest policy, at worst: {words}"),
        " times",
        ratio,
        [1.25, 1.05],
    );
    reload
}
