//! The parts of libc that the hooks keep in step, as the functions that they replace did.

use std::ffi::{c_int, c_void};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use memory_backend::PAGE_SIZE;

use super::error::StartError;
use super::mapping::Stack;
use super::objects::Libc;
use super::raw::{address, int, syscall, thread_pointer};

const SEQUENCES_SIGNATURE: usize = 0x5305_3053;
const UNREGISTER: usize = 1;

#[derive(Clone, Copy)]
pub struct Glibc {
    pub layout: Layout,
    /// The address of `__curbrk`.
    current_break: usize,
    /// Of the thread's id in its control block.
    id_offset: usize,
    /// The offset and the size of the thread's area for restartable sequences.
    sequences: Option<(isize, usize)>,
    /// The address of the loader's `_r_debug`.
    debug: usize,
    /// The address of `__libc_single_threaded`.
    single_threaded: usize,
}

/// The bytes of a thread's storage that lie below and above its thread pointer.
#[derive(Clone, Copy)]
pub struct Layout {
    pub(super) below: usize,
    pub(super) above: usize,
}

/// `struct r_debug`
#[repr(C)]
pub(super) struct Debug {
    version: c_int,
    objects: *const c_void,
    pub breakpoint: *mut c_void,
    pub state: c_int,
}

impl Glibc {
    pub(super) fn of(libc: Libc) -> Result<Self, StartError> {
        type Info = unsafe extern "C" fn(&mut usize, &mut usize);
        let info = libc.symbol(c"_dl_get_tls_static_info")?;
        let above = libc.symbol(c"_thread_db_sizeof_pthread")?.cast::<u32>();
        // A descriptor for debuggers, which has the offset last.
        let id = libc.symbol(c"_thread_db_pthread_tid")?.cast::<[u32; 3]>();
        let sequences = libc
            .symbol(c"__rseq_offset")
            .ok()
            .zip(libc.symbol(c"__rseq_size").ok());
        // libc uses the program's copies of these, if that has any.
        let current_break = Libc::FIRST_DEFINITION.symbol(c"__curbrk")?;
        let single_threaded = Libc::FIRST_DEFINITION.symbol(c"__libc_single_threaded")?;
        let (mut size, mut alignment) = (0, 0);
        // SAFETY: these are their types, which sanitizers and debuggers also rely on.
        unsafe {
            std::mem::transmute::<*mut c_void, Info>(info)(&mut size, &mut alignment);
            let (below, above) = (size - *above as usize, *above as usize);
            Ok(Self {
                layout: Layout { below, above },
                current_break: address(current_break),
                id_offset: (*id)[2] as usize,
                sequences: sequences.map(|(at, size)| (*at.cast(), *size.cast::<u32>() as usize)),
                debug: address(libc.symbol(c"_r_debug")?),
                single_threaded: address(single_threaded),
            })
        }
    }

    /// Whether libc has never started a thread.
    pub fn is_single_threaded(&self) -> bool {
        // SAFETY: it is libc's flag, which is set before a second thread can read it.
        unsafe { with_exposed_provenance::<u8>(self.single_threaded).read() != 0 }
    }

    pub(super) fn loader(&self) -> Debug {
        // SAFETY: it is the loader's structure, which is read at the start or under its lock.
        unsafe { with_exposed_provenance::<Debug>(self.debug).read() }
    }

    pub(super) fn note_break(&self, now: usize) {
        // SAFETY: `sbrk` expects to find the break there.
        unsafe { with_exposed_provenance_mut::<usize>(self.current_break).write(now) }
    }

    /// The address of the word that the kernel clears when the calling thread ends. A kernel that
    /// will not tell leaves the usual place.
    pub fn id_word(&self) -> usize {
        match rustix::thread::get_clear_child_tid_address() {
            Ok(word) => word.map_or(0, |word| address(word.as_ptr())),
            Err(_) => thread_pointer() + self.id_offset,
        }
    }

    /// Runs `fork` on a `stack`, and does for the calling thread what libc's `_Fork` would.
    pub fn fork(&self, stack: &mut Stack, fork: extern "C" fn() -> isize) -> isize {
        let (thread, id_word) = (thread_pointer(), self.id_word());
        let (mut robust, mut robust_len) = (0usize, 0usize);
        let robust_list = [0, address(&raw mut robust), address(&raw mut robust_len)];
        // SAFETY: both are valid for writing.
        unsafe { syscall(libc::SYS_get_robust_list, robust_list) };

        // The kernel writes to this area of its own accord, and there will be no pager to wait for.
        let set_sequences = |(offset, size): (isize, usize), flags| {
            let area = thread.wrapping_add_signed(offset);
            // SAFETY: it is libc's area. The call fails if that was not registered so.
            unsafe {
                syscall(
                    libc::SYS_rseq,
                    [area, size.max(32), flags, SEQUENCES_SIGNATURE],
                ) == 0
            }
        };
        let sequences = self.sequences.filter(|&it| set_sequences(it, UNREGISTER));
        let result = stack.run(fork);
        sequences.map(|area| set_sequences(area, 0));
        if result == 0 {
            // SAFETY: this is what libc and the kernel do between them: the thread learns its new id,
            // and holds no robust mutex. That list's head, and the link before it, point to the head.
            unsafe {
                let id = int(syscall(libc::SYS_set_tid_address, [id_word]).cast_unsigned());
                with_exposed_provenance_mut::<c_int>(thread + self.id_offset).write(id);
                if robust != 0 {
                    let head = with_exposed_provenance_mut::<usize>(robust);
                    if (thread..thread + PAGE_SIZE).contains(&robust) {
                        head.sub(1).write(robust);
                        head.write(robust);
                    }
                    syscall(libc::SYS_set_robust_list, [robust, robust_len]);
                }
            }
        }
        result
    }
}
