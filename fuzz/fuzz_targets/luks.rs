//! A disk's LUKS2 header. The input is tried as the disk itself, and as changes to a sound header's
//! JSON under a checksum that holds.
#![no_main]

use std::sync::LazyLock;

/// A small disk that opens with the passphrase that is tried, and its JSON.
static SOUND: LazyLock<(Vec<u8>, String)> = LazyLock::new(|| {
    let (secret, wrapped) = (b"fuzz", "wrapped");
    let (mut disk, ..) = luks::format(&[luks::NewSlot::Token {
        secret,
        wrapped,
        recipients: &[],
    }])
    .expect("a header");
    disk.resize(1 << 20, 0);
    let json = String::from_utf8_lossy(&disk[4096..16384]);
    let json = json.trim_end_matches('\0').replace("16777216", "524288");
    let json = json.replace("16744448", "491520");
    (disk, json)
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    luks::fuzz_header([b"LUKS\xba\xbe\0\x02", input, &[0; 4096]].concat(), input);
    let (disk, mut json) = (SOUND.0.clone(), SOUND.1.clone().into_bytes());
    // Each change is a place, a number of bytes to remove there, and the bytes to put in.
    for change in input.split(|&byte| byte == 0xFF) {
        if let [low, high, removed, new @ ..] = change {
            let start = usize::from(u16::from_le_bytes([*low, *high])) % (json.len() + 1);
            let end = json.len().min(start + usize::from(removed % 16));
            json.splice(start..end, new.iter().copied());
        }
    }
    luks::fuzz_header(disk, &json);
});
