//! One round of the soak on a `Space`, the pager of a whole process.
//!
//! Writers share one mapping, as in the other rounds. Meanwhile another thread moves, drops and
//! protects parts of a second, and has the pager resize, seal, rekey and lock.
#![allow(unsafe_code)]

use std::io::{PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use libc::{MAP_ANONYMOUS, MAP_PRIVATE, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_READ, PROT_WRITE};
use memory_backend::space::{Answer, Program, Space, Wake};
use memory_backend::{Fatal, PAGE_SIZE, Protection, min_clear_pages};

use crate::round::{self, LARGEST_CLEAR, Order, Outcome, PAGES, WORDS};

/// The most pages of the mapping that changes.
const CHANGING: usize = 512;

type Job = Box<dyn FnOnce(&mut Space) + Send>;

/// The way to the pager's thread, which ends when this is dropped.
struct Pager {
    jobs: Sender<Job>,
    bell: PipeWriter,
}

impl Pager {
    fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Space) -> Result<T, Fatal> + Send + 'static,
    ) -> T {
        let (reply, answer) = channel();
        let job = move |space: &mut Space| drop(reply.send(job(space)));
        self.jobs.send(Box::new(job)).expect("a pager");
        (&self.bell).write_all(&[0]).expect("a pager");
        answer.recv().expect("an answer").expect("no fatal error")
    }

    fn call(
        &self,
        call: impl FnOnce(&mut Space) -> Result<Answer, Fatal> + Send + 'static,
    ) -> usize {
        match self.ask(call) {
            Answer::Done(result) => result.expect("a sound call"),
            Answer::NotPaged => panic!("a mapping is no longer paged"),
        }
    }

    fn map(&self, pages: usize) -> usize {
        let [protection, flags] = [PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS].map(word);
        self.call(move |space| space.mmap([0, pages * PAGE_SIZE, protection, flags]))
    }
}

fn word(flags: i32) -> usize {
    flags.cast_unsigned() as usize
}

/// # Safety
/// The pages must stay mapped while the slice is in use.
unsafe fn words_at(address: usize, pages: usize) -> &'static [AtomicU64] {
    // SAFETY: the caller vouches for the range, and atomics may be shared.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), pages * WORDS) }
}

/// Panics at the first wrong read or broken bound.
pub fn run(order: Order, rng: Rng, time: Duration) -> Result<Outcome, Fatal> {
    // SAFETY: it is told only of its own new mappings, which this thread never touches.
    let mut space = Space::new(unsafe { Program::new() }, LARGEST_CLEAR)?;
    space.protect(Protection {
        rekey_after: Duration::from_secs(8),
        ..Protection::default()
    })?;
    let ((jobs, queue), (mut rung, bell)) = (channel::<Job>(), std::io::pipe().expect("a pipe"));
    let program = thread::spawn(move || race(&Pager { jobs, bell }, order, rng, time));
    loop {
        if let Wake::Readable = space.serve_until(Some(rung.as_fd()))? {
            match rung.read(&mut [0]).expect("the bell") {
                0 => break,
                _ => queue.recv().expect("a job")(&mut space),
            }
        }
    }
    let outcome = program.join().expect("the program");
    let evictions = space.stats().evictions;
    space.wipe();
    space.unload_root();
    Ok(Outcome {
        evictions,
        ..outcome
    })
}

fn race(pager: &Pager, order: Order, mut rng: Rng, time: Duration) -> Outcome {
    let (shared, is_over) = (pager.map(PAGES), &AtomicBool::new(false));
    // SAFETY: it is unmapped only at the end.
    let words = unsafe { words_at(shared, PAGES) };
    let outcome = thread::scope(|scope| {
        let writers = [0, 1].map(|user| {
            let rng = rng.fork();
            scope.spawn(move || round::write(words, is_over, user, order, rng))
        });
        let outcome = disturb(pager, shared, rng, time);
        is_over.store(true, Relaxed);
        round::check_every_word(words, &writers.map(|it| it.join().expect("a writer")));
        outcome
    });
    pager.call(move |space| space.munmap(shared, PAGES * PAGE_SIZE));
    outcome
}

