//! The guest's RAM, and the threads that look after the size of its Clear.

mod ram;
mod sizer;
mod thrash;
mod trace;

pub(crate) use ram::Ram;
pub(crate) use sizer::Sizer;
