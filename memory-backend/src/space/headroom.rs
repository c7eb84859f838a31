//! Mappings that are held in reserve. The pager needs a few to seal a page, also when the program
//! has used up `vm.max_map_count`.

use std::io;

use crate::sys::foreign::{Program, pages_of};
use crate::sys::mapping::Mapping;

const MAPPINGS: usize = 24;

pub(super) struct Headroom {
    program: Program,
    /// Its pages differ in protection, so the kernel counts each.
    mapping: Mapping,
}

impl Headroom {
    pub(super) fn new(program: Program) -> io::Result<Self> {
        let mapping = Mapping::anonymous(MAPPINGS)?;
        let headroom = Self { program, mapping };
        headroom.take();
        Ok(headroom)
    }

    /// As many as there are to be had.
    fn take(&self) {
        for page in pages_of(&self.mapping).skip(1).step_by(2) {
            let _ = self
                .program
                .call_on(libc::SYS_mprotect, &(page..page + 1), libc::PROT_NONE);
        }
    }

    /// If `work` fails, gives the mappings up for a second try.
    pub(super) fn lend<T, E>(&self, mut work: impl FnMut() -> Result<T, E>) -> Result<T, E> {
        work().or_else(|_| {
            let _ = self.program.make_writable(&pages_of(&self.mapping));
            let result = work();
            self.take();
            result
        })
    }
}
