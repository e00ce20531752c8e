//! Compares Paddock's overhead with that of Landlock, AppArmor and nftables, and checks it against the targets.
//!
//! Every figure is measured with default settings, recording included, unless its label says otherwise.

use std::collections::BTreeMap;

use paddock_tests::{HOST, Shell};

use crate::{
    daemon::{self, Daemon},
    fixture::{BASE, Fixture, SANDBOX, UNCONFINED, Variant, policy},
    mechanisms,
    operations::{OPERATIONS, label},
    proxy,
    report::{self, Targets, number, signed},
    workloads::{self, WORKLOADS},
};

/// The cost of each of [`OPERATIONS`], by name.
type Costs = BTreeMap<&'static str, f64>;

/// Measures each operation under `mechanism`, after checking that it refuses exactly `refused`.
fn costs(place: Shell<'_>, mechanism: &str, refused: &str) -> Costs {
    // ASLR is off because a fork's cost depends on the process's memory layout.
    let output =
        mechanisms::with_rules(mechanism, || place.sh(&format!("exec setarch -R bench measure {mechanism}")));
    let mut lines = output.lines();
    assert_eq!(lines.next(), Some(format!("refused: {refused}").as_str()), "{mechanism}");
    OPERATIONS.iter().zip(lines).map(|((name, _), cost)| (*name, cost.parse().expect("a number"))).collect()
}

/// Prints the comparison and returns how many targets were missed. `unit` names what the clock counts.
pub fn run(unit: &str, is_full: bool) -> usize {
    assert!(HOST.run("paddock unload --dry-run").stdout == "nothing is loaded", "Paddock must not be loaded");
    let _fixture = Fixture::build();
    // Progress lines come before the first section, so they do not reach the manual.
    println!("measuring without Paddock");
    let baseline = costs(SANDBOX, "nothing", "");
    let added = |place, mechanism, refused| {
        Costs::from_iter(
            costs(place, mechanism, refused).into_iter().map(|(name, cost)| (name, cost - baseline[name])),
        )
    };
    let [landlock, apparmor, nftables] =
        [("Landlock", "write"), ("AppArmor", "write secret"), ("nftables", "send")]
            .map(|(name, refused)| added(SANDBOX, name, refused));
    let baseline_workloads = is_full.then(|| {
        workloads::prepare();
        // The first run warms the caches.
        workloads::measure();
        workloads::measure()
    });

    println!("measuring with Paddock");
    let (daemon, startup) = Daemon::start(&policy(Variant::Default));
    let added_by_paddock = || added(SANDBOX, "Paddock", "write secret send");
    let [resident, maps] = daemon.memory();
    let (paddock, outside) = (added_by_paddock(), added(UNCONFINED, "Paddock", ""));
    let [unrecorded, secret_glob, host_rule] =
        [Variant::RecordingOff, Variant::SecretGlob, Variant::HostRule]
            .map(|variant| daemon.with_policy(variant, added_by_paddock));
    // This inherits standard output, so it runs before a section is open.
    let run_true = daemon::run_true();

    report::begin_section("Cost per operation");
    println!(
        "\nThe baseline is the number of {unit} with no confinement, and each other column is what is added to it. \
         Paddock has its default settings, with recording on, except as a column's heading says."
    );
    let columns = [
        ("Landlock", &landlock),
        ("AppArmor", &apparmor),
        ("nftables", &nftables),
        ("Paddock", &paddock),
        ("Paddock, recording off", &unrecorded),
        ("Paddock, with `**/.env` as a secret", &secret_glob),
        ("Paddock, outside any sandbox", &outside),
    ];
    report::header(&[&["Operation", "Baseline"][..], &columns.map(|(heading, _)| heading)].concat());
    for (name, label) in OPERATIONS {
        let added = columns.map(|(_, costs)| signed(costs[name]));
        report::row(label, &[&[number(baseline[name], 0)][..], &added].concat());
    }
    report::end_section();

    let (added_unit, millions) = (format!("{unit} added"), format!("million {unit}"));
    report::begin_section("Targets");
    println!(
        "\nPaddock has its default settings, with recording on. A figure above its limit fails the command."
    );
    let mut targets = Targets::begin();
    for (name, limit, goal_fraction) in [
        ("write", landlock["write"], 1.0 / 2.0),
        ("create", landlock["create"], 1.0 / 2.0),
        ("read", apparmor["read"], 1.0 / 3.0),
        ("udp", nftables["udp"], 1.0 / 2.0),
        // The limit is the clock's measurement error.
        ("io", 5.0, 1.0),
        ("fork", baseline["fork"] * 0.05, 2.0 / 5.0),
        ("exec", baseline["exec"] * 0.05, 2.0 / 5.0),
    ] {
        targets.check(label(name), paddock[name], [limit, limit * goal_fraction], &added_unit, 0);
    }
    for (label, cost) in [
        ("Open outside any sandbox, the worse of reading and writing", outside["read"].max(outside["write"])),
        ("UDP send and receive outside any sandbox", outside["udp"]),
    ] {
        targets.check(label, cost, [800.0, 300.0], &added_unit, 0);
    }
    targets.check("Idle memory, BPF maps included", resident + maps, [40.0, 20.0], "MiB", 2);
    targets.check("`paddock run -- true`", run_true / 1e6, [50.0, 15.0], &millions, 2);

    let mut other_figures = Vec::new();
    let mut add_figure = |label: &str, value: f64, unit: &str, decimals: usize| {
        other_figures.push((label.to_owned(), [number(value, decimals), unit.to_owned()]));
    };
    add_figure("Daemon startup, until ready", startup / 1e6, &millions, 0);
    add_figure("Idle memory, resident set", resident, "MiB", 1);
    add_figure("Idle memory, BPF maps", maps, "MiB", 1);
    let alternating = format!("{}, with one host rule", label("alternating"));
    add_figure(&alternating, host_rule["alternating"], &added_unit, 0);

    let workload_overheads = baseline_workloads.map(|baseline| {
        let measure_overheads = || {
            let costs = workloads::measure();
            [0, 1, 2].map(|index| 100.0 * (costs[index] - baseline[index]) / baseline[index])
        };
        let overheads = measure_overheads();
        let unrecorded = daemon.with_policy(Variant::RecordingOff, measure_overheads);
        for (index, (label, _, limits)) in WORKLOADS.into_iter().enumerate() {
            targets.check(label, overheads[index], limits, "% added", 2);
            add_figure(&format!("{label}, with no confinement"), baseline[index] / 1e6, &millions, 0);
            add_figure(&format!("{label}, with recording off"), unrecorded[index], "% added", 2);
        }
        overheads
    });
    if is_full {
        targets.check("Idle daemon's CPU use", daemon.idle_cpu_percent(), [0.5, 0.1], "% of a core", 2);
        add_figure(
            "One denial in a flood, with the syscall and the daemon's work",
            daemon::denial(),
            unit,
            0,
        );
        let reload = check_at_scale(&daemon, &mut targets, &paddock, added_by_paddock);
        add_figure("Reload of the largest policy, with 1,000 sandboxes", reload / 1e6, &millions, 0);
        for (label, cost) in proxy::added_costs(&daemon) {
            add_figure(label, cost, &added_unit, 0);
        }
        let proxied = daemon::proxied_request(&daemon);
        add_figure(
            "Plain HTTP request through the explicit proxy, on a new connection",
            proxied,
            &added_unit,
            0,
        );
    }
    report::end_section();

    report::begin_section("Other figures");
    report::header(&["Measurement", "Value", "Unit"]);
    other_figures.iter().for_each(|(label, cells)| report::row(label, cells));
    report::end_section();

    if let Some(overheads) = workload_overheads {
        report::begin_section("Headline");
        report::header(&["Measurement", "Paddock, default settings", "For comparison"]);
        for (name, mechanism, costs) in [("write", "Landlock", &landlock), ("udp", "nftables", &nftables)] {
            let cells = [
                format!("{} {unit}", signed(paddock[name])),
                format!("{mechanism}: {}", signed(costs[name])),
            ];
            report::row(label(name), &cells);
        }
        for ((label, ..), overhead) in WORKLOADS.into_iter().zip(overheads) {
            report::row(label, &[format!("{overhead:+.1}%"), String::new()]);
        }
        report::row(
            "Idle memory, BPF maps included",
            &[format!("{:.0} MiB", resident + maps), String::new()],
        );
        report::end_section();
    }
    targets.missed
}

