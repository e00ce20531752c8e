//! The guest side of `cargo xtask bench`. It measures nanoseconds, which under QEMU's `-icount` are instructions.

mod comparison;
mod daemon;
mod fixture;
mod mechanisms;
mod operations;
mod proxy;
mod report;
mod responsiveness;
mod workloads;

use std::{env, io, process::ExitCode};

use self::operations::OPERATIONS;

fn main() -> io::Result<ExitCode> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["measure", mechanism] => {
            mechanisms::enter(mechanism)?;
            println!("refused: {}", operations::refusals());
            OPERATIONS
                .iter()
                .try_for_each(|(name, _)| operations::measure(name).map(|cost| println!("{cost}")))?;
        }
        ["flood", times] => operations::flood(times.parse().expect("a number")),
        ["request", times, server] => operations::request(times.parse().expect("a number"), server)?,
        ["fetch", kind, count, trusted] => {
            proxy::fetch(kind, count.parse().expect("a number"), trusted).map_err(io::Error::other)?
        }
        ["compare", unit, extent @ ("full" | "quick")] => {
            return Ok(report::finish(comparison::run(unit, extent == "full")));
        }
        ["responsiveness"] => return Ok(report::finish(responsiveness::run())),
        _ => panic!("run this program through `cargo xtask bench`"),
    }
    Ok(ExitCode::SUCCESS)
}
