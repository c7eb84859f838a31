//! Encrypted memory for the mappings of a whole process, wherever they are and however they change.
//!
//! One thread, the pager, owns the [`Space`]. It must never touch memory that it pages. No other
//! thread holds a lock that the pager needs, since any of them can fault at any instruction. They
//! ask for what they want by touching the [request page](Space::request_page), which is a fault
//! like any other.
//!
//! | Part | Knows |
//! |---|---|
//! | `regions` | Which addresses are paged, and what the program has said of them |
//! | `pages`, `table` | Where each page is, and which should leave Clear next |
//! | `frames` | The free frames, and their way into and out of the program's mappings |
//! | `store` | Crypt and the keys |
//!
//! `pager` holds these, `paging` serves a fault and an eviction with them, and `calls` serves the
//! program's system calls.
//!
//! | Invariant | What carries it |
//! |---|---|
//! | No frame goes back unwiped | `Incoming`, `Outgoing` and `Scratch` wipe when they are dropped |
//! | No write races the cipher | `Store::seal` uses up frames that are `Unmapped` |
//! | No page loses its only copy | `Store::free` takes a `Spent`, which a fault gets only for a `Mapped` page |

mod actions;
mod calls;
mod fork;
mod frames;
mod headroom;
mod keep;
mod kept;
mod lock;
mod locked;
mod pager;
mod pages;
mod paging;
mod recording;
mod regions;
mod store;
mod table;
mod waiting;
mod watch;

pub use crate::sys::foreign::Program;
pub use calls::Answer;
pub use calls::adopt::Source;
pub use pager::{Space, Wake};

/// The advice with which a pager marks its own mappings, so that the kernel's accounts tell them
/// from the program's.
pub const OWN_MARKS: [i32; 2] = [libc::MADV_RANDOM, libc::MADV_DONTDUMP];
