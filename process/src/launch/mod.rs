//! What `cryptvmm exec` and the library that it preloads agree on. It is no interface for other
//! programs, for the two are always of one build.

mod go;
pub mod limits;
pub mod link;
mod program;
mod refusal;
mod settings;

pub use program::check_command;
pub use refusal::{Refusal, will_not_run};
pub use settings::{FileId, LinkAddress, Settings, strength};

/// The variable that holds the size of Clear, in pages. Without it the library does nothing.
pub const PAGES: &str = "CRYPTVMM_EXEC_PAGES";
/// The variable that holds the [`LinkAddress`], if there is a server.
pub const LINK: &str = "CRYPTVMM_EXEC_LINK";
/// The variable that holds the other [`Settings`].
pub const SETTINGS: &str = "CRYPTVMM_EXEC_SETTINGS";

/// How the file name of the library starts.
pub const LIBRARY_PREFIX: &str = "preload-";
/// The name of a pager's thread.
pub const PAGER_NAME: &std::ffi::CStr = c"cryptvmm-pager";
/// The name of the process that wipes a program's Clear when the program is killed.
pub const WIPER_NAME: &std::ffi::CStr = c"cryptvmm-wiper";
