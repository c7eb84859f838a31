//! The first copy of the library: what runs in place of libc's functions, on the program's threads.

mod calls;
mod context;
mod environment;
mod exec;
mod lending;
mod limits;
mod memory;
mod plugins;
mod seccomp;
mod shared;
mod threads;
mod wait;

use std::ffi::CString;

pub use context::Context;
use context::{CONTEXT, context};
pub use shared::check_inherited;

use crate::sys::{self, Hooks, Redirection, StartError};

/// Does all that allocates, before [`install`]. Returns the [`Context::variables`].
pub fn prepare() -> Result<Vec<CString>, StartError> {
    plugins::prepare();
    sys::threads::prepare(threads::at_the_end)?;
    Ok(environment::our_variables())
}

/// It neither allocates nor frees, unless it fails.
pub fn install(redirection: Redirection, new: Context) -> Result<(), StartError> {
    CONTEXT.get_or_init(|| new);
    redirection.install(Hooks {
        any: calls::dispatch,
        growth: shared::growth::guard,
        wait: wait::and_reap,
        // It is the step of `fork` that lies between its handlers. Those of libc itself touch the
        // heap before any of ours could run.
        fork: || context().mailbox.fork(&context().glibc),
        exit: context::exit,
        loader: plugins::changed,
    })
}
