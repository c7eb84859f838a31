//! The entropy device (5.4), on the host kernel's generator.

mod backend;
mod device;
mod request;
