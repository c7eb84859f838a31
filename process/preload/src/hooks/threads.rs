//! The end of a thread. The kernel then clears a word in its control block, which `pthread_join`
//! waits for, and it does not wait for a pager. So that page is kept in Clear for the last moments.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use super::context::{ask, complain, context, exit};
use crate::mailbox::Request;
use crate::sys::{self, room};

/// How often libc runs a destructor whose key is set again (`PTHREAD_DESTRUCTOR_ITERATIONS`).
const ROUNDS: usize = 4;
/// How many milliseconds, at least, the first thread in line waits for room.
const PATIENCE: usize = 30_000;

/// The address of the word that the kernel clears, and the calling thread's id.
fn word_and_id() -> (usize, usize) {
    let id = sys::call(libc::SYS_gettid, []).cast_unsigned();
    (context().glibc.id_word(), id)
}

/// Only so many pages can be kept, and the program's own destructors may wait for other threads.
/// So a thread waits for room only in the last round, when those are over.
pub fn at_the_end(round: usize) {
    room::release(context().mailbox);
    let (word, id) = word_and_id();
    if round >= ROUNDS {
        keep_the_id_word();
    } else if ask(Request::KeepEarly(word, id)) != Some(0) {
        sys::threads::call_at_the_end(round + 1);
    }
}

fn keep_the_id_word() {
    let (word, id) = word_and_id();
    let is_kept = || ask(Request::Keep(word, Some(id))) == Some(0);
    let has_room = one_at_a_time(|| {
        (0..PATIENCE).any(|waits| {
            if waits > 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
            is_kept()
        })
    });
    if !has_room {
        complain("too many threads wait in their last destructors: use a larger Clear");
        exit(1);
    }
}

/// If every thread that waits for room kept asking, those that have it would hardly get to end.
fn one_at_a_time<T>(work: impl FnOnce() -> T) -> T {
    /// The process of the thread whose turn it is. A child of `fork` may find its parent's.
    static TURN: AtomicU32 = AtomicU32::new(0);
    let process = sys::int(sys::process_id()).cast_unsigned();
    while TURN.swap(process, SeqCst) == process {
        sys::wait(&TURN, process);
    }
    let result = work();
    TURN.store(0, SeqCst);
    sys::wake(&TURN);
    result
}

/// Before the system call that ends only the calling thread.
pub fn before_raw_exit(status: c_int) {
    if context().glibc.is_single_threaded() {
        exit(status);
    }
    keep_the_id_word();
}
