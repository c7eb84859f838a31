//! Why the library cannot take over a program.

use std::ffi::CStr;
use std::io;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{} is not a number", process::launch::PAGES)]
    Pages,
    #[error("{} is missing or damaged", process::launch::SETTINGS)]
    Settings,
    #[error("the program does not use glibc")]
    NoGlibc,
    #[error("this libc has no {}: glibc 2.34 or later is needed", .0.to_string_lossy())]
    NoSymbol(&'static CStr),
    #[error("libc's {} is too short to redirect", .0.to_string_lossy())]
    TooShort(&'static CStr),
    #[error("the loader's _dl_debug_state cannot be redirected. Is a debugger using it?")]
    Breakpoint,
    #[error("cannot redirect libc's functions: {0}")]
    Redirect(io::Error),
    #[error("cannot load the pager: {}", .0.to_string_lossy())]
    Load(Box<CStr>),
    #[error("cannot create a thread-specific key")]
    ThreadKey,
    #[error("cannot read /proc/self/maps: {0}")]
    Maps(io::Error),
}
