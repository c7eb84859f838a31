//! The second copy of the library: the pager's thread, and its way through `fork`.

mod last_thread;
mod link;
mod report;
mod requests;
mod root;
pub mod sandbox;
mod state;

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use memory_backend::space::{Space, Wake};
use memory_backend::{Fatal, Thrashing};
use process::launch::link::{Answer, Message, Task};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::mailbox::{FORKED, FORKING, Mailbox, NOT_FORKED, Request};
use crate::message::Line;
use crate::sys::{self, Pager, Vacancy, Wiper};
use last_thread::Watch;
use link::Link;
pub use report::die;
pub use state::Start;
use state::{IS_HELD, IS_READY, SHARED, Shared, let_the_program_go_on, shared};

/// More descriptors than a pager has.
const DESCRIPTORS: u64 = 32;

/// Starts the pager. Call it once, in the second copy, from the process's only thread.
pub fn start(start: &Start) -> &'static Mailbox {
    let (vacancy, fork_stack) = Vacancy::first(start.layout, main)
        .unwrap_or_else(|error| die(format_args!("cannot map the pager: {error}")));
    let shared = SHARED.get_or_init(|| Shared {
        mailbox: Mailbox::new(fork, fork_stack),
        // Into this namespace's heap.
        start: start.clone(),
    });
    let _turn = shared.mailbox.turn();
    spawn(vacancy, None);
    &shared.mailbox
}

/// Runs on the program's only thread, with signals blocked, and touches no paged memory.
fn spawn(vacancy: Vacancy, device: Option<&OwnedFd>) {
    IS_READY.store(0, SeqCst);
    report::reset();
    let limit = getrlimit(Resource::Nofile);
    let is_tight = limit.current.is_some_and(|soft| soft < DESCRIPTORS);
    if is_tight {
        let current = limit.maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    if !vacancy.spawn(device) {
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
    if let Some(refusal @ ..0) = mailbox.send(Request::Fork) {
        return refusal;
    }
    let device = root::borrow();
    let result = match Vacancy::by_fork() {
        Ok(vacancy) => {
            spawn(vacancy, device.as_ref());
            0
        }
        Err(result) => {
            let outcome = if result > 0 { FORKED } else { NOT_FORKED };
            mailbox.fork_outcome.store(outcome, SeqCst);
            sys::wake(&mailbox.fork_outcome);
            result
        }
    };
    device.into_iter().for_each(sys::close);
    result
}

fn main(mut pager: Pager) -> ! {
    // Unwinding would read the loader's tables, which are paged.
    std::panic::set_hook(Box::new(|_| die(Fatal::Panic)));
    let (link, watch, wiper) = set_up(&mut pager).unwrap_or_else(|fatal| die(fatal));
    let Err(fatal) = serve(&mut pager, link, &watch, &wiper);
    die(fatal)
}

fn set_up(pager: &mut Pager) -> Result<(Option<Link>, Watch, Wiper), Fatal> {
    let Shared { mailbox, start } = shared();
    report::note_stderr(pager.stderr.as_ref());
    if !pager.has_closed_the_rest {
        die("a seccomp filter forbids close_range, which a new pager needs");
    } else if !pager.has_space() {
        root::prepare(&start.settings)?;
        pager.make_space(start.clear_pages, start.settings.protection.clone())?;
    } else if let Err(cause) = root::inherit(pager.device.take()) {
        pager.space().abandon();
        die(format_args!("cannot protect a child of fork: {cause}"));
    } else {
        pager.space().take_over().inspect_err(explain_for_a_child)?;
    }
    mailbox.request_page.set(pager.space());
    mailbox.owner.store(sys::process_id(), SeqCst);
    let (link, watch) = (start.link.as_ref().and_then(Link::connect), Watch::new());
    report::open(&start.settings, pager.stderr.take());

    let failed = |action| move |cause| Fatal::System { action, cause };
    let is_confined = sandbox::prepare().map_err(failed("make its sandbox"))?;
    // If this fails so does the pager's own attempt, which ends the program.
    let confine = || drop(sandbox::enter());
    let wiper = Wiper::start(pager, confine).map_err(failed("start the wiper"))?;
    sandbox::enter().map_err(failed("enter its sandbox"))?;
    wiper.wait_until_ready();
    mailbox.is_confined.store(is_confined, SeqCst);
    mailbox.wipers_vanish.store(wiper.vanishes, SeqCst);
    if !IS_HELD.load(SeqCst) {
        let_the_program_go_on();
    }
    Ok((link, watch, wiper))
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
    } else if let Some(thrash) = record.observe(stats, Instant::now()) {
        *thrashing = None;
        report::warn(format_args!("it is thrashing: {thrash}"));
    }
}

fn serve(
    pager: &mut Pager,
    mut link: Option<Link>,
    watch: &Watch,
    wiper: &Wiper,
) -> Result<Infallible, Fatal> {
    let mailbox = &shared().mailbox;
    let mut thrashing = Some(Thrashing::default());
    loop {
        match pager.space().serve_until(link.as_ref().map(Link::as_fd))? {
            Wake::Request => {
                let mut is_forking = false;
                let answer = |request| {
                    let answer = requests::carry_out(pager.space(), wiper, request)
                        .unwrap_or_else(|f| die(f));
                    is_forking = matches!((request, answer), (Request::Fork, Some(0)));
                    answer
                };
                mailbox.answer(answer);
                pager.space().answer_request()?;
                if is_forking {
                    while mailbox.fork_outcome.load(SeqCst) == FORKING {
                        sys::wait(&mailbox.fork_outcome, FORKING);
                    }
                    let has_child = mailbox.fork_outcome.load(SeqCst) == FORKED;
                    pager.space().end_fork(has_child);
                }
            }
            Wake::Readable => match link.as_ref().and_then(|link| Some((link, link.receive()?))) {
                Some((link, (serial, Task::Wipe, _))) => {
                    pager.space().wipe();
                    link.send(&Message::Answer(serial, Ok(Answer::Done)));
                    requests::end(pager.space(), wiper, 1);
                }
                Some((_, (0, Task::Resize(_), _))) if shared().start.settings.is_nested => {}
                Some((link, (serial, task, device))) => {
                    if let Task::Unlock(_) = task {
                        root::come_back(device, shared().start.link.as_ref());
                    }
                    let outcome = requests::obey(pager.space(), task)?;
                    if outcome == Ok(Answer::IsLocked) {
                        root::leave();
                    }
                    link.send(&Message::Answer(serial, outcome));
                }
                None if pager.space().is_locked() || IS_HELD.load(SeqCst) => {
                    die("the API's server has ended, so nothing can unlock it")
                }
                None => {
                    if shared().start.settings.can_lock {
                        let line =
                            Line::error("the API's server has ended, so it cannot be locked");
                        report::tell(&line, false);
                    }
                    link = None;
                }
            },
            _ => {
                warn_if_thrashing(&mut thrashing, pager.space());
                report::pass_on();
                if let Some(status) = watch.outcome() {
                    requests::exit(pager.space(), wiper, status);
                }
            }
        }
    }
}
