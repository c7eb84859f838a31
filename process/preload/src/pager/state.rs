//! What the pager shares with the thread that starts it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use memory_backend::ClearRange;
use process::launch::{LinkAddress, Settings};

use crate::mailbox::Mailbox;
use crate::sys::{self, Layout};

/// What the first copy tells the second.
#[derive(Clone)]
pub struct Start {
    pub layout: Layout,
    pub clear_pages: ClearRange,
    pub settings: Settings,
    pub link: Option<LinkAddress>,
}

pub struct Shared {
    pub mailbox: Mailbox,
    pub start: Start,
}

pub static SHARED: OnceLock<Shared> = OnceLock::new();
/// Becomes 1 once a new pager serves.
pub static IS_READY: AtomicU32 = AtomicU32::new(0);
/// Whether this process was started during a lock. Its program then starts only at the unlock.
pub static IS_HELD: AtomicBool = AtomicBool::new(false);

pub fn shared() -> &'static Shared {
    SHARED.get().expect("it is set at the start")
}

pub fn let_the_program_go_on() {
    IS_HELD.store(false, SeqCst);
    IS_READY.store(1, SeqCst);
    sys::wake(&IS_READY);
}
