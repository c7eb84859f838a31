//! What the loader knows of the objects in this process.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance};

use libc::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD, dl_phdr_info};
use memory_backend::PAGE_SIZE;

use super::error::StartError;

const RTLD_DL_SYMENT: c_int = 1;
const RTLD_DL_LINKMAP: c_int = 2;

/// The public start of glibc's `struct link_map`, which is also a handle.
#[repr(C)]
pub struct LinkMap {
    pub base: usize,
    pub name: *const c_char,
    dynamic: *const c_void,
    pub next: Option<&'static LinkMap>,
}

fn about<T>(address: *const c_void, what: c_int) -> Option<&'static T> {
    let mut extra = null_mut();
    // SAFETY: zeros are a valid `Dl_info`, and the loader's records outlive our use of them.
    unsafe {
        libc::dladdr1(address, &mut std::mem::zeroed(), &mut extra, what);
        extra.cast::<T>().as_ref()
    }
}

/// The object that has `address`.
pub fn object_at(address: *const c_void) -> Option<&'static LinkMap> {
    about(address, RTLD_DL_LINKMAP)
}

/// The size of the function that starts at `address`, if it is exported.
pub fn size_of_function(address: *const c_void) -> Option<u64> {
    about::<libc::Elf64_Sym>(address, RTLD_DL_SYMENT).map(|symbol| symbol.st_size)
}

impl LinkMap {
    fn handle(&self) -> *mut c_void {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    pub fn is_in_first_namespace(&self) -> bool {
        let mut namespace: libc::Lmid_t = 0;
        let place = (&raw mut namespace).cast();
        // SAFETY: the request writes an `Lmid_t`.
        unsafe { libc::dlinfo(self.handle(), libc::RTLD_DI_LMID, place) };
        namespace == libc::LM_ID_BASE
    }

    /// The addresses that a shared library takes, or none if it was linked for a fixed place.
    pub fn span(&self) -> Range<usize> {
        if self.base == 0 {
            return 0..0;
        }
        // SAFETY: a shared library is mapped with its headers at its base.
        let headers = unsafe {
            let file = &*with_exposed_provenance::<Elf64_Ehdr>(self.base);
            let first = with_exposed_provenance::<Elf64_Phdr>(self.base + size(file.e_phoff));
            std::slice::from_raw_parts(first, file.e_phnum.into())
        };
        let loaded = headers.iter().filter(|header| header.p_type == PT_LOAD);
        let end = loaded
            .map(|header| size(header.p_vaddr + header.p_memsz))
            .max();
        self.base..(self.base + end.unwrap_or(0)).next_multiple_of(PAGE_SIZE)
    }
}

/// Visits the base and the headers of each object in the program's namespace.
pub fn for_each_object<F: FnMut(usize, &[Elf64_Phdr])>(mut visit: F) {
    unsafe extern "C" fn each<F>(object: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int
    where
        F: FnMut(usize, &[Elf64_Phdr]),
    {
        // SAFETY: the loader describes an object, and passes on our pointer.
        unsafe {
            let object = &*object;
            let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
            (*visit.cast::<F>())(size(object.dlpi_addr), headers);
        }
        0
    }
    // SAFETY: `each` takes this type.
    unsafe { libc::dl_iterate_phdr(Some(each::<F>), (&raw mut visit).cast()) };
}

pub fn size(number: u64) -> usize {
    number.try_into().unwrap_or(usize::MAX)
}

/// The program's libc.
#[derive(Clone, Copy)]
pub struct Libc(*mut c_void);

impl Libc {
    /// Looks in the program and in all of its libraries.
    pub const FIRST_DEFINITION: Self = Self(libc::RTLD_DEFAULT);

    pub fn find() -> Result<Self, StartError> {
        // SAFETY: it is loaded already, so no code runs.
        let handle =
            unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!handle.is_null())
            .then_some(Self(handle))
            .ok_or(StartError::NoGlibc)
    }

    /// The one that `object` uses, in whichever namespace. Its own symbols come first.
    pub fn of(object: &LinkMap) -> Self {
        Self(object.handle())
    }

    /// Its own definition, or the loader's, whatever else has the same name.
    pub fn symbol(self, name: &'static CStr) -> Result<*mut c_void, StartError> {
        // SAFETY: the handle and the name are valid.
        let symbol = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        (!symbol.is_null())
            .then_some(symbol)
            .ok_or(StartError::NoSymbol(name))
    }
}
