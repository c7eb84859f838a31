//! The body of a request, or a configuration file.
#![no_main]

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    control::fuzz_body(body);
    vmm::api::fuzz_description(body);
});
