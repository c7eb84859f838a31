//! Shows the program its own share of the limits that also count the arena.

use process::launch::limits::{counts_the_arena, for_the_kernel, for_the_program};

use crate::sys::{self, Call, failure, int, word};

/// `prlimit` and its kin, if it is about such a limit of this process.
pub fn change(call: &Call) -> Option<isize> {
    let [process, resource, new, _] = call.as_prlimit()?;
    let is_ours = || int(process) == 0 || word(int(process)) == sys::process_id();
    if !counts_the_arena(int(resource).cast_unsigned()) || !is_ours() {
        return None;
    }
    let widen = |limit: [usize; 2]| limit.map(|own| for_the_kernel(own as u64));
    match call.words(new).map(widen) {
        None if new != 0 => Some(failure(libc::EFAULT)),
        widened => call.limit(widened, for_the_program),
    }
}
