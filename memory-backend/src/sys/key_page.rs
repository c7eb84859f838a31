//! Hands a key to other processes. A socket would leave it in the kernel's buffers, unwiped.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering::SeqCst, fence};

use super::mapping::Mapping;
use super::scrub::scrubbed_deeply;
use super::{file, own};
use crate::PAGE_SIZE;

/// The key comes first, and then the number of its offer.
const KEY_BYTES: usize = 32;

/// A page that processes share, in which one offers the others a key for a short time. A child of
/// `fork` inherits it.
pub struct KeyPage(Mapping);

impl KeyPage {
    /// A new page, and the file by which other processes [map](Self::map) it.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        // SAFETY: the call takes only flags and returns a new descriptor.
        let file = match unsafe { own(libc::syscall(libc::SYS_memfd_secret, libc::O_CLOEXEC)) } {
            Ok(file) => file::set_len(&file, PAGE_SIZE as u64).map(|()| file)?,
            Err(_) => file::memfd(1)?,
        };
        Ok((Self::map(file.try_clone()?.into())?, file.into()))
    }

    /// The page that [`Self::new`] has made in another process.
    pub fn map(file: OwnedFd) -> io::Result<Self> {
        let mapping = Mapping::shared_plaintext(&File::from(file), 1)?.fit_for_keys();
        mapping.advise(0..1, libc::MADV_DOFORK)?;
        Ok(Self(mapping))
    }

    /// Offers the 32 bytes of `key` under a `number` that is new and not 0, while `work` runs.
    pub fn offer<T>(&mut self, number: u64, key: &[u8], work: impl FnOnce() -> T) -> T {
        scrubbed_deeply(|| self.0.write(0, &key[..KEY_BYTES]));
        self.set_number(number);
        let result = work();
        self.set_number(0);
        self.0.wipe(0..1);
        result
    }

    /// Lends the key on scrubbed stack, unless the offer with this `number` is over.
    pub fn with_key<T>(&self, number: u64, work: impl FnOnce(&[u8]) -> T) -> Option<T> {
        scrubbed_deeply(|| {
            let (mut key, before) = ([0; KEY_BYTES], self.number());
            self.0.read(0, &mut key);
            (number != 0 && [before, self.number()] == [number; 2]).then(|| work(&key))
        })
    }

    fn set_number(&self, number: u64) {
        fence(SeqCst);
        self.0.write(KEY_BYTES, &number.to_ne_bytes());
        fence(SeqCst);
    }

    fn number(&self) -> u64 {
        let mut number = [0; 8];
        fence(SeqCst);
        self.0.read(KEY_BYTES, &mut number);
        fence(SeqCst);
        u64::from_ne_bytes(number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_can_be_had_only_during_its_own_offer() {
        let (mut ours, file) = KeyPage::new().unwrap();
        let theirs = KeyPage::map(file).unwrap();
        let get = |number| theirs.with_key(number, <[u8]>::to_vec);
        let during = ours.offer(2, &[7; 32], || [get(1), get(2)]);
        assert_eq!(during, [None, Some(vec![7; 32])]);
        assert_eq!([get(0), get(2)], [None, None]);
        let mut left = [1; 40];
        theirs.0.read(0, &mut left);
        assert_eq!(left, [0; 40]);
    }
}
