//! A kernel file. The first byte may give it the marks of an ELF file or a bzImage, so that the
//! fuzzer spends its time behind them.
#![no_main]

use std::sync::LazyLock;

use tempfile::NamedTempFile;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().expect("a file"));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&kind, rest)) = input.split_first() else {
        return;
    };
    let mut file = rest.to_vec();
    let mut mark = |at: usize, bytes: &[u8]| {
        file.resize(file.len().max(at + bytes.len()), 0);
        file[at..at + bytes.len()].copy_from_slice(bytes);
    };
    match kind % 3 {
        0 => {
            mark(0, b"\x7fELF\x02\x01\x01");
            mark(16, &[2, 0, 62, 0]);
            mark(54, &[56, 0]);
        }
        1 => {
            mark(0x1FE, b"\x55\xaa");
            mark(0x202, b"HdrS");
            mark(0x2000, &[0]);
        }
        _ => {}
    }
    std::fs::write(FILE.path(), file).expect("a write");
    let mut config = vmm::VmConfig::new(FILE.path());
    config.memory = 32 << 20;
    config.initrd = (kind > 127).then(|| FILE.path().into());
    vmm::fuzz_load(&config);
});
