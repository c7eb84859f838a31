//! Locks, atomics and waits that hand control to shuttle's scheduler, on a thread that runs a model.
//! On any other thread they are ordinary.
//!
//! A model has no clock: a timeout ends after a random number of turns.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{self, Ordering};
use std::time::Duration;

use shuttle::rand::{Rng, thread_rng};

/// In a model, a timeout longer than this never ends.
const ENDLESS: Duration = Duration::from_secs(5);

thread_local! {
    static IN_MODEL: Cell<bool> = const { Cell::new(false) };
}

/// From now on this thread, which all the threads of a model share, is for models alone.
pub(crate) fn enter_model() {
    IN_MODEL.set(true);
}

/// Any other thread may run here. Now and then this one is kept off its core for long.
pub(crate) fn switch() {
    if IN_MODEL.get() && !std::thread::panicking() {
        shuttle::thread::sleep(Duration::ZERO);
        if thread_rng().gen_ratio(1, 100) {
            (0..thread_rng().gen_range(0..300)).for_each(|_| shuttle::thread::yield_now());
        }
    }
}

pub(crate) fn sleep(time: Duration) {
    match IN_MODEL.get() {
        true => shuttle::thread::yield_now(),
        false => std::thread::sleep(time),
    }
}

pub(crate) fn wait_until(patience: Duration, mut done: impl FnMut() -> bool) -> bool {
    if !IN_MODEL.get() {
        return crate::sys::wait_until(patience, done);
    }
    while !done() {
        if patience.is_zero() || has_passed(patience) {
            return false;
        }
        shuttle::thread::yield_now();
    }
    true
}

fn has_passed(timeout: Duration) -> bool {
    timeout <= ENDLESS && (!IN_MODEL.get() || thread_rng().gen_ratio(1, 4))
}

pub(crate) struct Mutex<T> {
    data: parking_lot::Mutex<T>,
    /// Taken first, so that in a model nobody ever waits for `data`.
    turn: Option<shuttle::sync::Mutex<()>>,
}

pub(crate) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    data: Option<parking_lot::MutexGuard<'a, T>>,
    turn: Option<shuttle::sync::MutexGuard<'a, ()>>,
}

impl<T> Mutex<T> {
    pub(crate) fn new(data: T) -> Self {
        Self {
            data: data.into(),
            turn: IN_MODEL.get().then(Default::default),
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard {
            mutex: self,
            turn: self.turn.as_ref().map(|turn| turn.lock().unwrap()),
            data: Some(self.data.lock()),
        }
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let turn = self.turn.as_ref().map(shuttle::sync::Mutex::try_lock);
        Some(MutexGuard {
            mutex: self,
            turn: turn.transpose().ok()?,
            data: Some(self.data.try_lock()?),
        })
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> MutexGuard<'_, T> {
    fn let_others_run(&mut self) {
        self.data = None;
        self.turn = None;
        sleep(Duration::from_millis(1));
        *self = self.mutex.lock();
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.data.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.data.as_mut().unwrap()
    }
}

pub(crate) struct Condvar(Option<shuttle::sync::Condvar>);

pub(crate) struct Waited(bool);

impl Waited {
    pub(crate) fn timed_out(&self) -> bool {
        self.0
    }
}

impl Default for Condvar {
    fn default() -> Self {
        Self(IN_MODEL.get().then(Default::default))
    }
}

impl Condvar {
    pub(crate) fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        let Some(condvar) = &self.0 else {
            return guard.let_others_run();
        };
        guard.data = None;
        guard.turn = guard.turn.take().map(|turn| condvar.wait(turn).unwrap());
        guard.data = Some(guard.mutex.data.lock());
    }

    pub(crate) fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, timeout: Duration) -> Waited {
        guard.let_others_run();
        Waited(has_passed(timeout))
    }

    pub(crate) fn wait_while<T>(&self, guard: &mut MutexGuard<'_, T>, go_on: fn(&mut T) -> bool) {
        while go_on(guard) {
            self.wait(guard);
        }
    }

    pub(crate) fn wait_while_for<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        go_on: fn(&mut T) -> bool,
        timeout: Duration,
    ) {
        while go_on(guard) && !self.wait_for(guard, timeout).timed_out() {}
    }

    pub(crate) fn notify_one(&self) {
        self.0.iter().for_each(shuttle::sync::Condvar::notify_one);
    }

    pub(crate) fn notify_all(&self) {
        self.0.iter().for_each(shuttle::sync::Condvar::notify_all);
    }
}

/// An atomic with a [`switch`] before each operation.
macro_rules! atomic {
    ($name:ident, $value:ty, $($method:ident($($argument:ident)?) -> $result:ty),*) => {
        #[derive(Default)]
        pub(crate) struct $name(atomic::$name);

        impl From<$value> for $name {
            fn from(value: $value) -> Self {
                Self(value.into())
            }
        }

        impl $name {$(
            pub(crate) fn $method(&self, $($argument: $value,)? order: Ordering) -> $result {
                switch();
                self.0.$method($($argument,)? order)
            }
        )*}
    };
}

atomic!(AtomicBool, bool, load() -> bool, store(value) -> ());
atomic!(AtomicU8, u8, swap(value) -> u8, fetch_or(bits) -> u8);
atomic!(AtomicUsize, usize, load() -> usize, fetch_add(more) -> usize, fetch_sub(less) -> usize);
