//! Encrypted memory on the real kernel's userfaultfd, paged in the best way that it has.
#![allow(unsafe_code, clippy::cast_possible_truncation)]

mod advice;
mod fail_closed;
mod hosts;
mod keys;
mod lock;
mod misreported_moves;
mod model;
mod paging;
mod pins;
mod public;
mod range;
mod residue;
mod snapshot;
mod spill;
mod stuck;
mod support;
mod tpm;

use support::*;

const PAGING: Option<memory_backend::Paging> = None;
