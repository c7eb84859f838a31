//! The functions of `include/cryptvmm.h`.

mod sys;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;

use parking_lot::Mutex;
use process::{Bytes, Heap, HeapError};

const DEFAULT: (usize, usize) = (64 << 20, 128);

struct State {
    process: u32,
    heap: Heap,
    /// By address.
    live: Mutex<HashMap<usize, Bytes>>,
}

/// No lock guards it, since a child of `fork` could inherit that held.
static STATE: sys::Leaked<State> = sys::Leaked::new();

thread_local! {
    static ERROR: RefCell<CString> = RefCell::default();
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("the encrypted heap exists already")]
    Exists,
    #[error(transparent)]
    Heap(#[from] HeapError),
}

impl Failure {
    fn report<T>(self, result: T) -> T {
        let text = CString::new(self.to_string()).unwrap_or_default();
        // It is gone only while the thread ends.
        let _ = ERROR.try_with(|error| error.replace(text));
        nix::errno::Errno::set_raw(match self {
            Self::Exists | Self::Heap(HeapError::Seal(_)) => libc::EBUSY,
            Self::Heap(_) => libc::ENOMEM,
        });
        result
    }
}

fn ours(state: Option<&'static State>) -> Option<&'static State> {
    state.filter(|state| state.process == std::process::id())
}

/// Returns this process's heap, and whether this call made it.
fn state((capacity, clear_pages): (usize, usize)) -> Result<(&'static State, bool), Failure> {
    loop {
        let before = STATE.get();
        if let Some(state) = ours(before) {
            return Ok((state, false));
        }
        let new = State {
            process: std::process::id(),
            heap: Heap::new(capacity, clear_pages)?,
            live: Mutex::default(),
        };
        if let Some(state) = STATE.replace(before, new) {
            return Ok((state, true));
        }
    }
}

fn lend(state: &State, bytes: Bytes) -> *mut c_void {
    let start = bytes.start();
    state.live.lock().insert(start.addr(), bytes);
    start.cast()
}

fn take_back(pointer: *mut c_void) -> (&'static State, Bytes) {
    let find = |state: &'static State| Some((state, state.live.lock().remove(&pointer.addr())?));
    ours(STATE.get()).and_then(find).unwrap_or_else(|| {
        eprintln!("cryptvmm: {pointer:p} is not an allocation of this process's encrypted heap");
        std::process::abort()
    })
}

fn init(capacity: usize, clear_pages: usize) -> c_int {
    match state((capacity, clear_pages)) {
        Ok((_, true)) => 0,
        Ok(_) => Failure::Exists.report(-1),
        Err(failure) => failure.report(-1),
    }
}

fn malloc(size: usize) -> *mut c_void {
    (state(DEFAULT).and_then(|(state, _)| Ok(lend(state, state.heap.bytes(size)?))))
        .unwrap_or_else(|failure| failure.report(null_mut()))
}

fn calloc(count: usize, size: usize) -> *mut c_void {
    malloc(count.saturating_mul(size))
}

fn realloc(pointer: *mut c_void, size: usize) -> *mut c_void {
    if pointer.is_null() {
        return malloc(size);
    } else if size == 0 {
        free(pointer);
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

fn free(pointer: *mut c_void) {
    if !pointer.is_null() {
        take_back(pointer);
    }
}

fn seal() -> c_int {
    let result = ours(STATE.get()).map_or(Ok(()), |state| state.heap.seal());
    result.map_or_else(|error| Failure::from(error).report(-1), |()| 0)
}

fn error() -> *const c_char {
    (ERROR.try_with(|error| error.borrow().as_ptr())).unwrap_or(c"".as_ptr())
}

/// It runs after the program's own exit handlers and destructors.
extern "C" fn wipe() {
    if let Some(state) = ours(STATE.get()) {
        // One may have its buffer in the heap.
        sys::flush_streams();
        if let Err(error) = state.heap.wipe() {
            // With stderr gone there is nobody left to tell.
            let _ = writeln!(std::io::stderr(), "cryptvmm: {error}");
        }
    }
}

sys::export! {
    at exit: wipe;
    cryptvmm_init(capacity: usize, clear_pages: usize) -> c_int = init;
    cryptvmm_malloc(size: usize) -> *mut c_void = malloc;
    cryptvmm_calloc(count: usize, size: usize) -> *mut c_void = calloc;
    cryptvmm_realloc(pointer: *mut c_void, size: usize) -> *mut c_void = realloc;
    cryptvmm_free(pointer: *mut c_void) -> () = free;
    cryptvmm_seal() -> c_int = seal;
    cryptvmm_error() -> *const c_char = error;
}
