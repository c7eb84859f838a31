//! Reads the program's strings as the kernel would: a bad pointer is an error, and no crash.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::with_exposed_provenance;

use memory_backend::PAGE_SIZE;

use super::raw::is_readable;

/// The program leaves them alone for as long as it is in its call.
#[derive(Clone, Default)]
pub struct Reader<'call> {
    /// Pages that were readable a moment ago: a list's, and a string's.
    pages: [usize; 2],
    call: PhantomData<&'call ()>,
}

impl<'call> Reader<'call> {
    fn can_read(&mut self, which: usize, address: usize) -> bool {
        let page = address / PAGE_SIZE + 1;
        let is_readable = self.pages[which] == page || is_readable(address);
        if is_readable {
            self.pages[which] = page;
        }
        is_readable
    }

    pub fn string(&mut self, start: usize) -> Option<&'call CStr> {
        let mut readable = (start..=usize::MAX).take_while(|&at| self.can_read(1, at));
        // SAFETY: each byte can be read, and so can all before it.
        unsafe {
            readable.find(|&at| with_exposed_provenance::<u8>(at).read() == 0)?;
            Some(CStr::from_ptr(with_exposed_provenance(start)))
        }
    }

    /// A bad string is `None`.
    pub fn list(mut self, list: usize) -> impl Iterator<Item = Option<&'call CStr>> + Clone {
        let words = (list..).step_by(8).take_while(move |_| list != 0);
        words.map_while(move |at| {
            if !self.can_read(0, at) || !self.can_read(0, at + 7) {
                return Some(None);
            }
            // SAFETY: the word can be read.
            let start = unsafe { with_exposed_provenance::<usize>(at).read_unaligned() };
            (start != 0).then(|| self.string(start))
        })
    }
}
