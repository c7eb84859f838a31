//! The first copy of the library: what runs in place of libc's functions, on the program's threads.
//!
//! Each function's first instruction becomes a jump. Unlike a symbol of the same name, that also
//! catches libc's calls to itself: `malloc`'s mappings, threads' stacks, `fork` and `posix_spawn`.

mod calls;
pub mod environment;
mod exec;
mod fork;
mod lending;
mod limits;
mod memory;
mod plugins;
mod seccomp;
pub mod shared;
pub mod threads;
mod wait;

use std::ffi::{CStr, c_void};
use std::fmt::Display;
use std::ops::Range;
use std::ptr::with_exposed_provenance;
use std::sync::OnceLock;

use process::launch::Settings;

use crate::mailbox::{Mailbox, Request};
use crate::message::Line;
use crate::objects::Libc;
use crate::patch::Patch;
use environment::Ours;

/// What the hooks need to know.
struct Context {
    mailbox: &'static Mailbox,
    ours: Ours,
    settings: Settings,
    /// The addresses of both copies of this library, and of the second's libc.
    own_code: Vec<Range<usize>>,
    internals: Internals,
}

impl Context {
    /// Whether libc has never started a thread.
    fn is_single_threaded(&self) -> bool {
        // SAFETY: it is libc's flag, which is set before a second thread can read it.
        unsafe { with_exposed_provenance::<u8>(self.internals.single_threaded).read() != 0 }
    }
}

/// Tells the user of an error, also if the program has closed its stderr.
fn complain(cause: impl Display) {
    let Context {
        mailbox, settings, ..
    } = context();
    let line = Line::error(cause);
    let user_has_seen_it = line.show(2, settings.stderr);
    let _turn = mailbox.turn();
    // SAFETY: it is this thread's turn.
    unsafe {
        mailbox.line.get().write(line);
        mailbox.send(Request::Report(user_has_seen_it));
    }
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
    /// The address of `__libc_single_threaded`.
    single_threaded: usize,
}

static CONTEXT: OnceLock<Context> = OnceLock::new();

fn context() -> &'static Context {
    CONTEXT.get().expect("it is set before any hook")
}

/// Everything that needs a look-up or an allocation, done beforehand.
pub struct Hooks {
    ours: Ours,
    settings: Settings,
    own_code: Vec<Range<usize>>,
    internals: Internals,
    patches: Vec<Patch>,
}

impl Hooks {
    pub fn find(
        libc: Libc,
        ours: Ours,
        settings: Settings,
        own_code: Vec<Range<usize>>,
    ) -> Result<Self, String> {
        let others: [(&CStr, *const c_void); 7] = [
            (c"mremap", memory::mremap as _),
            (c"brk", memory::brk as _),
            (c"syscall", calls::syscall as _),
            (c"_Fork", fork::fork as _),
            (c"_exit", fork::exit as _),
            (c"fexecve", exec::fexecve as _),
            (c"pkey_mprotect", memory::pkey_mprotect as _),
        ];
        // Only newer libcs have `mseal`.
        let is_missing = |name| name == c"mseal" && libc.symbol(name).is_err();
        let replacements = calls::hooks()
            .filter(|&(name, _)| !is_missing(name))
            .chain(others);
        let patch = |(name, hook)| Patch::of_function(libc.symbol(name)?, hook, name);
        let mut patches = replacements.map(patch).collect::<Result<Vec<_>, _>>()?;
        // SAFETY: the names are valid. libc uses the program's copies, if that has any.
        let [current_break, single_threaded] = [c"__curbrk", c"__libc_single_threaded"]
            .map(|name| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) });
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
                single_threaded: single_threaded.expose_provenance(),
            }
        };
        patches.push(plugins::patch(internals.debug)?);
        threads::prepare()?;
        wait::prepare();
        shared::growth::prepare();
        Ok(Self {
            ours,
            settings,
            own_code,
            internals,
            patches,
        })
    }

    /// It neither allocates nor frees, unless it fails.
    pub fn install(self, mailbox: &'static Mailbox) -> Result<(), String> {
        let Self {
            ours,
            settings,
            own_code,
            internals,
            patches,
        } = self;
        CONTEXT.get_or_init(|| Context {
            mailbox,
            ours,
            settings,
            own_code,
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
