//! Racing users against a plain-memory model.
//!
//! Each thread owns every `THREADS`th word, so all of them share every page and yet each can
//! tell what it must read.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use memory_backend::{AccessError, EncryptedMemory, Memory};

use crate::{WORDS, lock, memory, protected, words};

const THREADS: usize = 4;
const PAGES: usize = 3000;
const FLOOR: usize = 128 * THREADS;

fn once_unlocked(access: impl Fn() -> Result<(), AccessError>) {
    while let Err(error) = access() {
        assert_eq!(error, AccessError::Locked);
        thread::yield_now();
    }
}

fn work(memory: &EncryptedMemory, model: &[AtomicU64], owner: usize, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mapped = words(memory);
    let mut page = 0;
    for _ in 0..30_000 {
        page = match rng.u8(..10) {
            0..2 => rng.usize(..16),
            2..5 => rng.usize(..PAGES),
            _ => (page + 1) % PAGES,
        };
        let word = page * WORDS + rng.usize(..4) * THREADS + owner;
        let expected = model[word].load(Relaxed);
        // Zeros now and then, so that pages turn back into zero pages.
        let value = if rng.bool() { 0 } else { rng.u64(..) };
        match rng.u8(..6) {
            0 | 1 => assert_eq!(mapped[word].load(Relaxed), expected, "seed {seed}"),
            2 | 3 => {
                assert_eq!(mapped[word].swap(value, Relaxed), expected, "seed {seed}");
                model[word].store(value, Relaxed);
            }
            4 => once_unlocked(|| {
                let mut buffer = memory.buffer(8)?;
                buffer.load(0..8, word * 8)?;
                let read = u64::from_ne_bytes(buffer[..].try_into().unwrap());
                buffer.check()?;
                assert_eq!(read, expected, "seed {seed}");
                Ok(())
            }),
            _ => {
                once_unlocked(|| memory.write(word * 8, &value.to_ne_bytes()));
                model[word].store(value, Relaxed);
            }
        }
    }
}

/// Resizes, seals, rekeys, locks and counts until `done`. Returns how often the kernel's count was
/// near the bound.
fn resize_and_count(memory: &EncryptedMemory, done: &AtomicBool, seed: u64) -> usize {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut near = 0;
    while !done.load(Relaxed) {
        let budget = rng.usize(FLOOR..3 * FLOOR);
        let key = (rng.u8(..4) == 0).then(|| lock(memory, &[]));
        memory.resize(budget).unwrap();
        match (key, rng.u8(..4)) {
            (Some(key), _) => drop(memory.unlock(&key).unwrap()),
            (None, 0) => memory.seal().unwrap(),
            (None, 1) => memory.rekey().unwrap(),
            _ => {}
        }
        for _ in 0..5 {
            let (frames, stats) = (memory.count_frames().unwrap(), memory.stats());
            assert!(frames <= budget, "{frames} frames in a Clear of {budget}");
            assert!(stats.pages == budget && stats.peak <= budget, "{stats:?}");
            near += usize::from(frames + budget / 8 >= budget);
            thread::sleep(Duration::from_millis(2));
        }
    }
    near
}

#[test]
fn racing_users_lose_no_write_and_frames_never_exceed_the_budget() {
    for seed in 0..4 {
        let memory = &protected((PAGES, FLOOR, THREADS), |protection| {
            if seed % 2 == 1 {
                protection.warm_keys = (seed as usize * 7).try_into().ok();
                protection.drop_keys_after = Duration::from_millis(20);
                protection.rekey_after_seals = 200.try_into().unwrap();
                protection.seal_idle_after = (seed == 3).then_some(Duration::from_millis(20));
            }
        });
        let model: &Vec<_> = &(0..PAGES * WORDS).map(|_| AtomicU64::new(0)).collect();
        let done = &AtomicBool::new(false);
        thread::scope(|scope| {
            let counter = scope.spawn(move || resize_and_count(memory, done, seed));
            let workers: [_; THREADS] = std::array::from_fn(|owner| {
                scope.spawn(move || work(memory, model, owner, seed * 100 + owner as u64))
            });
            let results = workers.map(|worker| worker.join());
            done.store(true, Relaxed);
            assert!(results.iter().all(Result::is_ok));
            // On a slow machine, sealing idle pages rightly keeps Clear from filling.
            assert!(
                counter.join().unwrap() > 0 || memory.protection().seal_idle_after.is_some(),
                "the count never saw a full Clear"
            );
        });
        let same =
            |(real, model): (&AtomicU64, &AtomicU64)| real.load(Relaxed) == model.load(Relaxed);
        assert!(words(memory).iter().zip(model).all(same), "seed {seed}");
        let stats = memory.stats();
        assert!(
            stats.evictions > 10_000 && stats.bounced > 1000,
            "{stats:?}"
        );
    }
}

#[test]
fn a_writer_that_never_pauses_loses_nothing_to_eviction() {
    let memory = memory(2048, 256, 2);
    let (mapped, done) = (words(&memory), AtomicBool::new(false));
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut count = 0;
            while !done.load(Relaxed) {
                assert_eq!(mapped[0].fetch_add(1, Relaxed), count);
                count += 1;
            }
        });
        for step in 0..200_000 {
            mapped[(1 + step % 2047) * WORDS].fetch_add(1, Relaxed);
        }
        done.store(true, Relaxed);
        writer.join().unwrap();
    });
}

#[test]
fn long_unaligned_accesses_match_the_model() {
    let memory = memory(600, 128, 1);
    let mut model = vec![0; memory.size()];
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..3000 {
        words(&memory)[rng.usize(..600) * WORDS].load(Relaxed);
        let len = rng.usize(..=memory_backend::MAX_BUFFER);
        let offset = rng.usize(..=model.len() - len);
        let (start, mut buffer) = (rng.usize(..=len), memory.buffer(len).unwrap());
        assert!(buffer.iter().all(|&byte| byte == 0));
        let model = &mut model[offset..offset + len - start];
        if rng.bool() {
            rng.fill(&mut buffer);
            buffer.store(start..len, offset).unwrap();
            model.copy_from_slice(&buffer[start..]);
        } else {
            buffer.load(start..len, offset).unwrap();
            assert!(buffer[start..] == *model);
        }
    }
}

#[test]
fn a_page_discarded_while_it_is_faulted_or_sealed_reads_as_zeros() {
    let memory = memory(1024, 256, 2);
    let (mapped, done) = (words(&memory), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            for page in (0..1024).cycle().take_while(|_| !done.load(Relaxed)) {
                mapped[page * WORDS + 1].store(1, Relaxed);
            }
        });
        let mut rng = fastrand::Rng::with_seed(6);
        let all_zero = (0..10_000).all(|_| {
            let page = rng.usize(..1024);
            memory.write(page * WORDS * 8, &[9]).unwrap();
            memory.discard(page..page + 1).unwrap();
            mapped[page * WORDS].load(Relaxed) == 0
        });
        done.store(true, Relaxed);
        assert!(all_zero);
    });
    memory.discard(0..1024).unwrap();
    assert_eq!((memory.stats().crypt, memory.stats().resident), (0, 0));
}
