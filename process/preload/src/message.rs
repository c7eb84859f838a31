//! Short texts that need no heap, for they are also made after `vfork` and when memory has run out.

use std::ffi::c_int;
use std::fmt::{self, Display, Write};

use process::launch::FileId;
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};

use crate::sys;
use crate::text::OneLine;

/// How an error or a warning starts.
pub const COMPLAINT: &str = "cryptvmm exec: ";
const BYTES: usize = 512;

/// One line. What does not fit is cut off, and control characters are escaped.
#[derive(Clone, Copy)]
pub struct Line {
    bytes: [u8; BYTES],
    len: usize,
}

impl Default for Line {
    fn default() -> Self {
        let bytes = [0; BYTES];
        Self { bytes, len: 0 }
    }
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().for_each(|letter| self.push(letter));
        Ok(())
    }
}

impl Line {
    pub fn of(text: impl Display) -> Self {
        let mut line = Self::default();
        let _ = write!(line, "{}", OneLine(text));
        line
    }

    /// An error of this process, with its newline.
    pub fn error(cause: impl Display) -> Self {
        Self::complaint("error", cause)
    }

    pub fn warning(cause: impl Display) -> Self {
        Self::complaint("warning", cause)
    }

    fn complaint(kind: &str, cause: impl Display) -> Self {
        let id = sys::process_id();
        let mut line = Self::of(format_args!("{COMPLAINT}{kind}: process {id}: {cause}"));
        line.bytes[line.len] = b'\n';
        line.len += 1;
        line
    }

    /// Leaves room for a newline.
    fn push(&mut self, letter: char) {
        if let Some(room) = self.bytes[..BYTES - 1].get_mut(self.len..self.len + letter.len_utf8())
        {
            self.len += letter.encode_utf8(room).len();
        }
    }

    /// As a path it needs no heap either, for rustix copies a short one to the stack.
    pub fn as_str(&self) -> &str {
        str::from_utf8(self.as_bytes()).unwrap_or_default()
    }

    fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.min(BYTES)]
    }

    /// Returns whether it got there.
    pub fn write_to(&self, descriptor: c_int) -> bool {
        write(descriptor, self.as_bytes())
    }

    /// Writes it to what the program has as its `stderr`. Returns whether that is where the user
    /// looks, the file `theirs`.
    pub fn show(&self, stderr: c_int, theirs: FileId) -> bool {
        let shown = sys::look_at(stderr, |file| {
            let is_theirs = FileId::of(file) == Some(theirs);
            // A program that has closed its stderr may have a database under that number.
            let holds_data = fstat(file)
                .is_ok_and(|s| FileType::from_raw_mode(s.st_mode).is_file())
                && fcntl_getfl(file).is_ok_and(|flags| flags.contains(OFlags::RDWR));
            let is_written = (is_theirs || !holds_data) && self.write_to(stderr);
            Some(is_written && is_theirs)
        });
        shown == Some(true)
    }
}

/// Returns whether any of the `bytes` got there.
pub fn write(descriptor: c_int, bytes: &[u8]) -> bool {
    let arguments = [sys::word(descriptor), sys::address(bytes), bytes.len()];
    sys::call(libc::SYS_write, arguments) > 0
}
