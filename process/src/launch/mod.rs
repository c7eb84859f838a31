//! What `cryptvmm exec` and the library that it preloads agree on. It is no interface for other
//! programs, for the two are always of one build.

pub mod link;
mod program;

pub use program::{Refusal, check};

/// The variable that holds the size of Clear, in pages. Without it the library does nothing.
pub const PAGES: &str = "CRYPTVMM_EXEC_PAGES";
/// The variable that holds the path of the [`link`] socket, if there is one.
pub const LINK: &str = "CRYPTVMM_EXEC_LINK";
