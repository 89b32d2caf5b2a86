//! See [`farside_fuzz::fuzz_frames`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| farside_fuzz::fuzz_frames(input));
