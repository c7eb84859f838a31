//! Does what the program's threads and the API's server ask.

use std::sync::atomic::Ordering::SeqCst;

use memory_backend::space::{Answer, Space};
use memory_backend::{ActionError, Fatal, ResizeError};
use process::launch::link::{Order, Reply};
use process::launch::tasks::{
    IS_LOCKED, NEEDS_A_KEY, News, Task, count_of_forecast, count_of_seen,
};

use super::link::{IS_HELD, KEY_PAGE};
use super::{report, shared, wiper};
use crate::mailbox::Request;
use crate::message::Line;
use crate::sys::{self, failure};

const NO_PAGE: &str = "it got no page for the key when it started";

pub fn carry_out(space: &mut Space, request: Request) -> Result<Option<isize>, Fatal> {
    let as_result = |answer| match answer {
        Answer::Done(Ok(value)) => Some(usize::cast_signed(value)),
        Answer::Done(Err(error)) => Some(failure(error.raw_os_error().unwrap_or(libc::ENOMEM))),
        Answer::NotPaged => None,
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
        Request::ClearPages => Ok(Some(space.stats().pages.cast_signed())),
        Request::Adopt(address, len, source) => space.adopt(address, len, source).map(done),
        Request::BeforeUnloading => space.before_unloading().map(done),
        Request::Unloaded(address, len) => space.unloaded(address, len).map(done),
        Request::Keep(address, thread) => space.keep(address, thread).map(kept),
        Request::KeepEarly(address, thread) => space.keep_early(address, thread).map(kept),
        Request::Report(user_has_seen_it) => {
            // SAFETY: the thread that wrote it waits for the answer.
            report::tell(unsafe { &*shared().mailbox.line.get() }, user_has_seen_it);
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
        Request::Exit(status) => exit(space, status),
    }
}

/// The wipe is over, and the wiper gone, when the parent learns of the end.
pub fn exit(space: &mut Space, status: i32) -> ! {
    space.wipe();
    end(space, status)
}

/// After the wipe.
pub fn end(space: &Space, status: i32) -> ! {
    wiper::dismiss();
    space.unload_root();
    report::pass_on();
    sys::exit(status)
}

pub fn obey(space: &mut Space, serial: u64, task: Task) -> Result<News, Fatal> {
    let result = match task {
        Task::Order(Order::Resize(_)) if space.is_locked() => Err(ActionError::Locked.to_string()),
        Task::Order(order) => {
            let result = match order {
                Order::Status => Ok(()),
                Order::Resize(pages) => space.resize(pages)?,
                Order::Seal => space.seal()?.then_some(()).ok_or(ResizeError::Pinned),
            };
            let result = result.map(|()| space.stats());
            return Ok(News::Reply(Reply { serial, result }));
        }
        Task::CountPresent { address, len } => {
            (space.count_present(address, len)).map_err(|error| error.to_string())
        }
        Task::Rekey => space
            .rekey()?
            .map(|()| 0)
            .map_err(|error| error.to_string()),
        // It has no page yet, so it needs no key.
        Task::Lock(_) | Task::FinishLock if IS_HELD.load(SeqCst) => Ok(IS_LOCKED),
        Task::Unlock(_) if IS_HELD.load(SeqCst) => {
            super::let_the_program_go_on();
            Ok(0)
        }
        Task::Lock(_) | Task::FinishLock if space.is_locked() => {
            (space.finish_lock()?.map(|()| IS_LOCKED)).map_err(|error| error.to_string())
        }
        Task::FinishLock => KEY_PAGE.get().map(|_| NEEDS_A_KEY).ok_or(NO_PAGE.into()),
        Task::Lock(offer) => with_key(offer, |key| space.lock(key))?,
        Task::Unlock(_) if !space.is_locked() => Ok(0),
        Task::Unlock(offer) => with_key(offer, |key| space.unlock(key))?,
        Task::Watch(period) => {
            (space.start_watching(period)?.map(|()| 0)).map_err(|error| error.to_string())
        }
        // One that has used no page costs nothing at any size.
        Task::StopWatching => Ok(space.stop_watching().map_or(0, count_of_seen)),
        Task::Forecast(pages) => Ok(space.forecast(pages).map_or(0, count_of_forecast)),
        Task::ForgetWatch => {
            space.forget_watch();
            Ok(0)
        }
        _ => Err("its pager does not know how".into()),
    };
    Ok(News::Outcome { serial, result })
}

fn with_key(
    offer: u64,
    work: impl FnOnce(&[u8]) -> Result<Result<(), ActionError>, Fatal>,
) -> Result<Result<usize, String>, Fatal> {
    let Some(page) = KEY_PAGE.get() else {
        return Ok(Err(NO_PAGE.into()));
    };
    Ok(match page.with_key(offer, work).transpose()? {
        Some(result) => result.map(|()| 1).map_err(|error| error.to_string()),
        None => Err("it came too late for the key".into()),
    })
}
