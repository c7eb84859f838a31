//! The model check of `space`, and the proof that both model checks can fail.
//!
//! `build.rs` makes this crate a copy of memory-backend, so that the product needs no switch for a
//! model or a bug. In the copy, the system calls of `space` go to a model of the kernel.
//!
//! | Module | Job |
//! |---|---|
//! | `bugs` | The mistakes that are planted, and how each must show |
//! | `kernel` | Mappings, frames, pins and userfaultfd |
//! | `threads` | The program's threads and devices, and what each page must hold |
//! | `seams` | What the copy calls in place of libc. Before each call, the threads may run |
//! | `race` | One run: the program's calls and the operator's actions, in random order |
//! | `check` | The tests |
//!
//! A space has one pager, so the program can come between its steps only at system calls. The check
//! samples such schedules, and proves nothing about the rest. It has no plugins, `brk`, `mseal` or
//! resource limits, and its `mremap` is that of Linux before 6.17.
#![cfg(test)]
#![allow(unsafe_code, unused, non_upper_case_globals, missing_docs, clippy::all)]
#![allow(
    clippy::cast_possible_truncation,
    clippy::cast_possible_wrap,
    clippy::cast_sign_loss
)]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "the seams only pass calls on"
)]

include!(concat!(env!("OUT_DIR"), "/lib.rs"));

mod bugs;
mod check;
mod kernel;
mod race;
mod seams;
mod threads;
