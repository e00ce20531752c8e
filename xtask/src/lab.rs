//! Runs the observers: tests on the host that watch a daemon in a guest.

use std::{
    hash::{BuildHasher, RandomState},
    io::{self, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::{
    artifacts::Artifacts,
    boots::Kind,
    guest::{Guest, Job},
    host::Host,
    tools,
    verdicts::Verdicts,
};

/// In the guest: the puppet, the relay to the daemon's usual place, and a daemon that listens on the card.
pub const PORTS: [u16; 3] = [9700, 9745, 9746];

/// Installs what the chosen observers need.
pub fn prepare(host: &Host, observers: &[String]) -> Result<()> {
    if observers.iter().any(|name| name.starts_with("page::")) {
        tools::chromium(host)?;
    }
    crate::monitoring::prepare(host, observers)
}

pub fn doors<const N: usize>(ports: [u16; N]) -> io::Result<Vec<(u16, u16)>> {
    // All are held at once, so that they differ.
    let free =
        ports.iter().map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).collect::<io::Result<Vec<_>>>()?;
    free.iter().zip(ports).map(|(outer, inner)| Ok((outer.local_addr()?.port(), inner))).collect()
}

/// An observer cannot tell a dead guest from a fault. So a death voids the failures that no pass came after.
pub fn run(
    guest: &Guest,
    kind: &Kind,
    binaries: &Artifacts,
    observers: &[String],
    verdicts: &mut Verdicts,
) -> Result<()> {
    // The puppet runs whatever it is sent, and any user of the host can reach its port.
    let (mut doors, key) = (doors(PORTS)?, format!("{:x}", RandomState::new().hash_one(0)));
    let address = doors.iter().fold(key.clone(), |address, (outer, _)| format!("{address} {outer}"));
    let (release, script) = (&guest.release, &format!("puppet {key}"));
    // In a cluster the other two ports are the kubelet's, which must be the same inside, and the API server's.
    let relay = kind.is_cluster().then(|| {
        let api_server = doors.remove(2).0;
        doors[1].1 = doors[1].0;
        format!("'{}' {api_server}", binaries["relay"].display())
    });
    let Kind { name, args: boot_args, emulation, .. } = *kind;
    let limit = Duration::from_secs(2700);
    let job = Job {
        boot_args,
        emulation,
        doors: &doors,
        api_server: relay.as_deref(),
        ..Job::new(name, script, binaries, limit)
    };
    let work = || {
        let outcomes =
            Vec::from_iter(observers.iter().map(|name| observe(binaries, name, &address, release)));
        let quit = TcpStream::connect((Ipv4Addr::LOCALHOST, doors[0].0))
            .and_then(|mut puppet| write!(puppet, r#"{{ "key": "{key}", "quit": true }}"#));
        (outcomes, quit)
    };
    let (ended, (outcomes, quit)) = thread::scope(|scope| {
        let mut worker = None;
        let ended = guest.run(&job, |line| match line {
            // It comes again after a reboot.
            "the lab is open" => drop(worker.get_or_insert_with(|| scope.spawn(work))),
            _ => println!("[{release}] {line}"),
        });
        (
            ended,
            worker.map_or((Vec::new(), Ok(())), |worker| {
                worker.join().expect("the observers' thread panicked")
            }),
        )
    });
    let last_pass = outcomes.iter().rposition(Result::is_ok);
    for (place, (name, outcome)) in observers.iter().zip(outcomes).enumerate() {
        if ended.is_ok() || Some(place) <= last_pass {
            verdicts.of.insert(name.clone(), outcome.is_ok());
        }
        verdicts.causes.extend(outcome.err());
    }
    ended?;
    Ok(quit?)
}

fn observe(binaries: &Artifacts, name: &str, lab: &str, release: &str) -> Result<(), String> {
    let (started, mut command) = (Instant::now(), Command::new("timeout"));
    command.arg("2400").arg(&binaries["observers"]).args([
        "--exact",
        "--show-output",
        "--include-ignored",
        name,
    ]);
    let programs = binaries.get("kubelet").and_then(|kubelet| kubelet.parent());
    command.env("PADDOCK_LAB", lab).envs(programs.map(|folder| ("PADDOCK_KUBERNETES", folder)));
    let output = command.output().map_or_else(
        |error| error.to_string(),
        |output| String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
    );
    if !output.contains("ok. 1 passed") {
        println!("[{release}] FAILED {name}\n{output}");
        return Err(format!("FAILED {name}\n{output}"));
    }
    println!("[{release}] ok {name} ({} s)", started.elapsed().as_secs());
    output
        .lines()
        .filter_map(|line| line.strip_prefix("measured: "))
        .for_each(|line| println!("[{release}]     {line}"));
    Ok(())
}
