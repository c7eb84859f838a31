//! What plain and encrypted memory have in common: an address range, and buffers to reach it by.

pub(crate) mod bounce;
pub(crate) mod plain;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::{Deref, DerefMut, Range};

use crate::crypt::public::{Catalogue, PublicBytes};
use crate::memory::bounce::{BounceReserve, Loan};
use crate::sys::mapping::Mapping;
use crate::sys::scrub::scrubbed_to;
use crate::sys::sync::Mutex;
use crate::{AccessError, KernelCode, Origin, PAGE_SIZE, PublicFiles};

/// The longest [`Buffer`]: enough for 64 KiB and a header.
pub const MAX_BUFFER: usize = 17 * PAGE_SIZE;

/// The stack that [`Buffer::with_key`] scrubs. A test of the block device checks that it is enough.
const KEY_STACK: usize = if cfg!(debug_assertions) { 256 } else { 32 } << 10;

/// A range of memory, plain or encrypted.
#[expect(
    private_bounds,
    reason = "only this crate can keep the promise of `as_ptr`"
)]
pub trait Memory: Sealed + Send + Sync {
    /// The first byte. The [`size`](Self::size) bytes from there stay readable and writable for
    /// as long as `self` lives.
    fn as_ptr(&self) -> *mut u8 {
        self.backing().mapping().as_ptr()
    }

    /// The size in bytes.
    fn size(&self) -> usize {
        self.backing().mapping().len()
    }

    /// A zeroed, page-aligned buffer of `len` bytes, inside Clear's budget. It waits while others
    /// hold the reserve, so a thread must hold no more than one buffer at a time. A memory that is
    /// locked or wiped has none to give.
    fn buffer(&self, len: usize) -> Result<Buffer<'_>, AccessError> {
        if len > MAX_BUFFER {
            return Err(AccessError::BufferTooLarge(len));
        }
        let backing = self.backing();
        // The extra frame is where pages are opened.
        let frames = len.div_ceil(PAGE_SIZE) + 1;
        let mut loan = backing.bounce().borrow(frames)?;
        loan.used = len;
        backing.lent(frames);
        Ok(Buffer { backing, loan, len })
    }

    /// Makes one read from `source` into `part` of a new [`buffer`](Self::buffer), which ends where
    /// the read did. So a short packet costs a short wipe, however long it might have been.
    fn receive(
        &self,
        mut source: &File,
        part: Range<usize>,
    ) -> Result<io::Result<Buffer<'_>>, AccessError> {
        let mut buffer = self.buffer(part.end)?;
        let read = source.read(&mut buffer[part.clone()]);
        buffer.len = match &read {
            Ok(count) => part.start + count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            Err(_) => part.end,
        };
        buffer.loan.used = buffer.len;
        buffer.check()?;
        Ok(read.map(|_| buffer))
    }

    /// Says that the page at `offset` is about to be used, so that it may enter Clear with no fault.
    /// That may wait for an eviction: hold no [`Buffer`] meanwhile.
    fn prefetch(&self, offset: usize) -> Result<(), AccessError> {
        check_range(self.backing(), offset, 1)?;
        self.backing().prefetch(offset / PAGE_SIZE)
    }

    /// Copies from the memory into `out`, which is outside the budget. No page enters Clear.
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), AccessError> {
        check_range(self.backing(), offset, out.len())?;
        self.buffer(0)?
            .with_scratch(|backing, _, scratch| backing.read(offset, out, scratch))
    }

    /// Copies `data`, which is outside the budget, into the memory. No page enters Clear.
    fn write(&self, offset: usize, data: &[u8]) -> Result<(), AccessError> {
        check_range(self.backing(), offset, data.len())?;
        self.buffer(0)?
            .with_scratch(|backing, _, scratch| backing.write(offset, data, scratch))
    }

    /// Whether pages that are no secret stay outside Clear. If not, all that is about them does nothing.
    fn has_public_pages(&self) -> bool {
        self.backing().public_pages().is_some()
    }

    /// From now on a page that leaves Clear becomes public if it is a page of one of these `files`.
    fn set_public_files(&self, files: PublicFiles) {
        if let Some(public) = self.backing().public_pages() {
            public.catalogue().lock().files = files;
        }
    }

    /// The same if it is a page of this `code`.
    fn set_kernel_code(&self, code: KernelCode) {
        if let Some(public) = self.backing().public_pages() {
            public.catalogue().lock().code = code;
        }
    }

    /// What is still known as code, for a snapshot to keep.
    fn kernel_code(&self) -> KernelCode {
        let public = self.backing().public_pages();
        let code = public.map(|it| it.catalogue().lock().code.clone());
        code.unwrap_or_default()
    }
}

pub(crate) trait Sealed {
    fn backing(&self) -> &dyn Backing;
}

/// The part that differs. Ranges are checked before they get here, and `scratch` is one frame.
/// Reads and writes return whether they used it.
pub(crate) trait Backing: Sync {
    fn mapping(&self) -> &Mapping;
    fn bounce(&self) -> &BounceReserve;
    fn read(&self, offset: usize, out: &mut [u8], scratch: &mut [u8]) -> Result<bool, AccessError>;
    fn write(&self, offset: usize, data: &[u8], scratch: &mut [u8]) -> Result<bool, AccessError>;
    fn public_pages(&self) -> Option<&dyn PublicPages> {
        None
    }
    fn prefetch(&self, _page: usize) -> Result<(), AccessError> {
        Ok(())
    }
    fn lent(&self, _frames: usize) {}
    fn returned(&self, _frames: usize) {}
}

