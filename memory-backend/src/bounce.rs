//! The frames set aside for I/O. They are part of Clear's budget, but never mapped for the guest.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};

use parking_lot::{Condvar, Mutex};

use crate::SetupError;
use crate::budget::BOUNCE_FRAMES;
use crate::slots::SlotSet;
use crate::sys::mapping::Mapping;

pub(crate) struct BounceReserve {
    pub(crate) frames: Mapping,
    free: Mutex<SlotSet<1>>,
    returned: Condvar,
}

impl BounceReserve {
    pub(crate) fn new() -> Result<Self, SetupError> {
        Ok(Self {
            frames: Mapping::for_plaintext(BOUNCE_FRAMES)
                .map_err(SetupError::during("map the bounce frames"))?,
            free: Mutex::new(SlotSet::first(BOUNCE_FRAMES)),
            returned: Condvar::new(),
        })
    }

    /// Waits for `count` contiguous frames. They come all at once, so borrowers cannot deadlock
    /// as long as each holds one loan at a time.
    pub(crate) fn borrow(&self, count: usize) -> Loan<'_> {
        assert!((1..=BOUNCE_FRAMES).contains(&count));
        let mut free = self.free.lock();
        loop {
            if let Some(run) = free.find(count).filter(|run| run.len() == count) {
                free.remove(run.clone());
                return Loan { reserve: self, run };
            }
            self.returned.wait(&mut free);
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.free.lock().len() == BOUNCE_FRAMES
    }
}

/// Zeroed, page-aligned frames that only the holder can reach. Dropping them wipes them.
pub(crate) struct Loan<'reserve> {
    reserve: &'reserve BounceReserve,
    run: Range<usize>,
}

impl Deref for Loan<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: a frame is in one loan at a time, which cannot change it while this lives.
        unsafe { self.reserve.frames.view(self.run.clone()) }
    }
}

impl DerefMut for Loan<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: a frame is in one loan at a time, which is borrowed mutably while this lives.
        unsafe { self.reserve.frames.borrow(self.run.clone()) }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.reserve.frames.wipe(self.run.clone());
        self.reserve.free.lock().insert(self.run.clone());
        self.reserve.returned.notify_all();
    }
}
