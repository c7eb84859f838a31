//! Errors are sentences, for the host to pass on.

use std::fmt::Display;

pub use container_protocol::{Answer, Reason};

/// Says what was being done.
pub trait During<T> {
    fn during(self, action: impl Display) -> Answer<T>;
}

impl<T, E: Display> During<T> for Result<T, E> {
    fn during(self, action: impl Display) -> Answer<T> {
        self.map_err(|cause| Reason::new(format_args!("cannot {action}: {cause}")))
    }
}