/// Checks the targets for 1,000 sandboxes, and returns the cost of reloading them with the largest policy.
fn check_at_scale(daemon: &Daemon, targets: &mut Targets, small: &Costs, measure: impl Fn() -> Costs) -> f64 {
    let status = HOST.sh(&format!(
        "cd /sys/fs/cgroup{BASE}/sandboxes; mkdir $(seq 999)
        for sandbox in $(seq 999); do (echo 0 >$sandbox/cgroup.procs; exec act pause) >/dev/null 2>&1 & done; sleep 65; paddock status --json"
    ));
    assert!(status.matches(r#""processes":1,"#).count() == 999, "{status:.2000}");
    targets.check("Memory with 1,000 sandboxes", daemon.memory().iter().sum(), [64.0, 40.0], "MiB", 2);
    let reload = daemon.apply(&policy(Variant::Largest));
    let large = measure();
    // The overhead on these three is zero or within their noise, so a ratio would mean nothing.
    let stable = OPERATIONS.iter().filter(|(name, _)| !["io", "fork", "exec"].contains(name));
    let ratios = stable.map(|(name, label)| (large[name] / small[name], label));
    let (ratio, label) = ratios.max_by(|one, other| one.0.total_cmp(&other.0)).expect("an operation");
    targets.check(
        &format!("Overhead with 1,000 sandboxes and the largest policy, worst operation ({label})"),
        ratio,
        [1.25, 1.05],
        "times that with one sandbox",
        2,
    );
    reload
}
