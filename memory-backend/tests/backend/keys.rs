//! The life of section keys.

use std::time::Duration;

use memory_backend::hooks::mask;
use memory_backend::{EncryptedMemory, Memory, PAGE_SIZE};

use crate::{assert_filled, eventually, fill, protected};

const LONG: Duration = Duration::from_secs(3600);

/// How many of `masked` keys lie where keys are kept.
fn stored(memory: &EncryptedMemory, masked: &[Vec<u8>]) -> usize {
    let vault = mask(&memory.hook_vault());
    let is_stored = |key: &&Vec<u8>| vault.windows(key.len()).any(|bytes| bytes == *key);
    masked.iter().filter(is_stored).count()
}

#[test]
fn idle_keys_are_dropped_and_come_back_when_needed() {
    let make = |period| protected((1024, 128, 1), |p| p.drop_keys_after = period);
    let (memory, control) = (make(Duration::from_millis(40)), make(LONG));
    for memory in [&control, &memory] {
        fill(memory);
        memory.seal().unwrap();
    }
    eventually(|| memory.stats().warm_keys == 0);
    let exposure = |memory: &EncryptedMemory| {
        let keys = stored(memory, &memory.hook_secrets().keys);
        (keys, memory.stats().warm_keys, memory.stats().exposed)
    };
    assert_eq!(exposure(&memory), (0, 0, 0));
    assert_eq!(exposure(&control), (8, 8, 1024));
    assert_filled(&memory);
}

#[test]
fn no_more_keys_than_the_bound_are_in_ram_and_the_root_never_is() {
    let memory = protected((4096, 128, 1), |p| {
        (p.warm_keys, p.drop_keys_after) = (3.try_into().ok(), LONG);
    });
    fill(&memory);
    assert_filled(&memory);
    memory.seal().unwrap();
    let secrets = memory.hook_secrets();
    assert_eq!(
        (secrets.keys.len(), stored(&memory, &secrets.keys)),
        (32, 3)
    );
    assert_eq!(memory.stats().exposed, 3 * 128);
    assert_eq!(stored(&memory, &[secrets.root]), 0);
    assert_eq!(stored(&memory, &[secrets.root_secret]), 1, "the control");
}

#[test]
fn a_rekey_replaces_every_key_and_all_ciphertext() {
    let memory = protected((1000, 128, 1), |p| p.drop_keys_after = LONG);
    fill(&memory);
    memory.seal().unwrap();
    let ciphertext = || (0..1000).map(|page| memory.hook_ciphertext(page));
    let (old, old_ciphertext): (_, Vec<_>) = (memory.hook_secrets(), ciphertext().collect());
    assert_eq!(stored(&memory, &old.keys) + stored(&memory, &old.salts), 16);

    memory.rekey().unwrap();
    assert_eq!(stored(&memory, &old.keys) + stored(&memory, &old.salts), 0);
    assert!(
        ciphertext()
            .zip(old_ciphertext)
            .all(|(new, old)| new != old)
    );
    assert_eq!((memory.stats().rekeys, memory.stats().resident), (8, 0));
    assert_filled(&memory);
}

#[test]
fn an_old_key_is_replaced_in_the_background_and_a_cold_section_stays_cold() {
    let memory = protected((256, 128, 1), |p| {
        p.rekey_after = Duration::from_millis(100);
        p.drop_keys_after = Duration::from_millis(20);
    });
    fill(&memory);
    memory.seal().unwrap();
    let old = memory.hook_secrets().keys;
    eventually(|| (memory.hook_secrets().keys.iter()).all(|key| !old.contains(key)));
    eventually(|| memory.stats().warm_keys == 0);
    assert_filled(&memory);
}

#[test]
fn a_much_used_key_is_replaced_in_the_background_and_no_other() {
    let memory = protected((256, 128, 1), |p| {
        p.rekey_after_seals = 100.try_into().unwrap();
        p.drop_keys_after = Duration::from_millis(20);
    });
    let write = |page| memory.write(page * PAGE_SIZE, &[1]).unwrap();
    [0, 128].into_iter().for_each(write);
    let old = memory.hook_secrets().keys;
    (0..100).for_each(|_| write(0));
    eventually(|| memory.stats().rekeys == 1);
    let new = memory.hook_secrets().keys;
    assert!(new[0] != old[0] && new[1] == old[1]);
}
