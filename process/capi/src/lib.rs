//! The functions of `include/cryptvmm.h`.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt::Display;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use parking_lot::Mutex;
use process::{Bytes, Heap, HeapError};

const DEFAULT: (usize, usize) = (64 << 20, 128);

struct State {
    process: u32,
    heap: Heap,
    /// By address.
    live: Mutex<HashMap<usize, Bytes>>,
}

/// Never freed. No lock guards it, since a child of `fork` could inherit that held.
static STATE: AtomicPtr<State> = AtomicPtr::new(null_mut());

thread_local! {
    static ERROR: RefCell<CString> = RefCell::default();
}

struct Failure(c_int, String);

impl From<HeapError> for Failure {
    fn from(error: HeapError) -> Self {
        let code = match error {
            HeapError::Seal(_) => libc::EBUSY,
            _ => libc::ENOMEM,
        };
        Self::new(code, error)
    }
}

impl Failure {
    fn new(code: c_int, cause: impl Display) -> Self {
        Self(code, cause.to_string())
    }

    fn report<T>(self, result: T) -> T {
        // It is gone only while the thread ends.
        let _ = ERROR.try_with(|error| error.replace(CString::new(self.1).unwrap_or_default()));
        // SAFETY: libc gives each thread a valid `errno`.
        unsafe { *libc::__errno_location() = self.0 };
        result
    }
}

fn ours(state: *mut State) -> Option<&'static State> {
    // SAFETY: it is null, or was leaked.
    unsafe { state.as_ref() }.filter(|state| state.process == std::process::id())
}

/// Returns this process's heap, and whether this call made it.
fn state((capacity, clear_pages): (usize, usize)) -> Result<(&'static State, bool), Failure> {
    loop {
        let before = STATE.load(SeqCst);
        if let Some(state) = ours(before) {
            return Ok((state, false));
        }
        let new = Box::into_raw(Box::new(State {
            process: std::process::id(),
            heap: Heap::new(capacity, clear_pages)?,
            live: Mutex::default(),
        }));
        if STATE.compare_exchange(before, new, SeqCst, SeqCst).is_ok() {
            // SAFETY: it is never freed now.
            return Ok((unsafe { &*new }, true));
        }
        // SAFETY: no other thread has seen it.
        drop(unsafe { Box::from_raw(new) });
    }
}

fn lend(state: &State, bytes: Bytes) -> *mut c_void {
    let start = bytes.start();
    state.live.lock().insert(start.addr(), bytes);
    start.cast()
}

fn take_back(pointer: *mut c_void) -> (&'static State, Bytes) {
    let find = |state: &'static State| Some((state, state.live.lock().remove(&pointer.addr())?));
    ours(STATE.load(SeqCst)).and_then(find).unwrap_or_else(|| {
        eprintln!("cryptvmm: {pointer:p} is not an allocation of this process's encrypted heap");
        std::process::abort()
    })
}

/// See the header.
#[unsafe(no_mangle)]
pub extern "C" fn cryptvmm_init(capacity: usize, clear_pages: usize) -> c_int {
    match state((capacity, clear_pages)) {
        Ok((_, true)) => 0,
        Ok(_) => Failure::new(libc::EBUSY, "the encrypted heap exists already").report(-1),
        Err(failure) => failure.report(-1),
    }
}

/// See the header.
#[unsafe(no_mangle)]
pub extern "C" fn cryptvmm_malloc(size: usize) -> *mut c_void {
    (state(DEFAULT).and_then(|(state, _)| Ok(lend(state, state.heap.bytes(size)?))))
        .unwrap_or_else(|failure| failure.report(null_mut()))
}

/// See the header.
#[unsafe(no_mangle)]
pub extern "C" fn cryptvmm_calloc(count: usize, size: usize) -> *mut c_void {
    cryptvmm_malloc(count.saturating_mul(size))
}

/// See the header.
#[unsafe(no_mangle)]
pub extern "C" fn cryptvmm_realloc(pointer: *mut c_void, size: usize) -> *mut c_void {
    if pointer.is_null() {
        return cryptvmm_malloc(size);
    } else if size == 0 {
        cryptvmm_free(pointer);
        return null_mut();
    }
    let (state, mut bytes) = take_back(pointer);
    let result = bytes.resize(size);
    let pointer = lend(state, bytes);
    result.map_or_else(
        |error| Failure::from(error).report(null_mut()),
        |()| pointer,
    )
}

/// See the header.
#[unsafe(no_mangle)]
pub extern "C" fn cryptvmm_free(pointer: *mut c_void) {
    if !pointer.is_null() {
        take_back(pointer);
    }
}

/// See the header.
#[unsafe(no_mangle)]
pub extern "C" fn cryptvmm_seal() -> c_int {
    let result = ours(STATE.load(SeqCst)).map_or(Ok(()), |state| state.heap.seal());
    result.map_or_else(|error| Failure::from(error).report(-1), |()| 0)
}

/// See the header.
#[unsafe(no_mangle)]
pub extern "C" fn cryptvmm_error() -> *const c_char {
    (ERROR.try_with(|error| error.borrow().as_ptr())).unwrap_or(c"".as_ptr())
}

/// It runs after the program's own exit handlers and destructors.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn wipe() {
        if let Some(state) = ours(STATE.load(SeqCst)) {
            // SAFETY: null means every stream. One may have its buffer in the heap.
            unsafe { libc::fflush(null_mut()) };
            state.heap.wipe();
        }
    }
    wipe
};
