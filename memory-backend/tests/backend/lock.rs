//! A locked memory holds no plaintext and no key, and comes back whole.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use memory_backend::{AccessError, ActionError, LockKey, Memory, PAGE_SIZE};

use crate::{assert_filled, fill, is_alone, lock, memory, until_the_others_sleep, words};

#[test]
fn a_lock_leaves_no_page_and_no_key_and_its_own_key_undoes_it() {
    let memory = memory(4096, 1024, 1);
    let state: Vec<u8> = (0..=250).cycle().take(10_000).collect();
    let has_keys = || memory.hook_vault().iter().any(|&byte| byte != 0);
    // The evictor and a pager may both have just made room, of up to 128 of the 1000 frames.
    let is_mostly_full = || memory.stats().resident > 800;
    for _ in 0..3 {
        fill(&memory);
        assert!(has_keys(), "the control");
        assert!(is_mostly_full(), "the control");
        let key = lock(&memory, &state);
        let stats = memory.stats();
        assert_eq!((stats.resident, stats.crypt), (0, 4096));
        assert_eq!((stats.warm_keys, stats.exposed), (0, 0));
        assert!(!has_keys() && memory.hook_mapped_pages().is_empty());

        assert!(*memory.unlock(&key).unwrap() == *state);
        assert!(is_mostly_full(), "the working set is back");
        assert_filled(&memory);
    }
}

#[test]
fn a_wrong_key_or_a_wrong_moment_changes_nothing() {
    let memory = memory(512, 128, 1);
    fill(&memory);
    let unlock = |key: &[u8]| memory.unlock(key).map(drop);
    assert_eq!(unlock(&[0; 32]), Err(ActionError::NotLocked));
    let earlier = lock(&memory, &[]);
    unlock(&earlier).unwrap();

    let key = lock(&memory, &[]);
    for wrong in [&earlier, &key[..31], &[]] {
        assert_eq!(unlock(wrong), Err(ActionError::WrongKey));
    }
    let again = memory.lock(LockKey::generate().unwrap(), &[]);
    for refused in [again, memory.seal(), memory.rekey()] {
        assert_eq!(refused, Err(ActionError::Locked));
    }
    assert_eq!(memory.write(0, &[9]), Err(AccessError::Locked));
    assert_eq!(memory.discard(0..1), Err(AccessError::Locked));
    unlock(&key).unwrap();
    assert_filled(&memory);

    let key = lock(&memory, &[]);
    assert!(memory.hook_has_parcels());
    memory.wipe().unwrap();
    assert!(!memory.hook_has_parcels());
    assert_eq!(unlock(&key), Err(ActionError::Wiped));
}

#[test]
fn a_fault_waits_for_the_unlock() {
    if !is_alone() {
        return;
    }
    let memory = memory(16, 128, 1);
    fill(&memory);
    let key = lock(&memory, &[]);
    thread::scope(|scope| {
        let reader = scope.spawn(|| words(&memory)[0].load(Relaxed));
        until_the_others_sleep();
        assert!(!reader.is_finished());
        memory.unlock(&key).unwrap();
        assert_eq!(reader.join().unwrap(), 1);
    });
}

#[test]
fn clear_may_shrink_while_it_is_locked() {
    let memory = memory(4096, 2048, 1);
    fill(&memory);
    let key = lock(&memory, &[]);
    memory.resize(128).unwrap();
    memory.unlock(&key).unwrap();
    assert!(memory.count_frames().unwrap() <= 128 && memory.stats().peak <= 128);
    assert_filled(&memory);
}

#[test]
fn a_buffer_that_is_stuck_is_wiped_and_its_holder_is_told() {
    let memory = memory(16, 128, 1);
    memory.write(0, &[7; PAGE_SIZE]).unwrap();
    let mut whole = memory.buffer(8).unwrap();
    whole.load(0..8, 0).unwrap();
    assert_eq!(*whole, [7; 8]);

    let key = lock(&memory, &[]);
    assert_eq!(*whole, [0; 8]);
    memory.unlock(&key).unwrap();
    assert_eq!(whole.check(), Err(AccessError::Locked));
    assert_eq!(whole.store(0..8, 0), Err(AccessError::Locked));
    let mut first = [0];
    memory.read(0, &mut first).unwrap();
    assert_eq!(first, [7]);
}
