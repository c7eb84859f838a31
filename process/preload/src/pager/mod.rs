//! The second copy of the library: the pager's thread, and its way through `fork`.
//!
//! libc does not know of this thread. `pthread_create` would touch the program's heap, and in a
//! new child it would wait for locks that `fork` holds.

mod last_thread;
mod link;
pub mod report;
mod requests;
mod root;
pub mod sandbox;
mod thread;
mod wiper;
pub mod zone;

use std::convert::Infallible;
use std::ffi::{c_int, c_void};
use std::os::fd::AsFd;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst};
use std::time::Instant;

use memory_backend::space::{Program, Space, Wake};
use memory_backend::{Fatal, Thrashing};
use process::launch::link::{Answer, Message, Task};
use process::launch::{LinkAddress, Settings};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::mailbox::{FORKED, FORKING, Mailbox, NOT_FORKED, Request};
use crate::message::Line;
use crate::sys::{self, word};
use last_thread::Watch;
use link::{IS_HELD, Link};
use report::die;
pub use thread::Layout;
use thread::Place;

/// More descriptors than a pager has.
const DESCRIPTORS: u64 = 32;

/// What the first copy tells the second.
#[derive(Clone)]
pub struct Start {
    pub layout: Layout,
    pub clear_pages: usize,
    pub settings: Settings,
    pub link: Option<LinkAddress>,
}

pub type Entry = unsafe extern "C" fn(&Start) -> *const Mailbox;

struct Shared {
    mailbox: Mailbox,
    place: Place,
    start: Start,
}

static SHARED: OnceLock<Shared> = OnceLock::new();
/// On the heap, where a child of `fork` and the wiper find it.
static SPACE: AtomicPtr<Space> = AtomicPtr::new(null_mut());
/// Becomes 1 once a new pager serves.
static IS_READY: AtomicU32 = AtomicU32::new(0);

fn shared() -> &'static Shared {
    SHARED.get().expect("it is set at the start")
}

/// Starts the pager.
///
/// # Safety
/// Call it once, in the second copy, from the process's only thread.
pub unsafe extern "C" fn start(start: &Start) -> *const Mailbox {
    // SAFETY: the layout is this process's.
    let place = unsafe { Place::new(start.layout) };
    let place = place.unwrap_or_else(|error| die(format_args!("cannot map the pager: {error}")));
    let shared = SHARED.get_or_init(|| Shared {
        mailbox: Mailbox::new(fork, place.fork_stack()),
        place,
        // Into this namespace's heap.
        start: start.clone(),
    });
    let _turn = shared.mailbox.turn();
    spawn();
    &shared.mailbox
}

