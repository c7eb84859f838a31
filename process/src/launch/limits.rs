//! The limits on address space and on data count a program's ciphertext beside its own mappings.
//! So the kernel is given more than the program asks for, and the program is told what is its own.
//!
//! A limit also holds the *tag* that a program's processes inherit, and are known by.

use std::hash::{BuildHasher, RandomState};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The limit that holds the tag. Linux has not enforced it since 2.4.
pub const TAG: Resource = Resource::Locks;

/// For the pager's code, tables and first piece of arena.
const PAGER_BYTES: u64 = 64 << 20;
const UNLIMITED: u64 = u64::MAX;

/// A random tag that the hard limit allows.
pub fn new_tag() -> u64 {
    let half = getrlimit(TAG).maximum.unwrap_or(1 << 62) / 2;
    half + RandomState::new().hash_one(()) % half.max(1)
}

/// Tags the calling process, and all that it starts.
pub fn set_tag(tag: u64) -> std::io::Result<()> {
    let (current, maximum) = (Some(tag), getrlimit(TAG).maximum);
    Ok(setrlimit(TAG, Rlimit { current, maximum })?)
}

/// Whether the limit with this number counts the arena.
pub fn counts_the_arena(resource: u32) -> bool {
    [libc::RLIMIT_AS, libc::RLIMIT_DATA].contains(&resource)
}

/// The kernel's limit that leaves a program `own` bytes.
pub fn for_the_kernel(own: u64) -> u64 {
    own.saturating_mul(2).saturating_add(PAGER_BYTES)
}

/// What the kernel's `limit` leaves a program.
pub fn for_the_program(limit: u64) -> u64 {
    match limit {
        UNLIMITED => UNLIMITED,
        _ => limit.saturating_sub(PAGER_BYTES) / 2,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_reads_back_what_it_set_and_may_set_what_it_read() {
        let mut rng = fastrand::Rng::with_seed(64);
        for own in (0..1000).map(|_| rng.u64(..1 << 62) >> rng.u32(..62)) {
            assert_eq!(for_the_program(for_the_kernel(own)), own);
            let limit = own + PAGER_BYTES;
            assert!(for_the_kernel(for_the_program(limit)) <= limit);
        }
        assert_eq!(for_the_program(for_the_kernel(UNLIMITED)), UNLIMITED);
    }
}
