//! `cargo xtask fuzz` runs this.

#![no_main]

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    paddock_fuzz::server_name::compare(stream);
});
