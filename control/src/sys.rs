//! The one system call that `nix` has no safe form of.
#![allow(unsafe_code)]

use nix::libc;
use nix::sys::signal::Signal;

/// `nohup` ignores SIGHUP, but a blocked signal is delivered even so.
pub(crate) fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
