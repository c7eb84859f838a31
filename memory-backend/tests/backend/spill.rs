//! Crypt in a file.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use memory_backend::{EncryptedMemory, Memory, PAGE_SIZE, SetupError};

use crate::{assert_filled, config, fill, rerun};

fn spilling_to(path: &Path) -> Result<EncryptedMemory, SetupError> {
    EncryptedMemory::new(config((1024, 128, 1), |p| p.arena_file = Some(path.into())))
}

#[test]
fn only_ciphertext_reaches_the_file_and_it_goes_with_the_memory() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("an arena, é");
    let memory = spilling_to(&path).unwrap();
    let page = b"a secret".repeat(PAGE_SIZE / 8);
    (0..1024).for_each(|number| memory.write(number * PAGE_SIZE, &page).unwrap());

    let has_secret = |bytes: &[u8]| bytes.windows(8).any(|word| word == b"a secret");
    let (file, mut opened) = (fs::read(&path).unwrap(), vec![0; PAGE_SIZE]);
    memory.read(0, &mut opened).unwrap();
    assert!(has_secret(&opened) && !has_secret(&file));
    assert!(file.chunks(PAGE_SIZE).all(|page| page != [0; PAGE_SIZE]));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    memory.discard(0..1024).unwrap();
    assert!(
        fs::read(&path).unwrap()[PAGE_SIZE..]
            .iter()
            .all(|&b| b == 0)
    );
    fill(&memory);
    memory.rekey().unwrap();
    assert_filled(&memory);
    drop(memory);
    assert!(!path.exists());
}

#[test]
fn only_a_dead_memorys_file_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("arena");
    let refusal = |path| spilling_to(path).err().unwrap().to_string();

    let live = spilling_to(&path).unwrap();
    fill(&live);
    assert!(refusal(&path).contains("in use by another VM"));
    assert_filled(&live);
    let left_behind = fs::read(&path).unwrap();
    drop(live);
    fs::write(&path, left_behind).unwrap();
    drop(spilling_to(&path).unwrap());

    fs::write(&path, "notes").unwrap();
    assert!(refusal(&path).contains("is not an arena"));
    assert_eq!(fs::read(&path).unwrap(), b"notes");
    assert!(refusal(folder.path()).contains("not a regular file"));
}

/// A limit on the size of files stands in for a disk that is full from the start, or fills up.
#[test]
fn a_disk_that_takes_no_more_is_named() {
    if let Ok(role) = std::env::var("CHILD") {
        let fill_the_disk = |bytes| {
            let limit = libc::rlimit {
                rlim_cur: bytes,
                rlim_max: bytes,
            };
            // SAFETY: both calls take only numbers and a valid limit.
            unsafe {
                libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
                assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit), 0);
            }
        };
        let (when, path) = role.split_once(' ').unwrap();
        if when == "before" {
            // Enough for a memfd, but not for the arena and its header.
            fill_the_disk(4 << 20);
        }
        let memory = spilling_to(path.as_ref()).unwrap_or_else(|error| panic!("{error}"));
        fill_the_disk(1 << 20);
        return fill(&memory);
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("arena");
    for (when, message) in [
        ("before", "It needs 4 MiB"),
        (
            "later",
            "error: the arena file's disk failed: File too large",
        ),
    ] {
        let output = rerun(&format!("{when} {}", path.display()));
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && stderr.contains(message),
            "{stderr}"
        );
        assert!(!path.exists());
    }
}
