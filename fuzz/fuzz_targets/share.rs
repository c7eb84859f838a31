//! Any file requests, on shared folders with links that lead out of them.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = tempfile::tempdir().expect("a folder");
    virtio_devices::share::fuzz_share(input, folder.path());
});
