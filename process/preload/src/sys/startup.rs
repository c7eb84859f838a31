//! What can be done only while the loader starts the library, before there is any other thread.

use std::ffi::{CStr, c_char, c_void};
use std::ops::Range;
use std::ptr::with_exposed_provenance;

use super::entries::{self, Redirection};
use super::error::StartError;
use super::glibc::Glibc;
use super::mapping::mark_as_ours;
use super::objects::{Libc, LinkMap, object_at};
use super::patch::Patch;
use super::raw::address;
use super::{threads, zone};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
    static __libc_stack_end: *const c_void;
}

/// Has the loader give a [`Startup`] to a function, in the first copy of the library.
macro_rules! constructor {
    ($start:path) => {
        #[allow(unsafe_code)]
        #[used]
        #[unsafe(link_section = ".init_array")]
        static CONSTRUCTOR: unsafe extern "C" fn(i32, *const usize, usize) = {
            unsafe extern "C" fn construct(_: i32, arguments: *const usize, variables: usize) {
                // SAFETY: the loader passes a constructor the arguments of `main`.
                if let Some(startup) = unsafe { $crate::sys::Startup::new(arguments, variables) } {
                    $start(&startup);
                }
            }
            construct
        };
    };
}
pub(crate) use constructor;

pub struct Startup {
    library: &'static LinkMap,
    /// The path of this library.
    pub name: &'static CStr,
    /// The address of the program's first argument.
    pub first_argument: usize,
    /// `__libc_stack_end`
    pub stack_end: usize,
}

/// The second copy of the library, in a namespace of its own.
pub struct SecondCopy {
    first: Range<usize>,
    base: usize,
    /// Those of the namespace's objects.
    pub spans: Vec<Range<usize>>,
}

impl Startup {
    /// # Safety
    /// Only the library's constructor may call it, with what the loader has passed.
    pub unsafe fn new(arguments: *const usize, variables: usize) -> Option<Self> {
        let library = object_at(Self::new as _).filter(|it| it.is_in_first_namespace())?;
        // SAFETY: there is no other thread, and libc is about to store the same. An allocator that we
        // wake will want its settings. The loader has set the rest for good.
        let startup = unsafe {
            environ = std::ptr::with_exposed_provenance_mut(variables);
            Self {
                library,
                name: CStr::from_ptr(library.name),
                first_argument: arguments.read(),
                stack_end: __libc_stack_end.addr(),
            }
        };
        entries::find_hidden();
        threads::next();
        Some(startup)
    }

    /// The addresses of this library.
    pub fn span(&self) -> Range<usize> {
        self.library.span()
    }

    /// Those of the loader.
    pub fn loader_span(&self) -> Result<Option<Range<usize>>, StartError> {
        let function = Libc::find()?.symbol(c"_dl_get_tls_static_info")?;
        Ok(object_at(function).map(LinkMap::span))
    }

    pub fn glibc(&self) -> Result<(Glibc, Redirection), StartError> {
        let libc = Libc::find()?;
        let glibc = Glibc::of(libc)?;
        Ok((glibc, Redirection::find(libc, glibc)?))
    }

    pub fn load_again(&self) -> Result<SecondCopy, StartError> {
        // SAFETY: the name is valid, and the copy's constructor does nothing. A handle is a link
        // map, and there is a message after a failure.
        let copy = unsafe {
            let handle = libc::dlmopen(libc::LM_ID_NEWLM, self.library.name, libc::RTLD_NOW);
            let failed = || StartError::Load(CStr::from_ptr(libc::dlerror()).into());
            handle.cast::<LinkMap>().as_ref().ok_or_else(failed)?
        };
        let objects = std::iter::successors(Some(copy), |object| object.next);
        // The loader is in every namespace, and is the program's too.
        let is_a_copy = |object: &&LinkMap| {
            object_at(with_exposed_provenance(object.base))
                .is_some_and(|o| !o.is_in_first_namespace())
        };
        let second = SecondCopy {
            first: self.span(),
            base: copy.base,
            spans: objects.filter(is_a_copy).map(LinkMap::span).collect(),
        };
        second.spans.iter().cloned().for_each(mark_as_ours);
        let patch = Patch::of_function(Libc::of(copy), c"mmap", second.twin(zone::map as _))?;
        // SAFETY: no thread runs in that namespace yet, and the hook has the function's type.
        unsafe { patch.apply() }.map(|()| second)
    }
}

impl SecondCopy {
    fn twin(&self, function: *const c_void) -> *const c_void {
        assert!(self.first.contains(&function.addr()));
        with_exposed_provenance(address(function) - self.first.start + self.base)
    }

    /// Calls this copy's own `function`. Only references cross, for each copy has its own heap.
    pub fn call<A, R>(&self, function: fn(&A) -> &'static R, argument: &A) -> &'static R {
        let twin = self.twin(function as _);
        // SAFETY: both are one build, so the copy has the same function at the same offset.
        unsafe { std::mem::transmute::<*const c_void, fn(&A) -> &'static R>(twin)(argument) }
    }
}
