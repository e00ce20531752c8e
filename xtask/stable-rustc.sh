#!/bin/sh
# Cargo hashes this machine's paths into each crate's metadata, and so into the names of symbols.
# For the BPF target this puts the crate's version in the hash's place.
case " $* " in *" bpfel-unknown-none "*) ;; *) exec "$@" ;; esac
for argument; do
    shift
    case $argument in metadata=*) argument=metadata=$CARGO_PKG_VERSION ;; esac
    set -- "$@" "$argument"
done
exec "$@"
