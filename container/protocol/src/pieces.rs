//! Bytes of unknown length, in pieces that each start with their own. An empty piece ends them, so that
//! a message can follow, and a stream that was cut is never taken for a whole one.

use std::io::{self, Read, Write};

/// Makes a piece of each write.
pub struct Pieces<W>(pub W);

impl<W: Write> Pieces<W> {
    /// Writes the end.
    pub fn end(mut self) -> io::Result<()> {
        self.0.write_all(&[0; 4])
    }
}

impl<W: Write> Write for Pieces<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = u32::try_from(bytes.len()).unwrap_or(u32::MAX);
        if len > 0 {
            self.0.write_all(&len.to_le_bytes())?;
            self.0.write_all(&bytes[..len as usize])?;
        }
        Ok(len as usize)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Copies what was written to [`Pieces`], and reads nothing after its end.
pub fn copy_pieces(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    loop {
        let mut len = [0; 4];
        from.read_exact(&mut len)?;
        match u32::from_le_bytes(len) {
            0 => return to.flush(),
            len => io::copy(&mut from.by_ref().take(len.into()), &mut to)?,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_come_back_whole_and_any_cut_is_noticed() {
        let (mut sent, mut got) = (Vec::new(), Vec::new());
        let mut pieces = Pieces(&mut sent);
        for piece in ["one", "", "\0\0\0\0two"] {
            assert_eq!(pieces.write(piece.as_bytes()).unwrap(), piece.len());
        }
        pieces.end().unwrap();
        let mut followed = &[&sent[..], b"rest"].concat()[..];
        copy_pieces(&mut followed, &mut got).unwrap();
        assert_eq!((&got[..], followed), (&b"one\0\0\0\0two"[..], &b"rest"[..]));
        assert!((0..sent.len()).all(|len| copy_pieces(&sent[..len], io::sink()).is_err()));
    }
}
