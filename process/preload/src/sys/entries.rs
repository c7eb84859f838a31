//! Where the program enters the library. Two tables say which system call each of libc's functions
//! stands for, and so make every [`Call`].
//!
//! Most functions are redirected: their first instruction becomes a jump. Unlike a symbol of the same
//! name, that also catches libc's calls to itself: `malloc`'s mappings, threads' stacks, `fork` and
//! `posix_spawn`. Those in which a thread can be cancelled are hidden by name instead.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::sync::OnceLock;

use super::call::Call;
use super::error::StartError;
use super::glibc::Glibc;
use super::hidden::{self, Hidden, Returns};
use super::objects::Libc;
use super::patch::Patch;
use super::raw::{address, as_libc, failure, int, six, word};

/// What runs in libc's place. Each returns a result in the kernel's form.
pub struct Hooks {
    /// For a redirected function, and for `syscall`.
    pub any: fn(Call<'_>) -> isize,
    /// For a hidden function that may lengthen a file.
    pub growth: fn(Call<'_>) -> isize,
    /// For one that waits for a child.
    pub wait: fn(Call<'_>) -> isize,
    /// `_Fork`.
    pub fork: fn() -> isize,
    /// `_exit`. It needs less stack than `any`, which matters in a signal's handler.
    pub exit: fn(c_int) -> !,
    /// The loader calls it before and after it changes its list, with `r_debug`'s state.
    pub loader: fn(c_int),
}

static INSTALLED: OnceLock<(Hooks, Glibc)> = OnceLock::new();

fn installed() -> &'static (Hooks, Glibc) {
    INSTALLED.get().expect("it is set before any redirection")
}

/// The patches, with every look-up and allocation done beforehand.
pub struct Redirection {
    glibc: Glibc,
    patches: &'static [Patch],
}

impl Redirection {
    pub(super) fn find(libc: Libc, glibc: Glibc) -> Result<Self, StartError> {
        let others: [(&CStr, *const c_void); 3] = [
            (c"brk", brk as _),
            (c"_Fork", fork as _),
            (c"_exit", exit as _),
        ];
        // Only newer libcs have `mseal`.
        let is_there =
            |&(name, _): &(&'static CStr, _)| name != c"mseal" || libc.symbol(name).is_ok();
        let functions = redirected().filter(is_there).chain(others);
        let patches = functions.map(|(name, hook)| Patch::of_function(libc, name, hook));
        let patches = patches.chain([Patch::of_empty(glibc.loader().breakpoint, loader)]);
        let patches = patches.collect::<Result<Vec<_>, _>>()?.leak();
        Ok(Self { glibc, patches })
    }

    /// It neither allocates nor frees, unless it fails.
    pub fn install(self, hooks: Hooks) -> Result<(), StartError> {
        INSTALLED.get_or_init(|| (hooks, self.glibc));
        // SAFETY: it is made only at the start, when this namespace has one thread. Each hook has
        // its function's type.
        self.patches
            .iter()
            .try_for_each(|patch| unsafe { patch.apply() })
    }
}

/// # Safety
/// As for [`Call::new`].
unsafe fn enter(number: c_long, arguments: &[usize]) -> isize {
    // SAFETY: the caller vouches for it.
    (installed().0.any)(unsafe { Call::new(number, arguments, None) })
}

/// The kernel ignores the high half of an argument that is an `int`.
macro_rules! redirected {
    ($($name:literal($($argument:ident),*) = $number:tt($($given:expr),*);)*) => {
        fn redirected() -> impl Iterator<Item = (&'static CStr, *const c_void)> {
            [$({
                unsafe extern "C" fn hook($($argument: usize),*) -> isize {
                    #[allow(unused_imports, unused_braces, reason = "not every number is a constant")]
                    let number = { use libc::*; $number };
                    // SAFETY: the program vouches for its call.
                    as_libc(unsafe { enter(number, &[$($given),*]) })
                }
                ($name, hook as *const c_void)
            }),*].into_iter()
        }
    };
}

/// An `int`, for a call whose own argument is wider.
fn widened(argument: usize) -> usize {
    word(int(argument))
}

/// The last argument of `mremap` is there only with some flags.
fn target(flags: usize, to: usize) -> usize {
    let has_target = int(flags) & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) != 0;
    if has_target { to } else { 0 }
}

redirected! {
    c"mmap"(at, len, access, flags, file, offset) =
        SYS_mmap(at, len, widened(access), widened(flags), widened(file), offset);
    c"munmap"(at, len) = SYS_munmap(at, len);
    c"madvise"(at, len, advice) = SYS_madvise(at, len, advice);
    c"mprotect"(at, len, access) = SYS_mprotect(at, len, widened(access));
    c"mseal"(at, len, flags) = SYS_mseal(at, len, flags);
    c"mlock"(at, len) = SYS_mlock(at, len);
    c"mlock2"(at, len, flags) = SYS_mlock2(at, len, flags);
    c"munlock"(at, len) = SYS_munlock(at, len);
    c"mlockall"(flags) = SYS_mlockall(widened(flags));
    c"munlockall"() = SYS_munlockall();
    c"shmat"(id, at, flags) = SYS_shmat(id, at, flags);
    c"shmget"(key, len, flags) = SYS_shmget(key, len, flags);
    c"memfd_create"(name, flags) = SYS_memfd_create(name, flags);
    c"vmsplice"(pipe, parts, count, flags) = SYS_vmsplice(pipe, parts, count, flags);
    c"setsockopt"(socket, level, option, value, len) = SYS_setsockopt(socket, level, option, value, len);
    c"execve"(path, arguments, variables) = SYS_execve(path, arguments, variables);
    c"execveat"(folder, path, arguments, variables, flags) =
        SYS_execveat(folder, path, arguments, variables, flags);
    c"getrlimit"(resource, old) = SYS_prlimit64(0, resource, 0, old);
    c"setrlimit"(resource, new) = SYS_prlimit64(0, resource, new, 0);
    c"prlimit"(process, resource, new, old) = SYS_prlimit64(process, resource, new, old);
    c"prctl"(option, b, c, d, e) = SYS_prctl(option, b, c, d, e);
    c"mremap"(at, old, new, flags, to) = SYS_mremap(at, old, new, widened(flags), target(flags, to));
    c"fexecve"(file, arguments, variables) =
        SYS_execveat(file, address(c""), arguments, variables, word(libc::AT_EMPTY_PATH));
    c"pkey_mprotect"(at, len, access, key) =
        { if int(key) == -1 { SYS_mprotect } else { SYS_pkey_mprotect } }
        (at, len, widened(access), widened(key));
    // As libc's does, it reads six arguments however many were passed.
    c"syscall"(number, a, b, c, d, e, f) = { number.cast_signed() as i64 }(a, b, c, d, e, f);
}

unsafe extern "C" fn brk(wanted: usize) -> isize {
    // SAFETY: the program vouches for its call.
    let now = unsafe { enter(libc::SYS_brk, &[wanted]) }.cast_unsigned();
    installed().1.note_break(now);
    as_libc(failure(if now < wanted { libc::ENOMEM } else { 0 }))
}

extern "C" fn fork() -> isize {
    as_libc((installed().0.fork)())
}

extern "C" fn exit(status: c_int) -> ! {
    (installed().0.exit)(status)
}

extern "C" fn loader() {
    let (hooks, glibc) = installed();
    (hooks.loader)(glibc.loader().state);
}

/// The definitions that ours hide, by [`Function`]. The pager's copy of the library has none, and
/// makes the system calls itself.
static NEXT: OnceLock<[usize; NAMES.len()]> = OnceLock::new();

pub(super) fn find_hidden() {
    NEXT.get_or_init(|| NAMES.map(hidden::find));
}

macro_rules! hidden {
    ($($hook:ident: $name:ident($($own:ident),*) -> $returns:ident = $number:ident($($given:expr),*);)*) => {
        #[allow(non_camel_case_types)]
        enum Function { $($name),* }

        const NAMES: [&CStr; [$(Function::$name),*].len()] = [$(
            match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            }
        ),*];

        $(
            #[unsafe(no_mangle)]
            #[inline(never)]
            unsafe extern "C-unwind" fn $name($($own: usize),*) -> isize {
                let (arguments, returns) = (six(&[$($own),*]), Returns::$returns);
                let function = NEXT.get().map_or(0, |next| next[Function::$name as usize]);
                let hidden = (function != 0).then_some(Hidden { function, arguments, returns });
                // SAFETY: the program vouches for its call.
                let call = unsafe { Call::new(libc::$number, &[$($given),*], hidden) };
                returns.convert(match INSTALLED.get() {
                    Some((hooks, _)) => (hooks.$hook)(call),
                    None => call.pass(),
                })
            }
        )*
    };
}

hidden! {
    growth: write(file, bytes, len) -> Size = SYS_write(file, bytes, len);
    growth: pwrite(file, bytes, len, at) -> Size = SYS_pwrite64(file, bytes, len, at);
    growth: pwrite64(file, bytes, len, at) -> Size = SYS_pwrite64(file, bytes, len, at);
    growth: writev(file, parts, count) -> Size = SYS_writev(file, parts, count);
    growth: pwritev(file, parts, count, at) -> Size = SYS_pwritev(file, parts, count, at);
    growth: pwritev64(file, parts, count, at) -> Size = SYS_pwritev(file, parts, count, at);
    growth: pwritev2(file, parts, count, at, flags) -> Size =
        SYS_pwritev2(file, parts, count, at, 0, flags);
    growth: pwritev64v2(file, parts, count, at, flags) -> Size =
        SYS_pwritev2(file, parts, count, at, 0, flags);
    growth: sendfile(file, source, from, len) -> Size = SYS_sendfile(file, source, from, len);
    growth: sendfile64(file, source, from, len) -> Size = SYS_sendfile(file, source, from, len);
    growth: splice(source, from, file, at, len, flags) -> Size =
        SYS_splice(source, from, file, at, len, flags);
    growth: copy_file_range(source, from, file, at, len, flags) -> Size =
        SYS_copy_file_range(source, from, file, at, len, flags);
    growth: ftruncate(file, len) -> Int = SYS_ftruncate(file, len);
    growth: ftruncate64(file, len) -> Int = SYS_ftruncate(file, len);
    growth: fallocate(file, mode, at, len) -> Int = SYS_fallocate(file, mode, at, len);
    growth: fallocate64(file, mode, at, len) -> Int = SYS_fallocate(file, mode, at, len);
    growth: posix_fallocate(file, at, len) -> Error = SYS_fallocate(file, 0, at, len);
    growth: posix_fallocate64(file, at, len) -> Error = SYS_fallocate(file, 0, at, len);
    wait: wait4(child, status, flags, usage) -> Int = SYS_wait4(child, status, flags, usage);
    wait: waitid(kind, id, about, flags) -> Int = SYS_waitid(kind, id, about, flags);
}

/// These are other forms of `wait4`.
macro_rules! waits {
    ($($name:ident($($own:ident),*) = ($($given:expr),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($own: usize),*) -> isize {
            // SAFETY: the program vouches for its call.
            unsafe { wait4($($given),*) }
        }
    )*};
}

waits! {
    wait(status) = (usize::MAX, status, 0, 0);
    wait3(status, flags, usage) = (usize::MAX, status, flags, usage);
    waitpid(child, status, flags) = (child, status, flags, 0);
}
