//! One round of the soak, on a memory of its own.
//!
//! Each user owns one word of every page. So all of them share every page, and yet each can tell
//! what it must read. The device also owns some whole pages, which it keeps making public and private.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use memory_backend::{
    AccessError, Config, EncryptedMemory, LockKey, Memory, Origin, PAGE_SIZE, Paging, Recency,
    SetupError, min_clear_pages,
};

/// Many times Clear, so that few pages stay hot and cut the runs short.
pub const PAGES: usize = 49152;
pub const LARGEST_CLEAR: usize = 2560;
/// They follow the others.
const PUBLIC_PAGES: usize = 4096;
pub const WORDS: usize = PAGE_SIZE / 8;
const WRITERS: usize = 2;
/// The user that goes through buffers.
const DEVICE: usize = WRITERS;

/// How writers go through the pages.
#[derive(Clone, Copy)]
pub enum Order {
    /// In runs, which makes evictions cheap.
    Rising,
    /// So that nearly every fault brings in one page.
    Random,
}

pub struct Round {
    /// With none, the round is on a `Space`.
    pub paging: Option<Paging>,
    pub order: Order,
    pub seed: u64,
}

#[derive(Default)]
pub struct Outcome {
    pub evictions: u64,
    /// At least this many faults brought in no other page.
    pub lone_faults: u64,
    pub transfers: u64,
    /// Those that changed a mapping.
    pub calls: u64,
    pub resizes: u64,
    pub rekeys: u64,
    pub locks: u64,
}

/// What the threads of a round share.
struct Race<'memory> {
    memory: &'memory EncryptedMemory,
    is_over: AtomicBool,
}

/// Has the memory lift write protection all around them.
struct PublicPagesInUse;

impl Recency for PublicPagesInUse {
    fn report(&mut self, touched: &mut dyn FnMut(usize)) -> std::io::Result<()> {
        (PAGES..PAGES + PUBLIC_PAGES).step_by(16).for_each(touched);
        Ok(())
    }
}

impl Round {
    /// Panics at the first wrong read or broken bound.
    pub fn run(&self, time: Duration) -> Result<Outcome, SetupError> {
        let mut config = Config::new((PAGES + PUBLIC_PAGES) * PAGE_SIZE);
        config.public_pages = true;
        (config.clear_pages, config.threads) = (LARGEST_CLEAR, WRITERS);
        config.protection.paging = self.paging;
        config.protection.rekey_after = Duration::from_secs(8);
        config.on_fatal = Box::new(|fatal| panic!("{fatal}"));
        let memory = &EncryptedMemory::new(config)?;
        memory.set_recency(Some(Box::new(PublicPagesInUse)));
        #[allow(unsafe_code)]
        // SAFETY: the range is valid while `memory` lives, and atomics may be shared.
        let words =
            unsafe { std::slice::from_raw_parts(memory.as_ptr().cast(), memory.size() / 8) };
        let (words, public) = words.split_at(PAGES * WORDS);
        let race = &Race {
            memory,
            is_over: false.into(),
        };

        let mut rng = Rng::with_seed(self.seed);
        thread::scope(|scope| {
            let writers: [_; WRITERS] = std::array::from_fn(|user| {
                let rng = rng.fork();
                scope.spawn(move || write(words, &race.is_over, user, self.order, rng))
            });
            let device_rng = rng.fork();
            let device = scope.spawn(move || race.transfer(public, device_rng));
            let mut outcome = race.disturb(time, rng);
            race.is_over.store(true, Relaxed);

            let mut models = Vec::from(writers.map(|writer| writer.join().expect("a writer")));
            let (model, transfers) = device.join().expect("the device");
            models.push(model);
            check_every_word(words, &models);
            let stats = memory.stats();
            outcome.evictions = stats.evictions;
            outcome.lone_faults = stats.faults.saturating_sub(stats.prefetched);
            outcome.transfers = transfers;
            Ok(outcome)
        })
    }
}

/// The word of `page` that `user` owns. It differs from page to page.
fn word_of(user: usize, page: usize) -> usize {
    page * WORDS + (page + user * WORDS / 4) % WORDS
}

/// Writes through the mapping, as a vCPU does. Returns what its words must hold.
pub fn write(
    words: &[AtomicU64],
    is_over: &AtomicBool,
    user: usize,
    order: Order,
    mut rng: Rng,
) -> Vec<u64> {
    let (mut model, mut page) = (vec![0; PAGES], user * PAGES / WRITERS);
    while !is_over.load(Relaxed) {
        page = match order {
            Order::Rising if rng.u16(..) != 0 => (page + 1) % PAGES,
            _ => rng.usize(..PAGES),
        };
        let value = rng.u64(1..);
        let found = words[word_of(user, page)].swap(value, Relaxed);
        assert_eq!(found, model[page], "writer {user}, page {page}");
        model[page] = value;
    }
    model
}

