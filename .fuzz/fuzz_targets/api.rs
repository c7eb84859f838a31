//! The body of a request.
#![no_main]

libfuzzer_sys::fuzz_target!(|body: &[u8]| control::fuzz_body(body));
