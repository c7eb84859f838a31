//! A system call of the program's, and the ways in which a hook may alter it.

use std::ffi::{CStr, c_int, c_long};
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_HUGETLB};
use memory_backend::PAGE_SIZE;

use super::hidden::Hidden;
use super::kernel::segment_bytes;
use super::mapping::Fresh;
use super::raw::{address, int, is_error, is_readable, six, syscall, syscall_as_program, word};
use super::strings::Reader;

/// A call that the program is in. Its results are the kernel's: an error is negated.
pub struct Call<'hook> {
    number: c_long,
    arguments: [usize; 6],
    /// The function that makes it, if that is not left to the kernel alone.
    hidden: Option<Hidden>,
    hook: PhantomData<&'hook *const ()>,
}

impl Call<'_> {
    /// # Safety
    /// The call's own conditions hold, and those of `hidden`. No other thread changes or unmaps
    /// what it points to.
    pub(super) unsafe fn new(number: c_long, arguments: &[usize], hidden: Option<Hidden>) -> Self {
        Self {
            number,
            arguments: six(arguments),
            hidden,
            hook: PhantomData,
        }
    }

    pub fn number(&self) -> c_long {
        self.number
    }

    pub fn arguments(&self) -> [usize; 6] {
        self.arguments
    }

    /// Makes it as it is.
    pub fn pass(self) -> isize {
        // SAFETY: the program vouches for its call.
        unsafe {
            match self.hidden {
                Some(hidden) => hidden.call(),
                None => syscall_as_program(self.number, self.arguments),
            }
        }
    }

    /// Makes a `wait4` or a `waitid`, with other options.
    pub fn wait(mut self, change: impl FnOnce(c_int) -> c_int) -> isize {
        assert!(matches!(self.number, libc::SYS_wait4 | libc::SYS_waitid));
        let nth = if self.number == libc::SYS_wait4 { 2 } else { 3 };
        self.arguments[nth] = word(change(int(self.arguments[nth])));
        if let Some(hidden) = &mut self.hidden {
            hidden.arguments[nth] = self.arguments[nth];
        }
        self.pass()
    }

    /// Makes an `mprotect` for at most `len` bytes.
    pub fn protect_only(&self, len: usize) -> isize {
        assert!([libc::SYS_mprotect, libc::SYS_pkey_mprotect].contains(&self.number));
        let mut arguments = self.arguments;
        arguments[1] = arguments[1].min(len);
        Self { arguments, ..*self }.pass()
    }

    /// The process, the resource, and the addresses of the new limit and the old.
    pub fn as_prlimit(&self) -> Option<[usize; 4]> {
        let [a, b, c, d, ..] = self.arguments;
        match self.number {
            libc::SYS_prlimit64 => Some([a, b, c, d]),
            libc::SYS_setrlimit => Some([0, a, b, 0]),
            libc::SYS_getrlimit => Some([0, a, 0, b]),
            _ => None,
        }
    }

    /// Makes such a call with this `new` limit, for this process. The old one is `shown` otherwise.
    pub fn limit(&self, new: Option<[u64; 2]>, shown: fn(u64) -> u64) -> Option<isize> {
        let [_, resource, _, old] = self.as_prlimit()?;
        let new = new.as_ref().map_or(0, |limit| address(limit));
        // SAFETY: the new limit is ours, and the kernel has just written the old one.
        unsafe {
            let result = syscall_as_program(libc::SYS_prlimit64, [0, resource, new, old]);
            if result == 0 && old != 0 {
                let old = with_exposed_provenance_mut::<[u64; 2]>(old);
                old.write_unaligned(old.read_unaligned().map(shown));
            }
            Some(result)
        }
    }

    /// The addresses whose mappings an `mmap` or a `shmat` is to replace, if there are any.
    pub fn replaced(&self) -> Option<(usize, usize)> {
        let [a, b, c, d, ..] = self.arguments;
        match self.number {
            libc::SYS_mmap if int(d) & (MAP_FIXED | MAP_FIXED_NOREPLACE) == MAP_FIXED => {
                Some((a, b))
            }
            libc::SYS_shmat if int(c) & libc::SHM_REMAP != 0 => {
                let is_rounded = int(c) & libc::SHM_RND != 0;
                let at = if is_rounded { b - b % PAGE_SIZE } else { b };
                (at != 0).then(|| (at, segment_bytes(int(a)).unwrap_or(0)))
            }
            _ => None,
        }
    }

    /// Makes such a call so that it replaces nothing yet. An `mmap` goes `without` these flags.
    pub fn aside(&self, without: c_int) -> Result<Aside<'_>, isize> {
        let ([a, b, c, d, e, f], replaced) = (self.arguments, self.replaced());
        let (arguments, len, unit) = match (self.number, replaced) {
            (libc::SYS_shmat, Some((_, len))) => (
                six(&[a, 0, word(int(c) & !libc::SHM_REMAP)]),
                len,
                PAGE_SIZE,
            ),
            (libc::SYS_mmap, _) => {
                let (hint, flags) = (replaced.map_or(a, |_| 0), int(d) & !(without | MAP_FIXED));
                ([hint, b, c, word(flags), e, f], b, page_size(flags))
            }
            _ => unreachable!(),
        };
        let mapping = Fresh::of(Self { arguments, ..*self }.pass(), len, unit)?;
        Ok(Aside(mapping, self))
    }

    /// Copies what the program has at `from`, if the kernel could read it.
    pub fn read(&self, from: usize, to: &mut [u8]) -> Option<()> {
        let mut pages = from / PAGE_SIZE..from.checked_add(to.len())?.div_ceil(PAGE_SIZE);
        // SAFETY: every page can be read, and stays so during the call.
        let copy = || unsafe {
            to.as_mut_ptr()
                .copy_from(with_exposed_provenance(from), to.len())
        };
        pages.all(|page| is_readable(page * PAGE_SIZE)).then(copy)
    }

    /// The same, as words.
    pub fn words<const N: usize>(&self, from: usize) -> Option<[usize; N]> {
        let mut words = [[0; 8]; N];
        self.read(from, words.as_flattened_mut())?;
        Some(words.map(usize::from_ne_bytes))
    }

    /// The string that the `nth` argument points to, unless that is a bad pointer.
    pub fn string(&self, nth: usize) -> Option<&CStr> {
        Reader::default().string(self.arguments[nth])
    }

    /// The same for a list that ends with null, or is null.
    pub fn strings(&self, nth: usize) -> impl Iterator<Item = Option<&CStr>> + Clone {
        Reader::default().list(self.arguments[nth])
    }
}

