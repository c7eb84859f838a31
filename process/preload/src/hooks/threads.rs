//! The end of a thread. The kernel then clears a word in its control block, which `pthread_join`
//! waits for, and it does not wait for a pager. So that page is kept in Clear for the last moments.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::time::Duration;

use super::context;
use crate::mailbox::Request;
use crate::sys::{self, address, word};

/// `pthread_exit` unwinds through it. One for `thrd_create` returns its `int` in the same register.
type Routine = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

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
    if let Some(&key) = KEY.get() {
        // SAFETY: the key is valid. Any value but null has its destructor run.
        unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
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

unsafe extern "C" fn at_the_end(_: *mut c_void) {
    while context()
        .mailbox
        .ask(Request::Keep(id_word(), Some(sys::thread_id())))
        != Some(0)
    {
        std::thread::sleep(Duration::from_millis(1));
    }
}

unsafe extern "C-unwind" fn begin(start: *mut c_void) -> *mut c_void {
    // SAFETY: `wrapped` made the box. It is gone before the routine can unwind.
    let (routine, argument) = *unsafe { Box::from_raw(start.cast::<(Routine, *mut c_void)>()) };
    watch_this_thread();
    // SAFETY: the program vouches for these.
    unsafe { routine(argument) }
}

/// Calls `create` with the argument for [`begin`].
fn wrapped(start: (Routine, *mut c_void), create: impl FnOnce(*mut c_void) -> c_int) -> c_int {
    let start = Box::into_raw(Box::new(start));
    let result = create(start.cast());
    if result != 0 {
        // SAFETY: there is no thread to free it.
        drop(unsafe { Box::from_raw(start) });
    }
    result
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
}

#[unsafe(no_mangle)]
unsafe extern "C" fn thrd_create(thread: usize, routine: Routine, argument: *mut c_void) -> c_int {
    type Create = unsafe extern "C" fn(usize, Routine, *mut c_void) -> c_int;
    wrapped((routine, argument), |start| {
        // SAFETY: that is its type, and the program vouches for the rest.
        unsafe { std::mem::transmute::<usize, Create>(next()[1])(thread, begin, start) }
    })
}
