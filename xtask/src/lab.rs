//! Runs the observers: tests on the host that watch a daemon in a guest.

use std::{
    hash::{BuildHasher, RandomState},
    io::{self, BufRead, BufReader, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    process::Command,
    sync::{Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::{
    artifacts::Artifacts,
    boots::{Kind, Setup},
    guest::{Guest, Job},
    host::Host,
    tools,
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

/// Hands over what the guest prints, and the verdicts in the form that `guest/scenarios.sh` gives them.
pub fn run(
    guest: &Guest,
    kind: &Kind,
    binaries: &Artifacts,
    observers: &[String],
    on_line: impl FnMut(&str) + Send,
) -> Result<()> {
    let on_line = Mutex::new(on_line);
    let say = |line: &str| on_line.lock().unwrap_or_else(PoisonError::into_inner)(line);
    // The puppet runs whatever it is sent, and any user of the host can reach its port.
    let (mut doors, key) = (doors(PORTS)?, format!("{:x}", RandomState::new().hash_one(0)));
    let address = doors.iter().fold(key.clone(), |address, (outer, _)| format!("{address} {outer}"));
    let script = &format!("puppet {key}");
    // In a cluster the other two ports are the kubelet's, which must be the same inside, and the API server's.
    let relay = (kind.setup == Setup::Cluster).then(|| {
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
    let work = || -> Result<()> {
        let observed = observers.iter().try_for_each(|name| observe(binaries, name, &address, say));
        let mut puppet = TcpStream::connect((Ipv4Addr::LOCALHOST, doors[0].0))?;
        write!(puppet, r#"{{ "key": "{key}", "quit": true }}"#)?;
        observed
    };
    thread::scope(|scope| {
        let mut worker = None;
        guest.run(&job, |line| match line {
            // It comes again after a reboot.
            "the lab is open" => drop(worker.get_or_insert_with(|| scope.spawn(work))),
            _ => say(line),
        })?;
        worker.map_or(Ok(()), |worker| worker.join().expect("the observers' thread panicked"))
    })
}

fn observe(binaries: &Artifacts, name: &str, lab: &str, say: impl Fn(&str)) -> Result<()> {
    let (started, (output, writer)) = (Instant::now(), io::pipe()?);
    let programs = binaries.get("kubelet").and_then(|kubelet| kubelet.parent());
    let mut observer = Command::new("timeout")
        .arg("2400")
        .arg(&binaries["observers"])
        .args(["--exact", "--nocapture", "--format=terse", "--include-ignored", name])
        .env("PADDOCK_LAB", lab)
        .envs(programs.map(|folder| ("PADDOCK_KUBERNETES", folder)))
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    let mut rest = Vec::new();
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        match line.split_once(' ') {
            Some(("checks" | "ok" | "FAILED", _)) => say(&line),
            Some(("measured:", figure)) => say(&format!("    {figure}")),
            _ => rest.push(line),
        }
    }
    let passed = observer.wait()?.success() && rest.iter().any(|line| line.contains("ok. 1 passed"));
    say(&format!("{} {name} ({} s)", if passed { "ok" } else { "FAILED" }, started.elapsed().as_secs()));
    if !passed {
        rest.iter().for_each(|line| say(&format!("  | {line}")));
    }
    Ok(())
}
