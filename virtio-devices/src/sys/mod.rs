//! All of the crate's unsafe code, behind safe functions and types.
#![allow(unsafe_code)]

pub(crate) mod aio;
mod descriptors;
mod rings;
pub(crate) mod tap;

pub(crate) use descriptors::{borrow_event, pass_on};
pub use rings::Region;
pub(crate) use rings::Rings;