fn disturb(pager: &Pager, shared: usize, mut rng: Rng, time: Duration) -> Outcome {
    let (start, mut outcome, mut clear) = (Instant::now(), Outcome::default(), LARGEST_CLEAR);
    let mut changing = Changing {
        address: pager.map(CHANGING),
        shadow: vec![0; CHANGING],
    };
    while start.elapsed() < time {
        changing.change(pager, &mut rng);
        changing.check_and_write(&mut rng);
        outcome.calls += 1;
        let ranges = [(shared, PAGES), (changing.address, changing.shadow.len())];
        let count_frames = move |space: &Space| -> usize {
            let count = |(address, pages)| space.count_present(address, pages * PAGE_SIZE);
            ranges
                .map(|range| count(range).expect("the kernel's count"))
                .iter()
                .sum()
        };
        match rng.u8(..64) {
            0..4 => {
                clear = rng.usize(min_clear_pages(3)..=LARGEST_CLEAR);
                pager
                    .ask(move |space| space.resize(clear))
                    .expect("a resize");
                outcome.resizes += 1;
            }
            4 => {
                let key = [rng.u8(..); 32];
                pager.ask(move |space| space.lock(&key)).expect("a lock");
                assert_eq!(pager.ask(move |space| Ok(count_frames(space))), 0);
                pager
                    .ask(move |space| space.unlock(&key))
                    .expect("an unlock");
                outcome.locks += 1;
            }
            5 => {
                pager.ask(Space::rekey).expect("a rekey");
                outcome.rekeys += 1;
            }
            6 => assert!(pager.ask(Space::seal), "a seal"),
            _ => {}
        }
        let (frames, stats) = pager.ask(move |space| Ok((count_frames(space), space.stats())));
        assert!(frames <= clear, "{frames} frames in a Clear of {clear}");
        assert!(stats.pages == clear && stats.peak <= clear, "{stats:?}");
    }
    pager.call(move |space| space.munmap(changing.address, changing.shadow.len() * PAGE_SIZE));
    outcome
}

/// The mapping that changes, and what the first word of each page must hold.
struct Changing {
    address: usize,
    shadow: Vec<u64>,
}

impl Changing {
    fn change(&mut self, pager: &Pager, rng: &mut Rng) {
        let (address, len) = (self.address, self.shadow.len() * PAGE_SIZE);
        let first = rng.usize(..self.shadow.len());
        let part = first..rng.usize(first + 1..=self.shadow.len());
        let (start, part_len) = (address + first * PAGE_SIZE, part.len() * PAGE_SIZE);
        match rng.u8(..5) {
            0 => {
                pager.call(move |space| space.madvise(start, part_len, libc::MADV_DONTNEED));
                self.shadow[part].fill(0);
            }
            1 if first > 0 => {
                pager.call(move |space| space.munmap(address, start - address));
                self.address = start;
                self.shadow.drain(..first);
            }
            // Pages that are not writable come and go in another way.
            2 => {
                let protect = |access| {
                    // SAFETY: the range is this thread's, which only reads it meanwhile.
                    let result = unsafe { libc::mprotect(start as *mut _, part_len, access) };
                    assert_eq!(result, 0);
                };
                protect(PROT_READ);
                self.check();
                assert!(rng.u8(..4) > 0 || pager.ask(Space::seal), "a seal");
                protect(PROT_READ | PROT_WRITE);
            }
            _ => {
                let pages = rng.usize(1..=CHANGING);
                let (flags, to) = match rng.bool() {
                    true => (MREMAP_MAYMOVE | MREMAP_FIXED, pager.map(pages)),
                    false => (MREMAP_MAYMOVE, 0),
                };
                let arguments = [address, len, pages * PAGE_SIZE, word(flags), to];
                self.address = pager.call(move |space| space.mremap(arguments));
                self.shadow.resize(pages, 0);
            }
        }
    }

    fn check(&self) -> &[AtomicU64] {
        // SAFETY: only `change` unmaps it, and this borrows `self`.
        let words = unsafe { words_at(self.address, self.shadow.len()) };
        for (page, expected) in self.shadow.iter().enumerate() {
            assert_eq!(
                words[page * WORDS].load(Relaxed),
                *expected,
                "changing page {page}"
            );
        }
        words
    }

    fn check_and_write(&mut self, rng: &mut Rng) {
        let mut shadow = self.shadow.clone();
        for (word, expected) in self.check().iter().step_by(WORDS).zip(&mut shadow) {
            if rng.bool() {
                *expected = rng.u64(1..);
                word.store(*expected, Relaxed);
            }
        }
        self.shadow = shadow;
    }
}
