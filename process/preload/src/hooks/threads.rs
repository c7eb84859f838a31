//! The end of a thread. The kernel then clears a word in its control block, which `pthread_join`
//! waits for, and it does not wait for a pager. So that page is kept in Clear for the last moments.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, without_provenance};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use super::{complain, context, environment, fork};
use crate::mailbox::Request;
use crate::sys::{self, address, word};

/// `pthread_exit` unwinds through it. One for `thrd_create` returns its `int` in the same register.
type Routine = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

/// How often libc runs a destructor whose key is set again (`PTHREAD_DESTRUCTOR_ITERATIONS`).
const ROUNDS: usize = 4;
/// How many milliseconds, at least, the first thread in line waits for room.
const PATIENCE: usize = 30_000;

const THRD_NOMEM: c_int = 3;

static NEXT: OnceLock<[usize; 2]> = OnceLock::new();
static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

/// The definitions that ours hide. A look-up waits for any `dlopen`, so it is made once, early.
fn next() -> [usize; 2] {
    // SAFETY: the names are valid.
    let find =
        |name: &CStr| unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }.expose_provenance();
    *NEXT.get_or_init(|| [c"pthread_create", c"thrd_create"].map(find))
}

pub fn prepare() -> Result<(), String> {
    next();
    let mut key = 0;
    // SAFETY: `key` is valid for writing.
    if unsafe { libc::pthread_key_create(&mut key, Some(at_the_end)) } != 0 {
        return Err("cannot create a thread-specific key".into());
    }
    KEY.get_or_init(|| key);
    Ok(())
}

pub fn watch_this_thread() {
    call_again_in(1);
}

fn call_again_in(round: usize) {
    if let Some(&key) = KEY.get() {
        // SAFETY: the key is valid. Any value but null has its destructor run.
        unsafe { libc::pthread_setspecific(key, without_provenance(round)) };
    }
}

/// The address of the word that the kernel clears.
pub fn id_word() -> usize {
    let mut id_word = sys::thread_pointer() + context().internals.id_offset;
    // SAFETY: it is valid for writing. A kernel that will not tell leaves the usual place.
    unsafe {
        sys::call(
            libc::SYS_prctl,
            [word(libc::PR_GET_TID_ADDRESS), address(&raw mut id_word)],
        )
    };
    id_word
}

/// Only so many pages can be kept, and the program's own destructors may wait for other threads.
/// So a thread waits for room only in the last round, when those are over.
unsafe extern "C" fn at_the_end(round: *mut c_void) {
    environment::release();
    let early = Request::KeepEarly(id_word(), sys::thread_id());
    if round.addr() >= ROUNDS {
        keep_the_id_word();
    } else if context().mailbox.ask(early) != Some(0) {
        call_again_in(round.addr() + 1);
    }
}

fn keep_the_id_word() {
    let request = Request::Keep(id_word(), Some(sys::thread_id()));
    let is_kept = || context().mailbox.ask(request) == Some(0);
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
        fork::exit(1);
    }
}

/// If every thread that waits for room kept asking, those that have it would hardly get to end.
fn one_at_a_time<T>(work: impl FnOnce() -> T) -> T {
    /// The process of the thread whose turn it is. A child of `fork` may find its parent's.
    static TURN: AtomicU32 = AtomicU32::new(0);
    let process = sys::int(sys::process_id().cast_signed()).cast_unsigned();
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
    if context().is_single_threaded() {
        fork::exit(status);
    }
    keep_the_id_word();
}

unsafe extern "C-unwind" fn begin(start: *mut c_void) -> *mut c_void {
    // SAFETY: `wrapped` made the block. It is gone before the routine can unwind.
    let (routine, argument) = unsafe {
        let parts = start.cast::<(Routine, *mut c_void)>().read();
        libc::free(start);
        parts
    };
    watch_this_thread();
    // SAFETY: the program vouches for these.
    unsafe { routine(argument) }
}

/// Calls `create` with the argument for [`begin`], unless there is no memory for that.
fn wrapped(
    parts: (Routine, *mut c_void),
    create: impl FnOnce(*mut c_void) -> c_int,
) -> Option<c_int> {
    // SAFETY: the block has room, and is freed here only if there is no thread to free it.
    unsafe {
        let start = NonNull::new(libc::malloc(size_of_val(&parts)))?;
        start.cast().write(parts);
        let result = create(start.as_ptr());
        if result != 0 {
            libc::free(start.as_ptr());
        }
        Some(result)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: usize,
    attributes: usize,
    routine: Routine,
    argument: *mut c_void,
) -> c_int {
    type Create = unsafe extern "C" fn(usize, usize, Routine, *mut c_void) -> c_int;
    wrapped((routine, argument), |start| {
        // SAFETY: that is its type, and the program vouches for the rest.
        unsafe { std::mem::transmute::<usize, Create>(next()[0])(thread, attributes, begin, start) }
    })
    .unwrap_or(libc::EAGAIN)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn thrd_create(thread: usize, routine: Routine, argument: *mut c_void) -> c_int {
    type Create = unsafe extern "C" fn(usize, Routine, *mut c_void) -> c_int;
    wrapped((routine, argument), |start| {
        // SAFETY: that is its type, and the program vouches for the rest.
        unsafe { std::mem::transmute::<usize, Create>(next()[1])(thread, begin, start) }
    })
    .unwrap_or(THRD_NOMEM)
}
