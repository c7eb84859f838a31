//! Does what the program's threads and the API's server ask.

use memory_backend::Fatal;
use memory_backend::space::{Answer, Space};
use process::launch::link::{self, Order};

use super::wiper;
use crate::mailbox::Request;
use crate::sys;

const fn refusal(code: i32) -> Option<isize> {
    Some(-(code as isize))
}

pub fn carry_out(space: &mut Space, request: Request) -> Result<Option<isize>, Fatal> {
    let as_result = |answer| match answer {
        Answer::Done(Ok(value)) => Some(usize::cast_signed(value)),
        Answer::Done(Err(error)) => refusal(error.raw_os_error().unwrap_or(libc::ENOMEM)),
        Answer::NotPaged => None,
    };
    let done = |()| Some(0);
    match request {
        Request::Mmap(arguments) => space.mmap(arguments).map(as_result),
        Request::Munmap(address, len) => space.munmap(address, len).map(as_result),
        Request::Mremap(arguments) => space.mremap(arguments).map(as_result),
        Request::Madvise(address, len, advice) => {
            space.madvise(address, len, advice).map(as_result)
        }
        Request::Brk(wanted) => space.brk(wanted).map(|now| Some(now.cast_signed())),
        Request::Overlaps(address, len) => Ok(space.overlaps(address, len).then_some(0)),
        Request::Adopt(address, len, source) => space.adopt(address, len, source).map(done),
        Request::BeforeUnloading => space.before_unloading().map(done),
        Request::Unloaded(address, len) => space.unloaded(address, len).map(done),
        Request::Keep(address, thread) => Ok(match space.keep(address, thread)? {
            true => Some(0),
            false => refusal(libc::EAGAIN),
        }),
        Request::Fork => Ok(space.prepare_fork()?.map_or_else(
            |_| {
                space.end_fork(false);
                refusal(libc::ENOMEM)
            },
            done,
        )),
        Request::Exit(status) => {
            space.wipe();
            wiper::dismiss();
            sys::exit(status)
        }
    }
}

pub fn obey(space: &mut Space, request: link::Request) -> Result<link::Reply, Fatal> {
    let result = match request.order {
        Order::Status => Ok(()),
        Order::Resize(pages) => space.resize(pages)?,
        Order::Seal => space.seal().map(Ok)?,
    };
    Ok(link::Reply {
        serial: request.serial,
        result: result.map(|()| space.stats()),
    })
}
