//! The framing of a snapshot's state: parts that each start with their length.

use std::io::{self, Write};

pub(crate) struct Writer<'state>(pub(crate) &'state mut [u8]);

impl Writer<'_> {
    pub(crate) fn part(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.filled(|out| out.write_all(bytes))
    }

    /// A part that `fill` writes in place.
    pub(crate) fn filled(
        &mut self,
        fill: impl FnOnce(&mut &mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let whole = std::mem::take(&mut self.0);
        let (header, body) = (whole.split_first_chunk_mut()).ok_or(io::ErrorKind::WriteZero)?;
        let (room, mut rest) = (body.len(), body);
        fill(&mut rest)?;
        *header = (u32::try_from(room - rest.len()).map_err(io::Error::other)?).to_le_bytes();
        self.0 = rest;
        Ok(())
    }
}

pub(crate) struct Reader<'state>(pub(crate) &'state [u8]);

impl<'state> Reader<'state> {
    pub(crate) fn word(&mut self) -> io::Result<u32> {
        let (word, rest) = self.0.split_first_chunk().ok_or_else(malformed)?;
        self.0 = rest;
        Ok(u32::from_le_bytes(*word))
    }

    pub(crate) fn part(&mut self) -> io::Result<&'state [u8]> {
        let len = self.word()? as usize;
        self.0.split_off(..len).ok_or_else(malformed)
    }

    /// A part that holds one `T`.
    pub(crate) fn one<T>(&mut self) -> io::Result<&'state [u8]> {
        (Some(self.part()?).filter(|part| part.len() == size_of::<T>())).ok_or_else(malformed)
    }

    /// A part that holds any number of them.
    pub(crate) fn list<T>(&mut self) -> io::Result<&'state [u8]> {
        let is_whole = |part: &&[u8]| part.len().is_multiple_of(size_of::<T>());
        Some(self.part()?).filter(is_whole).ok_or_else(malformed)
    }
}

pub(crate) fn malformed() -> io::Error {
    io::Error::other("a part has the wrong length")
}