/// `munmap` takes only whole pages of a mapping with these flags.
fn page_size(flags: c_int) -> usize {
    match flags >> libc::MAP_HUGE_SHIFT & libc::MAP_HUGE_MASK {
        _ if flags & MAP_HUGETLB == 0 || flags & MAP_ANONYMOUS == 0 => PAGE_SIZE,
        0 => 2 << 20,
        logarithm => 1 << logarithm,
    }
}

/// What a call has mapped, before the program gets it. Dropping it unmaps it.
pub struct Aside<'call>(Fresh, &'call Call<'call>);

impl Aside<'_> {
    pub fn addresses(&self) -> Range<usize> {
        let Self(Fresh(addresses), _) = self;
        addresses.clone()
    }

    /// Returns the call's result. If it must be moved, `if_paged` is offered that `mremap` first.
    pub fn hand_over(self, if_paged: impl FnOnce([usize; 5]) -> Option<isize>) -> isize {
        let Self(mapping, call) = self;
        let Some((place, _)) = call.replaced() else {
            return mapping.leak().cast_signed();
        };
        let (start, len) = (mapping.0.start, mapping.0.len());
        let flags = word(libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        let arguments = [start, len, len, flags, place];
        // SAFETY: the program has asked for what is there to be replaced.
        let placed =
            if_paged(arguments).unwrap_or_else(|| unsafe { syscall(libc::SYS_mremap, arguments) });
        if !is_error(placed) {
            mapping.leak();
        }
        placed
    }
}
