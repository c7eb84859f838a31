//! Adds to the program's seccomp filters, which were written without a pager in mind.
//!
//! ```text
//!   a call of the program's            -> its filter
//!   one of ours, for paging            -> allowed
//!   any other of ours, as after `fork` -> its filter, but a refusal is an error and not a kill,
//!                                         so that the user can be told
//! ```
//!
//! Calls are told apart by their instruction pointer.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use libc::{
    SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS,
    SECCOMP_RET_KILL_THREAD, SECCOMP_RET_TRAP, SYS_exit, SYS_read, SYS_rt_sigreturn, SYS_write,
    sock_filter, sock_fprog,
};

use super::context::{complain, context};
use crate::pager::sandbox;
use crate::sys::{self, Call, address, failure, int};

const MAX_STEPS: usize = 4096;
const LOAD: u16 = 0x20;
const LOAD_NUMBER: u16 = 0x00;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_GREATER: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;
/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const MACHINE: u32 = 4;
const POINTER_LOW: u32 = 8;
const POINTER_HIGH: u32 = 12;
const X86_64: u32 = 0xC000_003E;
const REFUSE: u32 = SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned();
/// `SECCOMP_FILTER_FLAG_TSYNC`, and the flag that turns its failure into `ESRCH`.
const ALL_THREADS: c_int = 1;
const AS_ESRCH: c_int = 16;

static HAS_FILTER: AtomicBool = AtomicBool::new(false);

pub fn has_filter() -> bool {
    HAS_FILTER.load(SeqCst)
}

/// `seccomp`, if it confines the caller.
pub fn seccomp(call: &Call, operation: c_int, flags: c_int, program: usize) -> Option<isize> {
    let set = |flags, program| sys::pass(libc::SYS_seccomp, [1, sys::word(flags), program]);
    match operation.cast_unsigned() {
        libc::SECCOMP_SET_MODE_STRICT if flags == 0 && program == 0 => prctl(call, 1, 0),
        libc::SECCOMP_SET_MODE_FILTER => install(&read(call, program)?, |program| {
            let result = set(flags, program);
            let has_failed_for_a_thread = match flags & AS_ESRCH {
                0 => result > 0,
                _ => result == failure(libc::ESRCH),
            };
            let is_the_pager = context().mailbox.is_confined.load(SeqCst);
            if flags & ALL_THREADS == 0 || !has_failed_for_a_thread || !is_the_pager {
                return result;
            } else if context().glibc.is_single_threaded() {
                return set(flags & !(ALL_THREADS | AS_ESRCH), program);
            }
            complain(
                "cannot apply a seccomp filter to all threads, since the pager of a privileged \
                 program has its own. Start the program as an ordinary user",
            );
            result
        }),
        _ => None,
    }
}

/// `prctl(PR_SET_SECCOMP)`. The strict mode becomes a filter that allows the same calls.
pub fn prctl(call: &Call, mode: usize, program: usize) -> Option<isize> {
    let set =
        |option, value, program| sys::pass(libc::SYS_prctl, [sys::word(option), value, program]);
    let filter = match mode {
        1 => {
            set(libc::PR_SET_NO_NEW_PRIVS, 1, 0);
            strict()
        }
        2 => read(call, program)?,
        _ => return None,
    };
    install(&filter, |program| set(libc::PR_SET_SECCOMP, 2, program))
}

/// The steps of a `struct sock_fprog`, unless the kernel is going to refuse it.
fn read(call: &Call, program: usize) -> Option<Vec<sock_filter>> {
    let (len, start) = call
        .words(program)
        .map(|[len, start]| (len & 0xFFFF, start))?;
    let steps = (0..len).map(|nth| {
        let [low, high, jt, jf, k @ ..] = call.words::<1>(start + 8 * nth)?[0].to_le_bytes();
        let code = u16::from_le_bytes([low, high]);
        Some(branch(code, u32::from_le_bytes(k), jt, jf))
    });
    (1..=MAX_STEPS).contains(&len).then(|| steps.collect())?
}

fn install(theirs: &[sock_filter], set: impl FnOnce(usize) -> isize) -> Option<isize> {
    let context = context();
    // The pager's thread would outlive the only other one.
    let theirs = match context.glibc.is_single_threaded() {
        true => with_verdict(theirs, &[SECCOMP_RET_KILL_THREAD], SECCOMP_RET_KILL_PROCESS),
        false => theirs.to_vec(),
    };
    let mut steps = amended(&theirs, &context.own_code, sys::pass_site())?;
    let program = sock_fprog {
        len: steps.len().try_into().ok()?,
        filter: steps.as_mut_ptr(),
    };
    let result = set(address(&program));
    HAS_FILTER.fetch_or(!sys::is_error(result), SeqCst);
    Some(result)
}

