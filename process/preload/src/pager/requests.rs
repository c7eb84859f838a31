//! Does what the program's threads and the API's server ask.

use std::sync::atomic::Ordering::SeqCst;

use memory_backend::space::{self, Space};
use memory_backend::{ActionError, Fatal};
use process::launch::link::{Answer, Failure, Task};

use super::link::KEY_PAGE;
use super::report;
use super::state::{IS_HELD, let_the_program_go_on, shared};
use crate::mailbox::Request;
use crate::message::Line;
use crate::sys::{self, Wiper, failure};

type Outcome = Result<Answer, Failure>;

pub fn carry_out(
    space: &mut Space,
    wiper: &Wiper,
    request: Request,
) -> Result<Option<isize>, Fatal> {
    let as_result = |answer| match answer {
        space::Answer::Done(Ok(value)) => Some(usize::cast_signed(value)),
        space::Answer::Done(Err(error)) => {
            Some(failure(error.raw_os_error().unwrap_or(libc::ENOMEM)))
        }
        space::Answer::NotPaged => None,
    };
    let done = |()| Some(0);
    let kept = |is_kept| Some(if is_kept { 0 } else { failure(libc::EAGAIN) });
    match request {
        Request::Mmap(arguments) => space.mmap(arguments).map(as_result),
        Request::Munmap(address, len) => space.munmap(address, len).map(as_result),
        Request::Mremap(arguments) => space.mremap(arguments).map(as_result),
        Request::Madvise(address, len, advice) => {
            space.madvise(address, len, advice).map(as_result)
        }
        Request::Brk(wanted) => space.brk(wanted).map(|now| Some(now.cast_signed())),
        Request::Mseal(address, len) => Ok(as_result(space.mseal(address, len))),
        Request::FirstImmutable(address, len) => {
            Ok(space.first_immutable(address, len).map(usize::cast_signed))
        }
        Request::Overlaps(address, len) => Ok(space.overlaps(address, len).then_some(0)),
        Request::ClearPages => Ok(Some(space.stats().most_pages.cast_signed())),
        Request::Adopt(address, len, source) => space.adopt(address, len, source).map(done),
        Request::BeforeUnloading => space.before_unloading().map(done),
        Request::Unloaded(address, len) => space.unloaded(address, len).map(done),
        Request::Keep(address, thread) => space.keep(address, thread).map(kept),
        Request::KeepEarly(address, thread) => space.keep_early(address, thread).map(kept),
        Request::Report(user_has_seen_it) => {
            report::tell(&shared().mailbox.line(), user_has_seen_it);
            Ok(Some(0))
        }
        Request::Fork => Ok(space.prepare_fork()?.map_or_else(
            |cause| {
                space.end_fork(false);
                report::tell(&Line::error(format_args!("cannot fork: {cause}")), false);
                Some(failure(libc::ENOMEM))
            },
            done,
        )),
        Request::Exit(status) => exit(space, wiper, status),
    }
}

/// The wipe is over, and the wiper gone, when the parent learns of the end.
pub fn exit(space: &mut Space, wiper: &Wiper, status: i32) -> ! {
    space.wipe();
    end(space, wiper, status)
}

/// After the wipe.
pub fn end(space: &Space, wiper: &Wiper, status: i32) -> ! {
    wiper.dismiss();
    space.unload_root();
    report::pass_on();
    sys::exit(status)
}

pub fn obey(space: &mut Space, task: Task) -> Result<Outcome, Fatal> {
    let stats_if = |is_done: bool, space: &Space| {
        is_done
            .then(|| Answer::Stats(space.stats()))
            .ok_or(Failure::Pinned)
    };
    Ok(match task {
        Task::Status => stats_if(true, space),
        Task::Resize(_) if space.is_locked() => Err(Failure::other(ActionError::Locked)),
        // The server has checked the size.
        Task::Resize(pages) => stats_if(space.resize(pages)?.is_ok(), space),
        Task::Seal => stats_if(space.seal()?, space),
        Task::CountPresent { address, len } => {
            let pages = space.count_present(address, len);
            pages.map(Answer::Present).map_err(Failure::other)
        }
        Task::Rekey => outcome(space.rekey()?, Answer::Done),
        // It has no page yet, so it needs no key.
        Task::Lock(_) | Task::FinishLock if IS_HELD.load(SeqCst) => Ok(Answer::IsLocked),
        Task::Unlock(_) if IS_HELD.load(SeqCst) => {
            let joined = space.start_after_lock();
            outcome(joined.map(|()| let_the_program_go_on()), Answer::Done)
        }
        Task::Lock(_) | Task::FinishLock if space.is_locked() => {
            outcome(space.finish_lock()?, Answer::IsLocked)
        }
        Task::FinishLock => KEY_PAGE
            .get()
            .map(|_| Answer::NeedsAKey)
            .ok_or(Failure::NoKeyPage),
        Task::Lock(offer) => with_key(offer, Answer::IsLocked, |key| space.lock(key))?,
        Task::Unlock(_) if !space.is_locked() => Ok(Answer::Done),
        Task::Unlock(offer) => with_key(offer, Answer::Done, |key| space.unlock(key))?,
        Task::Watch(period) => outcome(space.start_watching(period)?, Answer::Done),
        // One that has used no page costs nothing at any size.
        Task::StopWatching => Ok(space.stop_watching().map_or(Answer::Done, Answer::Seen)),
        Task::Forecast(pages) => Ok(space.forecast(pages).map_or(Answer::Done, Answer::Forecast)),
        Task::ForgetWatch => {
            space.forget_watch();
            Ok(Answer::Done)
        }
        Task::Hold | Task::Wipe => Err(Failure::other("its pager does not know how")),
    })
}

fn outcome(result: Result<(), impl std::fmt::Display>, answer: Answer) -> Outcome {
    result.map(|()| answer).map_err(Failure::other)
}

fn with_key(
    offer: u64,
    answer: Answer,
    work: impl FnOnce(&[u8]) -> Result<Result<(), ActionError>, Fatal>,
) -> Result<Outcome, Fatal> {
    let Some(page) = KEY_PAGE.get() else {
        return Ok(Err(Failure::NoKeyPage));
    };
    let result = page.with_key(offer, work).transpose()?;
    Ok(result.map_or(Err(Failure::TooLate), |result| outcome(result, answer)))
}
