//! The second copy of the library: the pager's thread, and its way through `fork`.
//!
//! libc does not know of this thread. `pthread_create` would touch the program's heap, and in a
//! new child it would wait for locks that `fork` holds.

mod requests;
mod sandbox;
mod thread;
mod wiper;

use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, FromRawFd};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicIsize, AtomicPtr, AtomicU32, Ordering::SeqCst};

use memory_backend::Fatal;
use memory_backend::space::{Event, Space};
use process::launch::link;

use crate::mailbox::{FORKED, FORKING, Mailbox, NOT_FORKED, Request};
use crate::objects::Libc;
use crate::sys::{self, word};
use thread::{Layout, Place};

/// What the first copy tells the second.
pub struct Start {
    layout: Layout,
    clear_pages: usize,
}

impl Start {
    pub fn new(libc: Libc, clear_pages: usize) -> Result<Self, String> {
        let layout = Layout::of(libc)?;
        Ok(Self {
            layout,
            clear_pages,
        })
    }
}

pub type Entry = unsafe extern "C" fn(&Start, c_int) -> *const Mailbox;

struct Shared {
    mailbox: Mailbox,
    place: Place,
    clear_pages: usize,
}

static SHARED: OnceLock<Shared> = OnceLock::new();
/// On the heap, where a child of `fork` and the wiper find it.
static SPACE: AtomicPtr<Space> = AtomicPtr::new(null_mut());
/// Becomes 1 once a new pager serves.
static IS_READY: AtomicU32 = AtomicU32::new(0);
/// A pidfd of this process. The pager keeps none of the program's descriptors open, so it borrows
/// stderr through this when it has last words.
static PROCESS: AtomicIsize = AtomicIsize::new(-1);

fn shared() -> &'static Shared {
    SHARED.get().expect("it is set at the start")
}

/// Starts the pager, which takes a copy of the descriptor `link`.
///
/// # Safety
/// Call it once, in the second copy, from the process's only thread.
pub unsafe extern "C" fn start(start: &Start, link: c_int) -> *const Mailbox {
    // SAFETY: the layout is this process's.
    let place = unsafe { Place::new(start.layout) };
    let place = place.unwrap_or_else(|error| die(format_args!("cannot map the pager: {error}")));
    let shared = SHARED.get_or_init(|| Shared {
        mailbox: Mailbox::new(fork, place.fork_stack()),
        place,
        clear_pages: start.clear_pages,
    });
    let _turn = shared.mailbox.turn();
    shared.mailbox.link.store(link, SeqCst);
    spawn();
    &shared.mailbox
}

/// Runs on the program's thread, with signals blocked, and touches no paged memory.
fn spawn() {
    IS_READY.store(0, SeqCst);
    PROCESS.store(-1, SeqCst);
    // SAFETY: there is no pager in this process yet.
    if !unsafe { shared().place.spawn(main) } {
        die("cannot start the pager's thread: there may be too many processes");
    }
    while IS_READY.load(SeqCst) == 0 {
        sys::wait(&IS_READY, 0);
    }
}

/// See [`Mailbox::fork`]. It touches no paged memory: the parent's pager stands still, and the
/// child has none yet.
extern "C" fn fork() -> isize {
    let mailbox = &shared().mailbox;
    mailbox.fork_outcome.store(FORKING, SeqCst);
    // SAFETY: the caller has a turn.
    let refusal = unsafe { mailbox.ring(Request::Fork) };
    if let Some(refusal @ ..0) = refusal {
        return refusal;
    }
    // SAFETY: this is `fork`.
    let result = unsafe { sys::call(libc::SYS_clone, [word(libc::SIGCHLD)]) };
    if result == 0 {
        spawn();
    } else {
        (mailbox.fork_outcome).store(if result > 0 { FORKED } else { NOT_FORKED }, SeqCst);
        sys::wake(&mailbox.fork_outcome);
    }
    result
}