fn step(code: u16, k: u32) -> sock_filter {
    branch(code, k, 0, 0)
}

/// Skips `jt` steps if the comparison holds, and `jf` if it does not.
fn branch(code: u16, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code, jt, jf, k }
}

fn jump_over(steps: usize) -> sock_filter {
    step(JUMP, int(steps).cast_unsigned())
}

fn halves(address: usize) -> [u32; 2] {
    [address >> 32, address].map(|half| int(half).cast_unsigned())
}

fn with_verdict(filter: &[sock_filter], old: &[u32], new: u32) -> Vec<sock_filter> {
    let is_old =
        |s: &sock_filter| s.code == RETURN && old.contains(&(s.k & SECCOMP_RET_ACTION_FULL));
    let steps = filter.iter();
    steps
        .map(|s| if is_old(s) { step(RETURN, new) } else { *s })
        .collect()
}

fn strict() -> Vec<sock_filter> {
    let kill = step(RETURN, SECCOMP_RET_KILL_THREAD);
    let mut steps = vec![
        step(LOAD, MACHINE),
        branch(IF_EQUAL, X86_64, 1, 0),
        kill,
        step(LOAD, NUMBER),
    ];
    let allow = step(RETURN, SECCOMP_RET_ALLOW);
    for call in [SYS_read, SYS_write, SYS_exit, SYS_rt_sigreturn] {
        let number = u32::try_from(call).unwrap_or(u32::MAX);
        steps.extend([branch(IF_EQUAL, number, 0, 1), allow]);
    }
    steps.push(kill);
    steps
}

/// Jumps only go forwards, so it is built from its end. `None` if it would be too long.
fn amended(
    theirs: &[sock_filter],
    own_code: &[Range<usize>],
    pass_site: usize,
) -> Option<Vec<sock_filter>> {
    // A filter starts with 0 in the accumulator.
    let theirs = [&[step(LOAD_NUMBER, 0)], theirs].concat();
    let kills = [
        SECCOMP_RET_KILL_PROCESS,
        SECCOMP_RET_KILL_THREAD,
        SECCOMP_RET_TRAP,
    ];
    let has_room_for_two = theirs.len() < MAX_STEPS * 3 / 8;
    let gentle = has_room_for_two.then(|| with_verdict(&theirs, &kills, REFUSE));

    let paging = sandbox::filter().ok()?;
    let ours = paging
        .iter()
        .enumerate()
        .map(|(nth, s)| match (s.code, s.k) {
            (RETURN, SECCOMP_RET_ALLOW) => step(RETURN, SECCOMP_RET_ALLOW),
            (RETURN, _) => jump_over(paging.len() - nth - 1),
            _ => branch(s.code, s.k, s.jt, s.jf),
        });
    let ours: Vec<_> = ours.chain(gentle.into_iter().flatten()).collect();

    let mut choice = vec![jump_over(ours.len())];
    for [(high, first), (_, last)] in own_code.iter().flat_map(within_high_halves) {
        let test = [
            step(LOAD, POINTER_HIGH),
            branch(IF_EQUAL, high, 0, 4),
            step(LOAD, POINTER_LOW),
            branch(IF_AT_LEAST, first, 0, 2),
            branch(IF_GREATER, last, 1, 0),
            jump_over(choice.len()),
        ];
        choice.splice(..0, test);
    }
    let [high, low] = halves(pass_site);
    let passed = [
        step(LOAD, POINTER_HIGH),
        branch(IF_EQUAL, high, 0, 3),
        step(LOAD, POINTER_LOW),
        branch(IF_EQUAL, low, 0, 1),
        jump_over(choice.len() + ours.len()),
    ];
    Some([&passed[..], &choice, &ours, &theirs].concat()).filter(|all| all.len() <= MAX_STEPS)
}

/// The first and last address of each part of `range` in which the high half stays the same.
fn within_high_halves(range: &Range<usize>) -> impl Iterator<Item = [(u32, u32); 2]> {
    let (first, last) = (range.start, range.end.saturating_sub(1));
    (first >> 32..=last >> 32).map(move |high| {
        let ends = [first.max(high << 32), last.min(high << 32 | 0xFFFF_FFFF)];
        ends.map(|end| halves(end).into())
    })
}
