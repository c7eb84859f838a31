//! Overwrites the start of a function with a jump.

use std::ffi::{CStr, c_void};

use memory_backend::PAGE_SIZE;

use super::error::StartError;
use super::objects::{Libc, size_of_function};
use super::raw::{as_io, syscall, word};

/// `jmp [rip]`, and then the address.
const JUMP: [u8; 6] = [0xFF, 0x25, 0, 0, 0, 0];
const BYTES: usize = JUMP.len() + 8;

pub struct Patch {
    function: *mut c_void,
    hook: *const c_void,
}

impl Patch {
    pub fn of_function(
        libc: Libc,
        name: &'static CStr,
        hook: *const c_void,
    ) -> Result<Self, StartError> {
        let function = libc.symbol(name)?;
        match size_of_function(function) >= Some(BYTES as u64) {
            true => Ok(Self { function, hook }),
            false => Err(StartError::TooShort(name)),
        }
    }

    /// For the loader's `function` that does nothing. The padding after it is the room.
    pub fn of_empty(function: *mut c_void, hook: extern "C" fn()) -> Result<Self, StartError> {
        const END_BRANCH: [u8; 4] = [0xF3, 0x0F, 0x1E, 0xFA];
        /// All that the instructions for padding are made of.
        const PADDING: &[u8] = b"\x00\x0F\x1F\x2E\x40\x44\x66\x80\x84\x90\xCC";
        // SAFETY: the loader has named it, so it is code.
        let (code, hook) = (unsafe { function.cast::<[u8; BYTES]>().read() }, hook as _);
        match code.strip_prefix(&END_BRANCH).unwrap_or(&code) {
            [0xC3, rest @ ..] if rest.iter().all(|byte| PADDING.contains(byte)) => {
                Ok(Self { function, hook })
            }
            _ => Err(StartError::Breakpoint),
        }
    }

    /// # Safety
    /// No thread is in the function, and the hook can stand in for it.
    pub unsafe fn apply(&self) -> Result<(), StartError> {
        let start = self.function.addr() - self.function.addr() % PAGE_SIZE;
        let len = self.function.addr() + BYTES - start;
        let protect = |extra| {
            let protection = word(libc::PROT_READ | libc::PROT_EXEC | extra);
            // SAFETY: the pages are code, and stay so.
            match unsafe { syscall(libc::SYS_mprotect, [start, len, protection]) } {
                0 => Ok(()),
                error => Err(StartError::Redirect(as_io(error))),
            }
        };
        protect(libc::PROT_WRITE)?;
        // SAFETY: the function has room.
        unsafe {
            self.function.cast::<[u8; 6]>().write(JUMP);
            (self.function.byte_add(JUMP.len()).cast::<*const c_void>()).write_unaligned(self.hook);
        }
        protect(0)
    }
}
