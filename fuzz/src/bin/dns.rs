//! `cargo xtask fuzz` runs this.

#![no_main]

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    paddock_fuzz::dns::compare(message);
});
