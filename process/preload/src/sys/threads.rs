//! Has a function called at the end of every thread that the program starts.

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, without_provenance};
use std::sync::OnceLock;

use super::error::StartError;
use super::hidden;

/// `pthread_exit` unwinds through it. One for `thrd_create` returns its `int` in the same register.
type Routine = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

const THRD_NOMEM: c_int = 3;

static NEXT: OnceLock<[usize; 2]> = OnceLock::new();
static END: OnceLock<(libc::pthread_key_t, fn(usize))> = OnceLock::new();

/// The definitions that ours hide.
pub(super) fn next() -> [usize; 2] {
    *NEXT.get_or_init(|| [c"pthread_create", c"thrd_create"].map(hidden::find))
}

/// Makes `at_the_end` a thread-specific destructor. In each new thread it first gets the round 1.
pub fn prepare(at_the_end: fn(usize)) -> Result<(), StartError> {
    extern "C" fn destroy(round: *mut c_void) {
        END.get()
            .inspect(|(_, at_the_end)| at_the_end(round.addr()));
    }
    let mut key = 0;
    // SAFETY: `key` is valid for writing.
    if unsafe { libc::pthread_key_create(&mut key, Some(destroy)) } != 0 {
        return Err(StartError::ThreadKey);
    }
    END.get_or_init(|| (key, at_the_end));
    Ok(())
}

/// Has that called, or called again, for this thread.
pub fn call_at_the_end(round: usize) {
    if let Some(&(key, _)) = END.get() {
        // SAFETY: the key is valid. Any value but null has its destructor run.
        unsafe { libc::pthread_setspecific(key, without_provenance(round)) };
    }
}

unsafe extern "C-unwind" fn begin(start: *mut c_void) -> *mut c_void {
    // SAFETY: `wrapped` made the block. It is gone before the routine can unwind.
    // The program vouches for the routine and its argument.
    unsafe {
        let (routine, argument) = start.cast::<(Routine, *mut c_void)>().read();
        libc::free(start);
        call_at_the_end(1);
        routine(argument)
    }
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
