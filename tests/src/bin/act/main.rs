//! Makes one attempt with plain system calls, and prints its errno, or 0. Tools retry and fall back,
//! which would blur both the error and the count.

#![expect(unsafe_code, reason = "the acts are raw system calls")]

mod files;
mod network;
mod processes;

use std::{env, ffi::CString, io};

/// Makes a system call. Its arguments are numbers, or pointers to values that outlive it.
macro_rules! call {
    ($number:ident $(, $argument:expr)*) => {{
        let mut arguments = [$($argument as usize),*].into_iter();
        let [a, b, c, d, e, f] = std::array::from_fn(|_| arguments.next().unwrap_or(0));
        // SAFETY: as the macro's own description asks.
        let result = unsafe { libc::syscall(libc::$number, a, b, c, d, e, f) };
        if result < 0 { Err(std::io::Error::last_os_error()) } else { Ok(result) }
    }};
}
pub(crate) use call;

/// A C string that lasts as long as the process.
fn text(value: &str) -> *const libc::c_char {
    CString::new(value).expect("no zero byte").into_raw()
}

fn number<T: std::str::FromStr>(value: &str) -> T {
    value.parse().unwrap_or_else(|_| panic!("cannot parse {value}"))
}

fn attempt(words: &[&str]) -> io::Result<()> {
    match words {
        // Every outcome must equal the first.
        ["repeat", times, act @ ..] => {
            let errno = |outcome: &io::Result<()>| outcome.as_ref().err().map(io::Error::raw_os_error);
            let first = attempt(act);
            (1..number::<u32>(times)).for_each(|_| assert_eq!(errno(&attempt(act)), errno(&first)));
            first
        }
        ["file", act @ ..] => files::attempt(act),
        ["net", act @ ..] => network::attempt(act),
        ["serve", ports, addresses @ ..] => network::serve(ports, addresses),
        act => processes::attempt(act),
    }
}

fn main() {
    let words: Vec<String> = env::args().skip(1).collect();
    let outcome = attempt(&words.iter().map(String::as_str).collect::<Vec<_>>());
    println!(
        "{}",
        outcome.map_or_else(|error| error.raw_os_error().unwrap_or_else(|| panic!("{error}")), |()| 0)
    );
}
