//! Overwrites the start of a function with a jump.

use std::ffi::{CStr, c_void};
use std::io;

use crate::objects::size_of_function;
use crate::sys::{self, PAGE_SIZE, word};

/// `jmp [rip]`, and then the address.
const JUMP: [u8; 6] = [0xFF, 0x25, 0, 0, 0, 0];
pub const BYTES: usize = JUMP.len() + 8;

pub struct Patch {
    pub function: *mut c_void,
    pub hook: *const c_void,
}

impl Patch {
    pub fn of_function(
        function: *mut c_void,
        hook: *const c_void,
        name: &CStr,
    ) -> Result<Self, String> {
        let has_room = size_of_function(function).is_some_and(|size| size >= BYTES as u64);
        (has_room.then_some(Self { function, hook }))
            .ok_or_else(|| format!("libc's {} is too short to redirect", name.to_string_lossy()))
    }

    /// # Safety
    /// No thread is in the function, which has room, and the hook can stand in for it.
    pub unsafe fn apply(&self) -> io::Result<()> {
        let start = self.function.addr() - self.function.addr() % PAGE_SIZE;
        let len = self.function.addr() + BYTES - start;
        let protect = |extra| {
            let protection = word(libc::PROT_READ | libc::PROT_EXEC | extra);
            // SAFETY: the pages are code, and stay so.
            match unsafe { sys::call(libc::SYS_mprotect, [start, len, protection]) } {
                0 => Ok(()),
                error => Err(io::Error::from_raw_os_error(-sys::int(error))),
            }
        };
        protect(libc::PROT_WRITE)?;
        // SAFETY: the caller vouches for the room.
        unsafe {
            self.function.cast::<[u8; 6]>().write(JUMP);
            (self.function.byte_add(JUMP.len()).cast::<*const c_void>()).write_unaligned(self.hook);
        }
        protect(0)
    }
}
