//! The attacker who decrypts.
//!
//! One pass sorts the image's frames by how they look ([`survey`]). The page tables among them
//! tell which frames are neighbours in some process ([`tables`]). That gives three sources of keys
//! ([`keys`]), and each key is tried on the nonces and the ciphertext that were found ([`open`]).
//! A wrong guess costs only time, since a page counts only once it has been decrypted.

mod keys;
mod open;
mod survey;
mod tables;
#[cfg(test)]
mod tests;

use std::io::{self, Read, Seek, SeekFrom};

use crate::PAGE_SIZE;
use open::Opener;
use survey::Survey;

type Key = [u8; 32];
type Page = [u8; PAGE_SIZE];

/// An attack on one image, in which each byte lies at its physical address.
pub struct Attack<F> {
    ram: Image<F>,
    disks: Vec<Image<F>>,
    frames_below_4_gib: usize,
}

impl<F: Read + Seek> Attack<F> {
    /// Reads through `ram` once.
    pub fn on(ram: F) -> io::Result<Self> {
        Ok(Self {
            ram: Image::surveyed(ram)?,
            disks: Vec::new(),
            frames_below_4_gib: tables::FRAME_AT_4_GIB,
        })
    }

    /// For an image that leaves out a hole: what follows its first `bytes` lies at 4 GiB.
    pub fn with_hole_from(mut self, bytes: usize) -> Self {
        self.frames_below_4_gib = bytes / PAGE_SIZE;
        self
    }

    /// Gives the attacker the ciphertext in an arena file as well.
    pub fn with_arena_file(mut self, file: F) -> io::Result<Self> {
        self.disks.push(Image::surveyed(file)?);
        Ok(self)
    }

    /// The number of sealed pages that open with what the image holds, and are then at least half
    /// `pattern`.
    pub fn decrypt(self, pattern: &[u8]) -> io::Result<usize> {
        self.open_all(pattern, &[]).map(|(pages, _)| pages)
    }

    /// The same, and whether the image gives up each of `secrets`: any 16 bytes of it that an AES key
    /// schedule would hold, or a sealed page with it that opens.
    pub fn decrypt_and_seek(
        self,
        pattern: &[u8],
        secrets: &[&[u8]],
    ) -> io::Result<(usize, Vec<bool>)> {
        let (pages, mut found) = self.open_all(pattern, secrets)?;
        for (secret, is_found) in secrets.iter().zip(&mut found) {
            for part in secret.chunks(16) {
                let mut file = self.ram.file.borrow_mut();
                file.rewind()?;
                *is_found = *is_found || crate::scan(&mut *file, part)? != crate::Found::default();
            }
        }
        Ok((pages, found))
    }

    fn open_all(&self, pattern: &[u8], secrets: &[&[u8]]) -> io::Result<(usize, Vec<bool>)> {
        crate::scan::check_pattern(pattern)?;
        let (ram, disks) = (&self.ram, &self.disks);
        let mut opener = Opener::new(ram, disks, pattern);
        opener.sought = secrets.iter().map(|&secret| (secret, false)).collect();
        let tables = tables::PageTables::new(&ram.survey.entries, self.frames_below_4_gib);
        keys::from_prekeys(ram, &tables, &mut opener)?;
        keys::from_warm_tables(ram, &tables, &mut opener)?;
        opener.try_keys(&ram.survey.expanded_keys)?;
        Ok((
            opener.opened(),
            opener
                .sought
                .iter()
                .map(|&(_, is_found)| is_found)
                .collect(),
        ))
    }
}

struct Image<F> {
    file: std::cell::RefCell<F>,
    survey: Survey,
}

impl<F: Read + Seek> Image<F> {
    fn surveyed(mut file: F) -> io::Result<Self> {
        file.rewind()?;
        let survey = Survey::of(&mut file)?;
        let file = file.into();
        Ok(Self { file, survey })
    }

    fn read(&self, frame: usize) -> io::Result<Page> {
        let (mut file, mut page) = (self.file.borrow_mut(), [0; PAGE_SIZE]);
        file.seek(SeekFrom::Start((frame * PAGE_SIZE) as u64))?;
        file.read_exact(&mut page).map(|()| page)
    }
}
