//! A kernel or initrd file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use memory_backend::{Memory, PAGE_SIZE};
use vm_memory::ByteValued;

use super::{BootError, Problem};

const CHUNK: usize = 16 * PAGE_SIZE;

pub(super) struct BootFile {
    role: &'static str,
    path: PathBuf,
    file: File,
    len: u64,
}

impl BootFile {
    pub(super) fn open(role: &'static str, path: &Path) -> Result<Self, BootError> {
        // Look before opening, which would wait for ever on a pipe.
        let open = || match path.metadata()? {
            found if found.is_dir() => Err(Problem::NotAFile("a folder")),
            found if !found.is_file() => Err(Problem::NotAFile("not a regular file")),
            found if found.len() == 0 => Err(Problem::NotAFile("an empty file")),
            found => Ok((File::open(path)?, found.len())),
        };
        let path = path.into();
        match open() {
            Ok((file, len)) => Ok(Self {
                role,
                path,
                file,
                len,
            }),
            Err(problem) => Err(BootError {
                role,
                path,
                problem,
            }),
        }
    }

    pub(super) fn error(&self, problem: Problem) -> BootError {
        let (role, path) = (self.role, self.path.clone());
        BootError {
            role,
            path,
            problem,
        }
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// The first page, or all there is.
    pub(super) fn start(&self) -> Result<Vec<u8>, Problem> {
        let mut bytes = vec![0; low(self.len.min(PAGE_SIZE as u64))];
        self.read(&mut bytes, 0).map(|()| bytes)
    }

    pub(super) fn structure<T: ByteValued>(&self, offset: u64) -> Result<T, Problem> {
        let mut value = T::zeroed();
        self.read(value.as_mut_slice(), offset).map(|()| value)
    }

    /// Copies `part` of the file to `address`, which the plan has checked.
    pub(super) fn stream(
        &self,
        part: Range<u64>,
        to: &dyn Memory,
        address: u64,
    ) -> Result<(), BootError> {
        let copy = |offset| {
            let len = low(part.end - offset).min(CHUNK);
            let mut buffer = to.buffer(len)?;
            self.read(&mut buffer, offset)?;
            Ok(buffer.store(0..len, low(address + (offset - part.start)))?)
        };
        let copied = part.clone().step_by(CHUNK).try_for_each(copy);
        copied.map_err(|problem| self.error(problem))
    }

    fn read(&self, into: &mut [u8], offset: u64) -> Result<(), Problem> {
        if offset > self.len {
            return Err(Problem::Truncated);
        }
        self.file
            .read_exact_at(into, offset)
            .map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => Problem::Truncated,
                _ => error.into(),
            })
    }
}

fn low(number: u64) -> usize {
    usize::try_from(number).expect("the host is 64-bit")
}
