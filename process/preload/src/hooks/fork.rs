//! The start and the end of a process.

use std::ffi::c_int;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering::SeqCst;

use super::{context, threads};
use crate::mailbox::Request;
use crate::sys::{self, address, as_libc};

const SEQUENCES_SIGNATURE: usize = 0x5305_3053;
const UNREGISTER: usize = 1;

/// `_Fork`: the step of `fork` that lies between its handlers. Those of libc itself touch the heap
/// before any of ours could run.
pub unsafe extern "C" fn fork() -> isize {
    let context = context();
    let mailbox = context.mailbox;
    let (thread, id_word) = (sys::thread_pointer(), threads::id_word());
    let (mut robust, mut robust_len) = (0usize, 0usize);
    // SAFETY: both are valid for writing.
    unsafe {
        sys::call(
            libc::SYS_get_robust_list,
            [0, address(&raw mut robust), address(&raw mut robust_len)],
        )
    };

    let turn = mailbox.turn();
    // The kernel writes to this area of its own accord, and there will be no pager to wait for.
    let sequences = context
        .internals
        .sequences
        .map(|(offset, size)| (thread.wrapping_add_signed(offset), size.max(32)));
    let set_sequences = |(area, len), flags| {
        // SAFETY: it is libc's area. The call fails if that was not registered so.
        unsafe { sys::call(libc::SYS_rseq, [area, len, flags, SEQUENCES_SIGNATURE]) == 0 }
    };
    let sequences = sequences.filter(|&area| set_sequences(area, UNREGISTER));
    // SAFETY: the stack is for whoever has the turn.
    let result = unsafe { sys::on_stack(mailbox.fork_stack, mailbox.fork) };
    sequences.map(|area| set_sequences(area, 0));
    if result == 0 {
        // SAFETY: this is what libc and the kernel do between them: the thread learns its new id,
        // and holds no robust mutex. That list's head, and the link before it, point to the head.
        unsafe {
            let id = sys::call(libc::SYS_set_tid_address, [id_word]);
            with_exposed_provenance_mut::<c_int>(thread + context.internals.id_offset)
                .write(sys::int(id));
            if robust != 0 {
                let head = with_exposed_provenance_mut::<usize>(robust);
                if (thread..thread + sys::PAGE_SIZE).contains(&robust) {
                    head.sub(1).write(robust);
                    head.write(robust);
                }
                sys::call(libc::SYS_set_robust_list, [robust, robust_len]);
            }
        }
    }
    drop(turn);
    as_libc(result)
}

/// `_exit`.
pub extern "C" fn exit(status: c_int) -> ! {
    let mailbox = context().mailbox;
    if mailbox.owner.load(SeqCst) == sys::process_id() {
        mailbox.ask(Request::Exit(status));
    }
    sys::exit(status)
}
