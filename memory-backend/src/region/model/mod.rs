//! Checks the real engine under shuttle, which chooses the thread to run at every lock, atomic and
//! system call. Only the kernel is a stand-in.
//!
//! Two vCPUs, two devices and the evictor race an operator on a memory of a few pages. Each user
//! owns one byte of every page, so it knows what it must read. In half of the runs the pages start as public,
//! and their users often put back the byte that makes them so again.
//! `MODEL_RUNS` sets how many schedules
//! each test tries.
//!
//! `tests/model` plants bugs in a copy of the engine, to show that this check finds them.
//!
//! It samples schedules and proves nothing about the rest. It treats every atomic as sequentially
//! consistent, and has no pinned pages and no memfd.

mod kernel;
mod public;

use std::sync::Arc;

use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::thread::{spawn, yield_now};
use shuttle::{FailurePersistence, MaxSteps, Runner};

use super::clear::Clear;
use super::engine::Engine;
use super::gate::IfLocked;
use super::pool::Pool;
use super::scout::Tour;
use super::trace::Trace;
use crate::crypt::cipher::Crypt;
use crate::crypt::pages::PageTable;
use crate::memory::bounce::BounceReserve;
use crate::memory::{Backing, Sealed};
use crate::policy::budget::Budget;
use crate::sys::sync::checked::enter_model;
use crate::{AccessError, LockKey, MAX_BUFFER, Memory, PAGE_SIZE, Policy, Protection};
use kernel::Kernel;
use public::OWNED;

const VCPUS: usize = 2;
const USERS: usize = 4;

/// The sizes of one run.
#[derive(Clone, Copy)]
struct Shape {
    policy: Policy,
    pages: usize,
    frames: usize,
    batch: usize,
}

/// Every thread wants the same pages.
const CROWDED: Shape = Shape {
    policy: Policy::Fifo,
    pages: 4,
    frames: 3,
    batch: 1,
};
/// Pages come and go in runs.
const RUNS: Shape = Shape {
    policy: Policy::Adaptive,
    pages: 12,
    frames: 9,
    batch: 4,
};

struct Machine {
    engine: Engine,
    kernel: Arc<Kernel>,
    shape: Shape,
    has_public_pages: bool,
}

impl Memory for Machine {}

impl Sealed for Machine {
    fn backing(&self) -> &dyn Backing {
        &self.engine.accessor
    }
}

impl Machine {
    fn new(shape: Shape) -> Self {
        let kernel = Arc::new(Kernel::new(shape.pages, shape.frames + 1));
        let budget = Budget::tiny(shape.frames + 1, shape.batch);
        let pool = Pool::new(Box::new(Arc::clone(&kernel)), budget);
        let mut engine = Engine::new(
            Clear::new(PageTable::new(shape.pages, |_| 0), pool, shape.policy),
            Crypt::new(
                shape.pages,
                &Protection::with_root(crate::KeyRoot::Memory),
                None,
            )
            .unwrap(),
            BounceReserve::new().unwrap(),
            Trace::new(None),
            Box::new(|fatal| panic!("{fatal}")),
        );
        let has_public_pages = thread_rng().gen_bool(0.5);
        engine.accessor.has_public_pages = has_public_pages;
        let machine = Self {
            engine,
            kernel,
            shape,
            has_public_pages,
        };
        if has_public_pages {
            public::load(&machine, shape.pages);
            let source = Box::new(public::AllInUse(shape.pages));
            machine.engine.sampler.set_source(Some(source));
        }
        machine
    }

    /// Goes through the pages in rising order. Returns what its bytes must hold, unless a wipe
    /// stops it.
    fn work(&self, user: usize) -> Result<Vec<u8>, AccessError> {
        let (pages, first) = (self.shape.pages, thread_rng().gen_range(0..4));
        let mut model = vec![0; pages];
        let turns = if user < VCPUS { pages + 2 } else { 5 };
        for (page, value) in (first..).map(|page| page % pages).zip(1..).take(turns) {
            let offset = page * PAGE_SIZE + OWNED + user;
            let puts_back = self.has_public_pages && thread_rng().gen_ratio(3, 4);
            let value = if puts_back { 0 } else { value };
            let found = match user < VCPUS {
                true => self.touch(offset, value)?,
                false => self.transfer(offset, value)?,
            };
            assert_eq!(found, model[page], "a write is lost");
            model[page] = value;
        }
        Ok(model)
    }

    /// As a vCPU, whose thread also plays its pager.
    fn touch(&self, offset: usize, value: u8) -> Result<u8, AccessError> {
        loop {
            match self.kernel.swap(offset, value) {
                Ok(found) => return Ok(found),
                Err(address) => self.engine.pager.answer(address)?,
            }
        }
    }

    /// As a device with a slow disk. Two large buffers do not fit in the reserve at once.
    fn transfer(&self, offset: usize, value: u8) -> Result<u8, AccessError> {
        let len = [1, 1, 1, MAX_BUFFER][thread_rng().gen_range(0..4)];
        let wait_for_the_disk = || (0..thread_rng().gen_range(0..20)).for_each(|_| yield_now());
        let found = once_unlocked(|| {
            let mut buffer = self.buffer(len)?;
            buffer.load(0..1, offset)?;
            wait_for_the_disk();
            let found = buffer[0];
            buffer.check().map(|()| found)
        })?;
        once_unlocked(|| {
            let mut buffer = self.buffer(len)?;
            wait_for_the_disk();
            buffer[0] = value;
            buffer.store(0..1, offset)
        })?;
        Ok(found)
    }

