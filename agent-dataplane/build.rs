//! Fails the build if a `Hook` has no program in the BPF objects, which would otherwise show only when a daemon starts.

use std::{collections::BTreeSet, error::Error, fs};

use agent_common::hook::Hook;
use object::{Endianness, Object, ObjectSymbol, read::elf::ElfFile64};

fn main() -> Result<(), Box<dyn Error>> {
    for path in ["bpf/paddock.bpf.o", "bpf/paddock-direct.bpf.o"] {
        println!("cargo::rerun-if-changed={path}");
        let bytes = fs::read(path)?;
        let object = ElfFile64::<Endianness>::parse(&*bytes)?;
        let symbols = BTreeSet::from_iter(object.symbols().flat_map(|symbol| symbol.name()));
        for program in Hook::ALL.iter().map(|hook| hook.facts().program).filter(|it| !symbols.contains(it)) {
            println!(
                "cargo::error={path} has no program `{program}`: write it in agent-ebpf, and run `cargo xtask ebpf`"
            );
        }
    }
    Ok(())
}
