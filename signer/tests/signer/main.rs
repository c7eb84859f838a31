//! The signer as a library, with stock tools as its clients. The tests of its commands, and those
//! that need the lab, are in `integration`.

mod agent;
mod api;
mod changes;
mod formats;
mod specification;
mod stuck;
mod support;
mod tools;

use std::alloc::System;

use zeroizing_alloc::ZeroAlloc;

/// As in the binary.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<System> = ZeroAlloc(System);
