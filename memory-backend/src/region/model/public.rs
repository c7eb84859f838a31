//! The public pages of a run. The first is a kernel's code, and the others are all one page of a file.
//! The bytes that the users own are zeros in both.

use std::io;

use crate::{KernelCode, Memory, Origin, PAGE_SIZE, PublicFiles, Recency};

const CODE_PAGE: usize = 0;
/// Where the users' bytes start in a page.
pub(super) const OWNED: usize = 8;

fn page(byte: u8) -> [u8; PAGE_SIZE] {
    std::array::from_fn(|at| if at < 2 * OWNED { 0 } else { byte })
}

pub(super) fn load(memory: &impl Memory, pages: usize) {
    let (code, file, mut files) = (page(0xC3), page(0xF1), PublicFiles::default());
    files.add(&file);
    memory.set_public_files(files);
    memory.set_kernel_code(KernelCode::new(CODE_PAGE * PAGE_SIZE, &code));
    for number in 0..pages {
        let (bytes, origin) = match number {
            CODE_PAGE => (&code, Origin::Kernel),
            _ => (&file, Origin::File),
        };
        let mut buffer = memory.buffer(PAGE_SIZE).unwrap();
        buffer.copy_from_slice(bytes);
        (buffer.store_public(0..PAGE_SIZE, number * PAGE_SIZE, origin)).unwrap();
    }
}

pub(super) fn is_of_a_file(bytes: &[u8]) -> bool {
    *bytes == page(0xF1)
}

pub(super) fn is_public(number: usize, bytes: &[u8]) -> bool {
    number == CODE_PAGE || is_of_a_file(bytes)
}

/// Reports so many pages as used, whatever their state.
pub(super) struct AllInUse(pub(super) usize);

impl Recency for AllInUse {
    fn report(&mut self, touched: &mut dyn FnMut(usize)) -> io::Result<()> {
        (0..self.0).for_each(touched);
        Ok(())
    }
}
