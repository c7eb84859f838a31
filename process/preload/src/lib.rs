//! Encrypts the memory of the program that it is preloaded into.
//!
//! ```text
//!   the program's namespace                        a namespace of its own
//!   program -> libc -> hooks ------- mailbox ------> pager thread -> a second libc
//!                                                       '- wiper process
//! ```
//!
//! The library is loaded twice. The first copy redirects libc's own entry points, so that it also
//! sees what libc maps for itself. The second runs the pager, with a libc, a heap and descriptors
//! of its own, so that it never touches memory that it pages.

mod hooks;
mod mailbox;
mod message;
mod pager;
mod procfs;
mod start;
mod sys;
#[allow(dead_code, reason = "only a part is needed here")]
#[path = "../../../control/src/text.rs"]
mod text;

sys::constructor!(start::start);

#[global_allocator]
static ALLOCATOR: sys::Allocator = sys::Allocator(|| {
    pager::die("the pager is out of memory: raise the limit on address space, data or mappings")
});
