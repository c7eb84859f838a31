//! A kernel or initrd file.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use memory_backend::{Memory, Origin, PAGE_SIZE};
use vm_memory::ByteValued;

use super::{BootError, Problem};

const CHUNK: usize = 16 * PAGE_SIZE;

pub(super) struct BootFile {
    role: &'static str,
    path: PathBuf,
    contents: Contents,
    len: u64,
}

enum Contents {
    File(File),
    Unpacked(Vec<u8>),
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
                contents: Contents::File(file),
                len,
            }),
            Err(problem) => Err(BootError {
                role,
                path,
                problem,
            }),
        }
    }

    /// What was packed inside it, under its name.
    pub(super) fn with_contents(&self, bytes: Vec<u8>) -> Self {
        Self {
            role: self.role,
            path: self.path.clone(),
            len: bytes.len() as u64,
            contents: Contents::Unpacked(bytes),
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
        self.bytes(0..self.len.min(PAGE_SIZE as u64))
    }

    pub(super) fn bytes(&self, part: Range<u64>) -> Result<Vec<u8>, Problem> {
        if part.start > part.end || part.end > self.len {
            return Err(Problem::Truncated);
        }
        let mut bytes = vec![0; low(part.end - part.start)];
        self.read(&mut bytes, part.start).map(|()| bytes)
    }

    pub(super) fn structure<T: ByteValued>(&self, offset: u64) -> Result<T, Problem> {
        let mut value = T::zeroed();
        self.read(value.as_mut_slice(), offset).map(|()| value)
    }

    /// Copies `part` of the file to `address`, which the plan has checked. With an `origin`, its pages
    /// are public. `patch` gets each chunk on its way, with its offset in the file.
    pub(super) fn stream(
        &self,
        part: Range<u64>,
        (to, address): (&dyn Memory, u64),
        origin: Option<Origin>,
        patch: impl Fn(&mut [u8], u64) -> Result<(), Problem>,
    ) -> Result<(), BootError> {
        let copy = |offset| {
            let len = low(part.end - offset).min(CHUNK);
            let mut buffer = to.buffer(len)?;
            self.read(&mut buffer, offset)?;
            patch(&mut buffer, offset)?;
            let place = low(address + (offset - part.start));
            Ok(match origin {
                Some(origin) => buffer.store_public(0..len, place, origin),
                None => buffer.store(0..len, place),
            }?)
        };
        let copied = part.clone().step_by(CHUNK).try_for_each(copy);
        copied.map_err(|problem| self.error(problem))
    }

    fn read(&self, into: &mut [u8], offset: u64) -> Result<(), Problem> {
        if offset > self.len {
            return Err(Problem::Truncated);
        }
        let read = match &self.contents {
            Contents::File(file) => file.read_exact_at(into, offset),
            Contents::Unpacked(bytes) => (&bytes[low(offset)..]).read_exact(into),
        };
        read.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Problem::Truncated,
            _ => error.into(),
        })
    }
}

pub(super) fn low(number: u64) -> usize {
    usize::try_from(number).expect("the host is 64-bit")
}