/// What only a memory with public pages can do.
pub(crate) trait PublicPages {
    fn catalogue(&self) -> &Mutex<Catalogue>;
    fn publish(&self, page: usize, bytes: PublicBytes<'_>) -> Result<(), AccessError>;
}

pub(crate) fn check_range(of: &dyn Backing, offset: usize, len: usize) -> Result<(), AccessError> {
    match offset.checked_add(len) {
        Some(end) if end <= of.mapping().len() => Ok(()),
        _ => Err(AccessError::OutOfRange { offset, len }),
    }
}

/// Room for a payload on its way between a [`Memory`] and a file. Dropping it wipes it.
pub struct Buffer<'memory> {
    backing: &'memory dyn Backing,
    loan: Loan<'memory>,
    len: usize,
}

impl Buffer<'_> {
    /// Fills `part` of the buffer from the memory at `offset`. No page enters Clear.
    ///
    /// # Panics
    /// If `part` is not inside the buffer.
    pub fn load(&mut self, part: Range<usize>, offset: usize) -> Result<(), AccessError> {
        check_range(self.backing, offset, part.len())?;
        self.with_scratch(|backing, own, scratch| backing.read(offset, &mut own[part], scratch))?;
        self.check()
    }

    /// Copies `part` of the buffer into the memory at `offset`. No page enters Clear.
    ///
    /// # Panics
    /// If `part` is not inside the buffer.
    pub fn store(&mut self, part: Range<usize>, offset: usize) -> Result<(), AccessError> {
        check_range(self.backing, offset, part.len())?;
        self.check()?;
        self.with_scratch(|backing, own, scratch| backing.write(offset, &own[part], scratch))?;
        self.check()
    }

    /// The same for bytes that are no secret. The pages that they fill whole become public.
    ///
    /// # Panics
    /// If `part` is not inside the buffer.
    pub fn store_public(
        &mut self,
        part: Range<usize>,
        offset: usize,
        origin: Origin,
    ) -> Result<(), AccessError> {
        check_range(self.backing, offset, part.len())?;
        let whole = offset.div_ceil(PAGE_SIZE)..(offset + part.len()) / PAGE_SIZE;
        let Some(public) = self.backing.public_pages().filter(|_| !whole.is_empty()) else {
            return self.store(part, offset);
        };
        let place = |page: usize| part.start + page * PAGE_SIZE - offset;
        self.store(part.start..place(whole.start), offset)?;
        for page in whole.clone() {
            let bytes = PublicBytes::vouched(&self[place(page)..place(page + 1)], origin);
            public.publish(page, bytes)?;
        }
        self.store(place(whole.end)..part.end, whole.end * PAGE_SIZE)
    }

    /// Fails if a lock or a wipe, tired of waiting for this buffer, has wiped it. Whatever was done
    /// with it must then be done again, and whatever has been put in since is wiped too.
    pub fn check(&self) -> Result<(), AccessError> {
        self.loan.check()
    }

    /// Runs `work` on the buffer with the key that is at `offset` in the memory, on stack that is then
    /// scrubbed. All of the buffer counts as secret again.
    pub fn with_key<const N: usize>(
        &mut self,
        offset: usize,
        work: impl FnOnce(&[u8; N], &mut [u8]),
    ) -> Result<(), AccessError> {
        check_range(self.backing, offset, N)?;
        self.loan.all_is_secret();
        self.check()?;
        scrubbed_to::<KEY_STACK, _>(|| {
            let mut key = [0; N];
            self.with_scratch(|backing, _, scratch| backing.read(offset, &mut key, scratch))?;
            // A disk may keep the buffer for long.
            self.loan.wipe_last();
            work(&key, self);
            self.check()
        })
    }

    /// Says that until the next [`Self::with_key`] it holds only what a disk is to have, so that no lock
    /// or wipe changes it on its way there. Fails if one has already.
    pub fn spare_from_wipes(&mut self) -> Result<(), AccessError> {
        self.loan.wipe_last();
        self.loan.spare()
    }

    /// Lends out the bytes, and the scratch frame, which needs a wipe unless `copy` denies using it.
    fn with_scratch(
        &mut self,
        copy: impl FnOnce(&dyn Backing, &mut [u8], &mut [u8]) -> Result<bool, AccessError>,
    ) -> Result<(), AccessError> {
        let was_used = std::mem::replace(&mut self.loan.last_is_used, true);
        let last_frame = self.loan.len() - PAGE_SIZE;
        let (bytes, scratch) = self.loan.split_at_mut(last_frame);
        let is_used = copy(self.backing, &mut bytes[..self.len], scratch)?;
        self.loan.last_is_used = was_used || is_used;
        Ok(())
    }
}

impl Deref for Buffer<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.loan[..self.len]
    }
}

impl DerefMut for Buffer<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.loan[..self.len]
    }
}

/// Shows the length alone: the bytes are the guest's.
impl fmt::Debug for Buffer<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Buffer({} bytes)", self.len)
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // It counts as resident for as long as it holds anything.
        self.loan.wipe();
        self.backing.returned(self.loan.len() / PAGE_SIZE);
    }
}
