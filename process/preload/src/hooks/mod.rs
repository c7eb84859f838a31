//! The first copy of the library: what runs in place of libc's functions, on the program's threads.
//!
//! Each function's first instruction becomes a jump. Unlike a symbol of the same name, that also
//! catches libc's calls to itself: `malloc`'s mappings, threads' stacks, `fork` and `posix_spawn`.

pub mod exec;
mod fork;
mod memory;
mod patch;
mod plugins;
pub mod threads;

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;

use crate::mailbox::Mailbox;
use crate::objects::Libc;
use crate::sys;
use exec::Settings;
use patch::Patch;

/// What the hooks need to know.
struct Context {
    mailbox: &'static Mailbox,
    settings: Settings,
    internals: Internals,
}

/// The parts of libc that the hooks keep in step, as the functions that they replace did.
#[derive(Clone, Copy)]
struct Internals {
    /// The address of `__curbrk`.
    current_break: usize,
    /// Of the thread's id in its control block.
    id_offset: usize,
    /// The offset and the size of the thread's area for restartable sequences.
    sequences: Option<(isize, usize)>,
    /// The address of the loader's `_r_debug`.
    debug: usize,
}

static CONTEXT: OnceLock<Context> = OnceLock::new();

fn context() -> &'static Context {
    CONTEXT.get().expect("it is set before any hook")
}

/// Everything that needs a look-up or an allocation, done beforehand.
pub struct Hooks {
    pub settings: Settings,
    internals: Internals,
    patches: Vec<Patch>,
}

impl Hooks {
    pub fn find(libc: Libc, settings: Settings) -> Result<Self, String> {
        let replacements: [(&CStr, *const c_void); 16] = [
            (c"mmap", memory::mmap as _),
            (c"munmap", memory::munmap as _),
            (c"mremap", memory::mremap as _),
            (c"madvise", memory::madvise as _),
            (c"brk", memory::brk as _),
            (c"mlock", memory::mlock as _),
            (c"mlock2", memory::mlock2 as _),
            (c"munlock", memory::munlock as _),
            (c"mlockall", memory::mlockall as _),
            (c"munlockall", memory::munlockall as _),
            (c"syscall", memory::syscall as _),
            (c"_Fork", fork::fork as _),
            (c"_exit", fork::exit as _),
            (c"execve", exec::execve as _),
            (c"execveat", exec::execveat as _),
            (c"fexecve", exec::fexecve as _),
        ];
        let patch = |(name, hook)| Patch::of_function(libc.symbol(name)?, hook, name);
        let mut patches = replacements
            .into_iter()
            .map(patch)
            .collect::<Result<Vec<_>, _>>()?;
        // SAFETY: the name is valid. libc uses the program's copy, if that has one.
        let current_break = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__curbrk".as_ptr()) };
        let debug = libc.symbol(c"_r_debug")?;
        let sequences = libc
            .symbol(c"__rseq_offset")
            .and_then(|at| Ok((at, libc.symbol(c"__rseq_size")?)));
        // SAFETY: these are their types. A descriptor for debuggers has the offset last of three.
        let internals = unsafe {
            Internals {
                current_break: current_break.expose_provenance(),
                id_offset: libc
                    .symbol(c"_thread_db_pthread_tid")?
                    .cast::<[u32; 3]>()
                    .read()[2] as usize,
                sequences: sequences.ok().map(|(at, size)| {
                    (
                        at.cast::<isize>().read(),
                        size.cast::<u32>().read() as usize,
                    )
                }),
                debug: debug.expose_provenance(),
            }
        };
        patches.push(plugins::patch(internals.debug)?);
        threads::prepare()?;
        Ok(Self {
            settings,
            internals,
            patches,
        })
    }

    /// It neither allocates nor frees, unless it fails.
    pub fn install(self, mailbox: &'static Mailbox) -> Result<(), String> {
        let Self {
            settings,
            internals,
            patches,
        } = self;
        CONTEXT.get_or_init(|| Context {
            mailbox,
            settings,
            internals,
        });
        // SAFETY: there is no other thread in this namespace, and each hook has its function's type.
        (patches
            .leak()
            .iter()
            .try_for_each(|patch| unsafe { patch.apply() }))
        .map_err(|error| format!("cannot redirect libc's functions: {error}"))
    }
}

pub fn close(descriptor: c_int) {
    if descriptor >= 0 {
        // SAFETY: the caller owns it.
        unsafe { sys::call(libc::SYS_close, [sys::word(descriptor)]) };
    }
}