    fn resize(&self) {
        let Shape { frames, batch, .. } = self.shape;
        let resize = |frames| self.engine.resizer.adopt(Budget::tiny(frames, batch));
        if resize(frames).is_ok() {
            self.kernel.set_bound(frames);
        }
        pause();
        self.kernel.set_bound(frames + 1);
        let _unless_wiped = resize(frames + 1);
    }

    fn sample_and_scout(&self) {
        let engine = &self.engine;
        let _unless_wiped = engine
            .steps
            .run(IfLocked::Fail, |it| engine.sampler.sample(it, 0));
        let _unless_wiped = engine.keeper.scout.take_a_turn(&mut Tour::default());
    }

    fn seal_and_rekey(&self) {
        let _unless_wiped = self.engine.evictor.evict_all();
        let _unless_wiped = self.engine.rekeyer.rekey_all();
    }

    fn lock_and_unlock(&self) {
        let (key, engine) = (LockKey::generate().unwrap(), &self.engine);
        let bytes = key.expose().to_vec();
        if engine.locker.lock(key, &[]).is_ok() {
            pause();
            self.assert_nothing_is_left();
            let unlocked = engine.locker.unlock(&bytes);
            assert!(unlocked.is_ok() || engine.steps.gate.is_shut());
        }
    }

    fn assert_nothing_is_left(&self) {
        assert!(
            !self.kernel.holds_plaintext(public::is_of_a_file),
            "plaintext is left"
        );
        let keys = self.engine.crypt.keys.stored();
        assert!(keys.iter().all(|&byte| byte == 0), "a key is left");
    }
}

fn once_unlocked<T>(access: impl Fn() -> Result<T, AccessError>) -> Result<T, AccessError> {
    loop {
        match access() {
            Err(AccessError::Locked) => yield_now(),
            outcome => return outcome,
        }
    }
}

fn pause() {
    (0..thread_rng().gen_range(0..150)).for_each(|_| yield_now());
}

/// One run. A wipe, if it `is_wiped_early`, may come at any moment and give up waiting at any other.
fn race(is_wiped_early: bool) {
    let shape = [CROWDED, CROWDED, RUNS][thread_rng().gen_range(0..3)];
    let machine = Arc::new(Machine::new(shape));
    let start = |work: fn(&Machine)| {
        let machine = Arc::clone(&machine);
        spawn(move || work(&machine))
    };
    let evictor = start(|machine| machine.engine.evictor.run());
    let operator = start(|machine| {
        let lock = Machine::lock_and_unlock;
        let actions = [
            Machine::resize,
            Machine::seal_and_rekey,
            Machine::sample_and_scout,
            lock,
            lock,
        ];
        for _ in 0..4 {
            pause();
            actions[thread_rng().gen_range(0..actions.len())](machine);
        }
    });
    let users: [_; USERS] = std::array::from_fn(|user| {
        let machine = Arc::clone(&machine);
        spawn(move || machine.work(user))
    });

    let engine = &machine.engine;
    if is_wiped_early {
        (0..4).for_each(|_| pause());
        if engine.steps.wiper.wipe() {
            machine.assert_nothing_is_left();
        }
    }
    operator.join().unwrap();
    let models = users.map(|user| user.join().unwrap());
    if !is_wiped_early {
        for page in 0..shape.pages {
            let mut found = [0; USERS];
            machine.read(page * PAGE_SIZE + OWNED, &mut found).unwrap();
            let expected = models.each_ref().map(|model| model.as_ref().unwrap()[page]);
            assert_eq!(found, expected, "a write is lost");
        }
        engine.steps.wiper.wipe();
    }
    evictor.join().unwrap();
    machine.assert_nothing_is_left();
    assert!(!engine.locker.keeps_anything(), "a lock outlives the wipe");
    assert_eq!(engine.stats().resident, 0);
}

/// Tries `runs` schedules: half at random, and half with a few long delays (PCT).
pub(crate) fn check(runs: usize, is_wiped_early: bool) {
    let mut config = shuttle::Config::new();
    config.stack_size = 512 << 10;
    config.max_steps = MaxSteps::FailAfter(2_000_000);
    config.failure_persistence = FailurePersistence::None;
    let run = move || {
        enter_model();
        let random = RandomScheduler::new_from_seed(1, runs / 2);
        Runner::new(random, config.clone()).run(move || race(is_wiped_early));
        let delays = PctScheduler::new_from_seed(1, 5, runs / 2);
        Runner::new(delays, config).run(move || race(is_wiped_early));
    };
    std::thread::spawn(run).join().unwrap();
}

fn runs() -> usize {
    std::env::var("MODEL_RUNS").map_or(200, |runs| runs.parse().unwrap())
}

#[test]
fn no_schedule_loses_a_write_passes_the_bound_or_leaves_anything_in_a_lock() {
    check(runs(), false);
}

#[test]
fn no_schedule_leaves_anything_after_a_wipe_however_impatient() {
    check(runs(), true);
}
