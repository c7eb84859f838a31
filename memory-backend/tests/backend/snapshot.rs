//! Snapshots: what comes back, what the file gives away, and what damage does.

use std::collections::HashSet;
use std::fs::File;
use std::mem::replace;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use memory_backend::hooks::mask;
use memory_backend::{
    ActionError, EncryptedMemory, LockKey, Memory, PAGE_SIZE, Protection, SetupError, Snapshot,
    SnapshotError,
};

use crate::{WORDS, assert_filled, config, eventually, fill, memory, rerun, words};

const STATE: &[u8] = b"the registers of a guest";
const WRAPPED: &[u8] = b"a wrapped key";

/// The file, and its key.
fn save(memory: &EncryptedMemory) -> (File, Vec<u8>) {
    let (file, key) = (tempfile::tempfile().unwrap(), LockKey::generate().unwrap());
    let bytes = key.expose().to_vec();
    memory.save(&file, key, WRAPPED, STATE).unwrap();
    (file, bytes)
}

fn restore(saved: &(File, Vec<u8>)) -> EncryptedMemory {
    restore_with(saved, |_| {}).unwrap()
}

fn restore_with(
    (file, key): &(File, Vec<u8>),
    change: impl FnOnce(&mut Protection),
) -> Result<EncryptedMemory, SnapshotError> {
    let snapshot = Snapshot::open(file.try_clone().unwrap())?;
    assert_eq!(snapshot.wrapped_key(), WRAPPED);
    let mut config = config((snapshot.size() / PAGE_SIZE, 128, 1), change);
    let (restore, state) = snapshot.unseal(key)?;
    assert_eq!(&*state, STATE);
    config.restore = Some(restore);
    Ok(EncryptedMemory::new(config).unwrap())
}