/// Runs on the program's only thread, with signals blocked, and touches no paged memory.
fn spawn() {
    IS_READY.store(0, SeqCst);
    report::reset();
    let limit = getrlimit(Resource::Nofile);
    let is_tight = limit.current.is_some_and(|soft| soft < DESCRIPTORS);
    if is_tight {
        let current = limit.maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    // SAFETY: there is no pager in this process yet.
    if !unsafe { shared().place.spawn(main) } {
        die("cannot start the pager's thread: RLIMIT_NPROC or a seccomp filter may forbid it");
    }
    while IS_READY.load(SeqCst) == 0 {
        sys::wait(&IS_READY, 0);
    }
    if is_tight {
        let _ = setrlimit(Resource::Nofile, limit);
    }
}

/// See [`Mailbox::fork`]. It touches no paged memory: the parent's pager stands still, and the
/// child has none yet.
extern "C" fn fork() -> isize {
    let mailbox = &shared().mailbox;
    mailbox.fork_outcome.store(FORKING, SeqCst);
    // SAFETY: the caller has a turn.
    let refusal = unsafe { mailbox.send(Request::Fork) };
    if let Some(refusal @ ..0) = refusal {
        return refusal;
    }
    root::borrow();
    // SAFETY: this is `fork`.
    let result = unsafe { sys::call(libc::SYS_clone, [word(libc::SIGCHLD)]) };
    if result == 0 {
        spawn();
    } else {
        (mailbox.fork_outcome).store(if result > 0 { FORKED } else { NOT_FORKED }, SeqCst);
        sys::wake(&mailbox.fork_outcome);
    }
    root::give_back();
    result
}

extern "C" fn main(_: *mut c_void) -> c_int {
    // Unwinding would read the loader's tables, which are paged.
    std::panic::set_hook(Box::new(|_| die(Fatal::Panic)));
    let Err(fatal) = set_up().and_then(|(link, watch)| serve(link, &watch));
    die(fatal)
}

/// The thread has its own table of descriptors, so the program cannot close the userfaultfd.
fn set_up() -> Result<(Option<Link>, Watch), Fatal> {
    let Shared {
        mailbox,
        place,
        start,
    } = shared();
    report::close_inherited(root::borrowed());
    place.settle_in();
    // SAFETY: the hooks pass on only what the program asks for, and `start` spares this namespace.
    // In a child, the thread that had the space is gone.
    let space = unsafe {
        match SPACE.load(SeqCst).as_mut() {
            Some(inherited) => {
                root::inherit().unwrap_or_else(|cause| {
                    inherited.abandon();
                    die(format_args!("cannot protect a child of fork: {cause}"))
                });
                inherited.take_over().inspect_err(explain_for_a_child)?;
            }
            None => {
                root::prepare(&start.settings)?;
                let mut space = Box::new(Space::new(Program::new(), start.clear_pages)?);
                space.protect(start.settings.protection.clone())?;
                SPACE.store(Box::into_raw(space), SeqCst);
            }
        }
        &*SPACE.load(SeqCst)
    };
    mailbox.request_page.store(space.request_page(), SeqCst);
    mailbox.owner.store(sys::process_id(), SeqCst);
    let connect = |address| Link::connect(address, start.settings.can_lock);
    let (link, watch) = (start.link.as_ref().and_then(connect), Watch::new());
    report::open(&start.settings);

    let failed = |action| move |cause| Fatal::System { action, cause };
    let is_confined = sandbox::prepare().map_err(failed("make its sandbox"))?;
    let wipers_vanish = wiper::start(place).map_err(failed("start the wiper"))?;
    sandbox::enter().map_err(failed("enter its sandbox"))?;
    mailbox.is_confined.store(is_confined, SeqCst);
    mailbox.wipers_vanish.store(wipers_vanish, SeqCst);
    if !IS_HELD.load(SeqCst) {
        let_the_program_go_on();
    }
    Ok((link, watch))
}

fn let_the_program_go_on() {
    IS_HELD.store(false, SeqCst);
    IS_READY.store(1, SeqCst);
    sys::wake(&IS_READY);
}

/// The parent had what the child lacks, so the program has given it up.
fn explain_for_a_child(fatal: &Fatal) {
    let limit = getrlimit(Resource::Nofile).current;
    if let Some(limit @ ..DESCRIPTORS) = limit {
        die(format_args!(
            "cannot protect a child of fork, with RLIMIT_NOFILE at {limit}: {fatal}"
        ));
    } else if let Fatal::Setup(memory_backend::SetupError::Userfaultfd(_)) = fatal {
        die(format_args!(
            "cannot protect a child of fork: {fatal}. The program has changed its user, its root or \
             its seccomp filter: leave it access to userfaultfd"
        ));
    }
}

/// It warns once. A process that is watched for advice has been made to thrash.
fn warn_if_thrashing(thrashing: &mut Option<Thrashing>, space: &Space) {
    let Some(record) = thrashing else { return };
    let stats = space.stats();
    if space.is_watching() {
        *record = Thrashing::default();
    } else if let Some(rate) = record.observe(stats, Instant::now()) {
        *thrashing = None;
        report::warn(format_args!(
            "it is thrashing: {rate:.0} faults a second, in a Clear of {} pages. With --api-sock \
             PATH, `cryptvmm advise --api-sock PATH` shows what size it needs.",
            stats.pages
        ));
    }
}

fn serve(mut link: Option<Link>, watch: &Watch) -> Result<Infallible, Fatal> {
    let mailbox = &shared().mailbox;
    // Borrowed anew for each step, so that all of it is in memory when another thread forks.
    // SAFETY: only this thread uses the space while it lives, and no borrow outlives a statement.
    let space = || unsafe { &mut *SPACE.load(SeqCst) };
    let mut thrashing = Some(Thrashing::default());
    loop {
        match space().serve_until(link.as_ref().map(Link::as_fd))? {
            Wake::Request => {
                let mut is_forking = false;
                let answer = |request| {
                    let answer = requests::carry_out(space(), request).unwrap_or_else(|f| die(f));
                    is_forking = matches!((request, answer), (Request::Fork, Some(0)));
                    answer
                };
                // SAFETY: a thread waits at the request page.
                unsafe { mailbox.answer(answer) };
                space().answer_request()?;
                if is_forking {
                    while mailbox.fork_outcome.load(SeqCst) == FORKING {
                        sys::wait(&mailbox.fork_outcome, FORKING);
                    }
                    space().end_fork(mailbox.fork_outcome.load(SeqCst) == FORKED);
                }
            }
            Wake::Readable => match link.as_ref().and_then(|link| Some((link, link.receive()?))) {
                Some((link, (serial, Task::Wipe))) => {
                    space().wipe();
                    link.send(&Message::Answer(serial, Ok(Answer::Done)));
                    requests::end(space(), 1);
                }
                Some((link, (serial, task))) => {
                    link.send(&Message::Answer(serial, requests::obey(space(), task)?));
                }
                None if space().is_locked() || IS_HELD.load(SeqCst) => {
                    die("the API's server has ended, so nothing can unlock it")
                }
                None => {
                    if shared().start.settings.can_lock {
                        report::tell(
                            &Line::error("the API's server has ended, so it cannot be locked"),
                            false,
                        );
                    }
                    link = None;
                }
            },
            _ => {
                warn_if_thrashing(&mut thrashing, space());
                report::pass_on();
                if let Some(status) = watch.outcome() {
                    requests::exit(space(), status);
                }
            }
        }
    }
}
