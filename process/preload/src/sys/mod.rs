//! All of the library's `unsafe` code, behind types that safe code cannot forge.
//!
//! | Type | Proves that |
//! |---|---|
//! | [`Startup`] | the loader is starting this library, and there is no other thread |
//! | [`Call`] | the program has made this system call, and vouches for its arguments |
//! | [`Vacancy`] | this process has no pager |
//! | [`Pager`] | this is the pager's thread, which alone has the space |
//!
//! One promise is beyond the types: the space maps and unmaps whatever it is told to. So the hooks
//! must ask it only for what the program has asked of them, and for their [`room`].
//!
//! System calls are made here or by rustix, and not by libc. So they leave `errno`, which is in the
//! calling thread's paged storage, alone.
#![allow(unsafe_code)]

mod allocator;
mod call;
mod entries;
mod error;
mod glibc;
mod hidden;
mod kernel;
mod mapping;
mod objects;
mod pager;
mod patch;
mod raw;
pub mod room;
mod startup;
mod strings;
pub mod threads;
mod wiper;
mod zone;

pub use allocator::Allocator;
pub use call::{Aside, Call};
pub use entries::{Hooks, Redirection};
pub use error::StartError;
pub use glibc::{Glibc, Layout};
pub use kernel::*;
pub use mapping::{Mapping, RequestPage, Stack, share};
pub use memory_backend::PAGE_SIZE;
pub use objects::{for_each_object, size};
pub use pager::{Pager, Vacancy, pager_id};
pub use raw::{address, call, failure, int, is_error, pass, pass_site, word};
pub use startup::Startup;
pub(crate) use startup::constructor;
pub use wiper::Wiper;