/// The words that nobody owns must still be zeros.
pub fn check_every_word(words: &[AtomicU64], models: &[Vec<u64>]) {
    for (page, words) in words.chunks(WORDS).enumerate() {
        let mut expected = [0; WORDS];
        for (user, model) in models.iter().enumerate() {
            expected[word_of(user, page) % WORDS] = model[page];
        }
        let found = words.iter().map(|word| word.load(Relaxed));
        assert!(found.eq(expected), "page {page}, at the end");
    }
}

impl Race<'_> {
    /// Reads and writes through buffers, in bursts. Returns what its words must hold, and the
    /// number of transfers.
    fn transfer(&self, public: &[AtomicU64], mut rng: Rng) -> (Vec<u64>, u64) {
        let (mut model, mut transfers) = (vec![0; PAGES], 0);
        while !self.is_over.load(Relaxed) {
            let (page, value) = (rng.usize(..PAGES), rng.u64(1..));
            let offset = word_of(DEVICE, page) * 8;
            let found = once_unlocked(|| {
                let mut buffer = self.memory.buffer(8)?;
                buffer.load(0..8, offset)?;
                let found = u64::from_ne_bytes(buffer[..].try_into().expect("eight bytes"));
                buffer.check().map(|()| found)
            });
            assert_eq!(found, model[page], "the device, page {page}");
            once_unlocked(|| {
                let mut buffer = self.memory.buffer(8)?;
                buffer.copy_from_slice(&value.to_ne_bytes());
                buffer.store(0..8, offset)
            });
            model[page] = value;
            self.publish_and_overwrite(public, &mut rng);
            transfers += 2;
            if transfers % 16 == 0 {
                sleep(Duration::from_millis(4));
            }
        }
        (model, transfers)
    }

    /// Makes one of the `public` pages so, and writes to another as a vCPU does.
    fn publish_and_overwrite(&self, public: &[AtomicU64], rng: &mut Rng) {
        let (page, byte) = (rng.usize(..PUBLIC_PAGES), rng.u8(1..));
        let origin = [Origin::File, Origin::Kernel][rng.usize(..2)];
        once_unlocked(|| {
            let mut buffer = self.memory.buffer(PAGE_SIZE)?;
            buffer.fill(byte);
            buffer.store_public(0..PAGE_SIZE, (PAGES + page) * PAGE_SIZE, origin)
        });
        let word = &public[page * WORDS + rng.usize(..WORDS)];
        assert_eq!(word.load(Relaxed), u64::from_ne_bytes([byte; 8]));

        let other = rng.usize(..PUBLIC_PAGES);
        let words = &public[other * WORDS..];
        // To add zero would be no write: the compiler makes a load of that.
        let last = words[WORDS - 1].load(Relaxed);
        assert_eq!(words[0].swap(last, Relaxed), last);
        assert!(
            !self.memory.hook_is_public(PAGES + other),
            "a write lands in a public page"
        );
    }

    /// Resizes, seals, rekeys and locks, and checks the bound by both counts.
    fn disturb(&self, time: Duration, mut rng: Rng) -> Outcome {
        let (memory, start, mut outcome) = (self.memory, Instant::now(), Outcome::default());
        while start.elapsed() < time {
            // Mostly large, since only a large Clear reads far ahead.
            let smallest = match rng.u8(..8) {
                0 => min_clear_pages(WRITERS),
                _ => LARGEST_CLEAR * 4 / 5,
            };
            let clear = rng.usize(smallest..=LARGEST_CLEAR);
            let key = (rng.u8(..12) == 0).then(|| self.lock());
            memory.resize(clear).expect("a resize");
            outcome.resizes += 1;
            match (key, rng.u8(..24)) {
                (Some(key), _) => {
                    memory.unlock(&key).expect("an unlock");
                    outcome.locks += 1;
                }
                (None, 0) => {
                    memory.rekey().expect("a rekey");
                    outcome.rekeys += 1;
                }
                (None, 1) => memory.seal().expect("a seal"),
                _ => {}
            }
            for _ in 0..3 {
                sleep(Duration::from_millis(100));
                let frames = memory.count_frames().expect("the kernel's count");
                assert!(frames <= clear, "{frames} frames in a Clear of {clear}");
                let stats = memory.stats();
                assert!(stats.pages == clear && stats.peak <= clear, "{stats:?}");
            }
        }
        outcome
    }

    fn lock(&self) -> Vec<u8> {
        let key = LockKey::generate().expect("a key");
        let bytes = key.expose().to_vec();
        self.memory.lock(key, &[]).expect("a lock");
        bytes
    }
}

fn once_unlocked<T>(access: impl Fn() -> Result<T, AccessError>) -> T {
    loop {
        match access() {
            Err(AccessError::Locked) => sleep(Duration::from_millis(1)),
            result => return result.expect("a transfer"),
        }
    }
}
