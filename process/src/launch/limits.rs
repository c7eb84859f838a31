//! The limits on address space and on data count a program's ciphertext beside its own mappings.
//! So the kernel is given more than the program asks for, and the program is told what is its own.

/// For the pager's code, tables and first piece of arena.
const PAGER_BYTES: u64 = 64 << 20;
const UNLIMITED: u64 = u64::MAX;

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