/// Ends the process. The wiper does the rest.
fn die(cause: impl Display) -> ! {
    let stderr = match PROCESS.load(SeqCst) {
        ..0 => 2,
        // SAFETY: the call takes only numbers.
        process => unsafe { sys::call(libc::SYS_pidfd_getfd, [process.cast_unsigned(), 2]) },
    };
    sys::complain(stderr.cast_unsigned(), format_args!("{cause}"));
    sys::exit(1)
}

extern "C" fn main(_: *mut c_void) -> c_int {
    // Unwinding would read the loader's tables, which are paged.
    std::panic::set_hook(Box::new(|_| die(Fatal::Panic)));
    let Err(fatal) = set_up().and_then(serve);
    die(fatal)
}

fn set_up() -> Result<Option<File>, Fatal> {
    let Shared {
        mailbox,
        place,
        clear_pages,
    } = shared();
    let link = keep_only(mailbox.link.load(SeqCst));
    // SAFETY: the call takes only numbers.
    PROCESS.store(
        unsafe { sys::call(libc::SYS_pidfd_open, [sys::process_id()]) },
        SeqCst,
    );
    place.settle_in();
    // SAFETY: the hooks pass on only what the program asks for, and `start` spares this namespace.
    // In a child, the thread that had the space is gone.
    let space = unsafe {
        match SPACE.load(SeqCst).as_mut() {
            Some(inherited) => inherited.take_over()?,
            None => SPACE.store(Box::into_raw(Box::new(Space::new(*clear_pages)?)), SeqCst),
        }
        &*SPACE.load(SeqCst)
    };
    mailbox.bell.store(space.bell(), SeqCst);
    mailbox.owner.store(sys::process_id(), SeqCst);
    let failed = |action| move |cause| Fatal::System { action, cause };
    sandbox::prepare().map_err(failed("make its sandbox"))?;
    wiper::start(place).map_err(failed("start the wiper"))?;
    sandbox::enter().map_err(failed("enter its sandbox"))?;
    let link = link.filter(|mut link| link.write_all(&[0]).is_ok());
    IS_READY.store(1, SeqCst);
    sys::wake(&IS_READY);
    Ok(link)
}

/// The thread has its own table of descriptors, so the program cannot close the userfaultfd.
fn keep_only(link: c_int) -> Option<File> {
    // SAFETY: nothing in this namespace owns any of them, in this table.
    unsafe {
        let link = (link >= 0 && libc::dup2(link, 0) == 0).then(|| File::from_raw_fd(0));
        sys::call(
            libc::SYS_close_range,
            [link.is_some().into(), u32::MAX as usize],
        );
        link
    }
}

fn serve(mut link: Option<File>) -> Result<std::convert::Infallible, Fatal> {
    let mailbox = &shared().mailbox;
    // Borrowed anew for each step, so that all of it is in memory when another thread forks.
    // SAFETY: only this thread uses the space while it lives, and no borrow outlives a statement.
    let space = || unsafe { &mut *SPACE.load(SeqCst) };
    loop {
        match space().serve(link.as_ref().map(File::as_fd))? {
            Event::Bell => {
                let mut is_forking = false;
                let answer = |request| {
                    let answer = requests::carry_out(space(), request).unwrap_or_else(|f| die(f));
                    is_forking = matches!((request, answer), (Request::Fork, Some(0)));
                    answer
                };
                // SAFETY: the bell has rung.
                unsafe { mailbox.answer(answer) };
                space().answer_bell()?;
                if is_forking {
                    while mailbox.fork_outcome.load(SeqCst) == FORKING {
                        sys::wait(&mailbox.fork_outcome, FORKING);
                    }
                    space().end_fork(mailbox.fork_outcome.load(SeqCst) == FORKED);
                }
            }
            Event::Readable => {
                let (mut bytes, mut socket) = ([0; link::BYTES], link.take());
                if let Some(mut socket) = socket.take_if(|s| s.read_exact(&mut bytes).is_ok()) {
                    let reply = requests::obey(space(), link::Request::from_bytes(&bytes))?;
                    // The socket never blocks. A reply that is lost is missed by the server.
                    let _ = socket.write(&reply.to_bytes());
                    link = Some(socket);
                }
            }
        }
    }
}
