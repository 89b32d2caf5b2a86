//! See [`farside_fuzz::fuzz_handshake`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| farside_fuzz::fuzz_handshake(input));