fn bytes_of(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

fn file_of(bytes: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

#[test]
fn generations_of_snapshots_match_a_model_and_so_do_their_parents() {
    const PAGES: usize = 700;
    let mut rng = fastrand::Rng::with_seed(11);
    let (mut memory, mut model) = (memory(PAGES, 128, 1), vec![0; PAGES]);
    let matches = |memory: &EncryptedMemory, model: &[u64]| {
        let mut word = [0; 8];
        (0..PAGES).all(|page| {
            memory.read(page * PAGE_SIZE, &mut word).unwrap();
            u64::from_ne_bytes(word) == model[page]
        })
    };
    for generation in 0..12 {
        for _ in 0..rng.usize(..1500) {
            let (page, value) = (rng.usize(..PAGES), rng.u64(..4));
            let word = &words(&memory)[page * WORDS];
            match rng.u8(..200) {
                0 => memory.rekey().unwrap(),
                1 => drop(memory.unlock(&crate::lock(&memory, &[])).unwrap()),
                2..20 => (memory.discard(page..page + 1).map(|()| model[page] = 0)).unwrap(),
                20..100 => assert_eq!(word.load(Relaxed), model[page]),
                100..150 => assert_eq!(word.swap(value, Relaxed), replace(&mut model[page], value)),
                _ => {
                    (memory.write(page * PAGE_SIZE, &value.to_ne_bytes())).unwrap();
                    model[page] = value;
                }
            }
        }
        let child = restore(&save(&memory));
        assert!(matches(&memory, &model), "parent {generation}");
        assert!(matches(&child, &model), "child {generation}");
        let in_use = model.iter().filter(|&&value| value != 0).count();
        assert!(child.stats().crypt == in_use && memory.stats().peak <= 128);
        memory = child;
    }
}

#[test]
fn the_file_has_no_plaintext_and_no_key_and_a_restore_opens_nothing() {
    let memory = memory(512, 128, 1);
    let mark = *b"a page's secret!";
    for page in 0..512 {
        memory.write(page * PAGE_SIZE + 99, &mark).unwrap();
        words(&memory)[page * WORDS].load(Relaxed);
    }
    let saved = save(&memory);
    let (file, secrets) = (bytes_of(&saved.0), memory.hook_secrets());
    assert!(contains(&file, &memory.hook_ciphertext(7)), "the control");
    assert_eq!(secrets.keys.len(), 4);
    let masked = (secrets.keys.iter().chain(&secrets.salts)).chain([&secrets.root]);
    for secret in masked.map(|masked| mask(masked)) {
        assert!(!contains(&file, &secret));
    }
    for secret in [&mark, STATE, &saved.1] {
        assert!(!contains(&file, secret));
    }
    assert!(!contains(&memory.hook_vault(), &saved.1));

    let child = restore(&saved);
    let stats = child.stats();
    assert_eq!((stats.crypt, stats.peak, stats.warm_keys), (512, 0, 0));
    assert!(child.hook_ciphertext(7) == [0; PAGE_SIZE], "it is lazy");
}

#[test]
fn clones_seal_under_keys_of_their_own_and_inherited_keys_end() {
    let parent = memory(512, 128, 1);
    fill(&parent);
    let saved = save(&parent);
    let inherited = parent.hook_secrets().keys;
    let (mut keys, mut ciphertexts) = (HashSet::new(), HashSet::new());
    for by_rekey in [false, true] {
        let clone = restore(&saved);
        assert!(clone.hook_secrets().keys == inherited);
        if by_rekey {
            clone.rekey().unwrap();
        } else {
            assert_filled(&clone);
            clone.seal().unwrap();
        }
        assert!(ciphertexts.insert(clone.hook_ciphertext(0)));
        let own = clone.hook_secrets().keys;
        assert!(own.len() == 4 && !own.iter().any(|key| inherited.contains(key)));
        keys.extend(own);
        assert_filled(&clone);
    }
    assert_eq!(keys.len(), 8);
}

#[test]
fn an_inherited_key_is_in_ram_only_while_it_is_warm() {
    let parent = memory(512, 128, 1);
    fill(&parent);
    let saved = save(&parent);
    let inherited: Vec<_> = parent.hook_secrets().keys.iter().map(|k| mask(k)).collect();
    let child = restore_with(&saved, |protection| {
        protection.warm_keys = 1.try_into().ok();
        protection.drop_keys_after = std::time::Duration::from_secs(3600);
    });
    let child = child.unwrap();
    let in_ram = || -> Vec<_> {
        let vault = child.hook_vault();
        assert!(!contains(&vault, &saved.1));
        (0..4)
            .filter(|&n| contains(&vault, &inherited[n]))
            .collect()
    };
    assert!(in_ram().is_empty());
    for section in 0..4 {
        child.read(section * 128 * PAGE_SIZE, &mut [0]).unwrap();
        assert_eq!((in_ram(), child.stats().exposed), (vec![section], 128));
    }
    let key = crate::lock(&child, &[]);
    assert!(child.hook_vault().iter().all(|&byte| byte == 0));
    child.unlock(&key).unwrap();
    assert_filled(&child);

    let hasty = |p: &mut Protection| p.rekey_after = std::time::Duration::from_millis(20);
    let child = restore_with(&saved, hasty).unwrap();
    eventually(|| child.hook_ciphertext(511) != [0; PAGE_SIZE]);
}

#[test]
fn a_lock_ends_a_save_and_takes_its_key() {
    let memory = memory(256, 128, 1);
    fill(&memory);
    let (file, key) = (tempfile::tempfile().unwrap(), LockKey::generate().unwrap());
    let bytes = key.expose().to_vec();
    let saving = memory.begin_save(key, WRAPPED, STATE).unwrap();
    let second = || memory.save(&file, LockKey::generate().unwrap(), WRAPPED, STATE);
    assert!(matches!(second(), Err(SnapshotError::Busy)));
    assert!(contains(&memory.hook_vault(), &bytes), "the control");
    memory.unlock(&crate::lock(&memory, &[])).unwrap();
    assert!(!contains(&memory.hook_vault(), &bytes));
    let ended = saving.write_to(&file);
    assert!(matches!(
        ended,
        Err(SnapshotError::Memory(ActionError::Locked))
    ));
    let opened = Snapshot::open(file.try_clone().unwrap());
    assert!(matches!(opened, Err(SnapshotError::NotASnapshot)));

    let full = File::options().write(true).open("/dev/full").unwrap();
    let failed = memory.save(&full, LockKey::generate().unwrap(), WRAPPED, STATE);
    assert!(matches!(failed, Err(SnapshotError::Io(_))));
    second().unwrap();
    assert_filled(&memory);
}

#[test]
fn every_fault_in_the_front_of_the_file_is_named_at_load() {
    let memory = memory(130, 128, 1);
    fill(&memory);
    let (file, key) = save(&memory);
    let good = bytes_of(&file);
    let error = |bytes: &[u8], key: &[u8]| {
        let opened = Snapshot::open(file_of(bytes)).and_then(|snapshot| snapshot.unseal(key));
        opened.map_or_else(|error| error.to_string(), |_| "none".into())
    };
    assert_eq!(error(&good, &key), "none");
    let state_at = 72 + WRAPPED.len();
    let records_at = state_at + 32 + STATE.len();
    for at in 0..records_at + 2 * 64 {
        let mut bad = good.clone();
        bad[at] ^= 1;
        let expected = match at {
            0..=15 => "not the memory file",
            17..20 => "upgrade cryptvmm",
            _ if at < state_at => "header is damaged",
            _ if at < records_at => "state is damaged",
            _ => "table of keys is damaged",
        };
        // The length of the wrapped key, where it now reaches past the end.
        let expected = if matches!(at, 23) { "cut" } else { expected };
        assert!(
            error(&bad, &key).contains(expected),
            "{at}: {}",
            error(&bad, &key)
        );
    }
    for len in [5, 71, 80, 200, 4096, good.len() - 1] {
        assert!(error(&good[..len], &key).contains("cut short"), "{len}");
    }
    for wrong in [&[7; 32][..], &[]] {
        assert!(error(&good, wrong).contains("not the key"));
    }

    let mut other_size = config((131, 128, 1), |_| {});
    other_size.restore = Some(Snapshot::open(file).unwrap().unseal(&key).unwrap().0);
    let made = EncryptedMemory::new(other_size);
    assert!(matches!(made, Err(SetupError::SnapshotSize(532_480))));
}

#[test]
fn a_damaged_page_ends_the_process_at_its_first_use() {
    if let Ok(role) = std::env::var("CHILD") {
        let parent = memory(8, 128, 1);
        fill(&parent);
        let saved = save(&parent);
        let (child, len) = (restore(&saved), saved.0.metadata().unwrap().len());
        match role.as_str() {
            "page" => saved.0.write_all_at(&[1; 16], len - 16).unwrap(),
            "tag" => saved.0.write_all_at(&[1; 16], 4096 + 7 * 24 + 8).unwrap(),
            "cut" => saved.0.set_len(len - 1).unwrap(),
            _ => {}
        }
        for page in [2, 7] {
            assert_eq!(words(&child)[page * WORDS].load(Relaxed), page as u64 + 1);
            println!("read {page}");
        }
        return;
    }
    let damaged = "page 0x7 failed authentication: the snapshot's memory file is damaged";
    let cut = "cannot read a page from the snapshot's memory file";
    for (role, message) in [
        ("control", ""),
        ("page", damaged),
        ("tag", damaged),
        ("cut", cut),
    ] {
        let output = rerun(role);
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|o| String::from_utf8(o).unwrap());
        assert!(
            stdout.contains("read 2") && stderr.contains(message),
            "{stderr}"
        );
        assert_eq!(stdout.contains("read 7"), role == "control");
        assert_eq!(output.status.code(), Some((role != "control").into()));
    }
}

/// Three pages, of which the second is zeros. The others are full of their number plus one.
const VERSION_1: &[u8] = include_bytes!("../fixtures/memory-v1");
const VERSION_1_KEY: &[u8] = include_bytes!("../fixtures/memory-v1.key");

#[test]
fn a_file_of_version_1_opens_for_ever() {
    let memory = restore(&(file_of(VERSION_1), VERSION_1_KEY.into()));
    let mut bytes = vec![9; 3 * PAGE_SIZE];
    memory.read(0, &mut bytes).unwrap();
    assert!(bytes == [[1; PAGE_SIZE], [0; PAGE_SIZE], [3; PAGE_SIZE]].concat());
}

#[test]
fn an_independent_reader_opens_a_new_file_by_the_documented_layout() {
    use aes_gcm::aead::{Aead, KeyInit, Payload};
    let open = |key: &[u8], nonce: &[u8], msg: &[u8], aad: &[u8]| {
        let nonce: [u8; 12] = [nonce, &[0; 4]].concat().try_into().unwrap();
        let cipher = aes_gcm::Aes256Gcm::new_from_slice(key).unwrap();
        cipher.decrypt(&nonce.into(), Payload { msg, aad }).unwrap()
    };
    let memory = memory(3, 128, 1);
    memory.write(0, &[1; PAGE_SIZE]).unwrap();
    memory.write(2 * PAGE_SIZE, &[3; PAGE_SIZE]).unwrap();
    let (file, key) = save(&memory);
    let file = bytes_of(&file);
    assert_eq!(file.len(), VERSION_1.len());

    let (state, rest) = file[72 + WRAPPED.len() + 16..].split_at(STATE.len() + 16);
    assert_eq!(open(&key, &1u64.to_le_bytes(), state, &file[..72]), STATE);
    assert_eq!(rest[..16], 0b101u128.to_le_bytes());
    let section_key = open(&key, &2u64.to_le_bytes(), &rest[16..64], &rest[..16]);
    let (nonce, tag) = file[4096 + 2 * 24..][..24].split_at(8);
    let page = [&file[4 * 4096..], tag].concat();
    assert!(open(&section_key, nonce, &page, &2u64.to_le_bytes()) == [3; PAGE_SIZE]);
}
