//! The Intel lab's physical RAM, through the memory of the Bochs process.
//!
//! Bochs gives out its one array in blocks, in the order of their first use. Its debugger is made to
//! read a byte of each before the start, which puts them in order. The first MiB goes last, because
//! firmware hides some of it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

const MIB: u64 = 1 << 20;
const BLOCK: usize = 128 << 10;
const LOW_RAM: u64 = 640 << 10;
/// What the debugger prints for the last of [`ordering_commands`].
pub(crate) const LAST_ANSWER: &str = "0x600d600d";

pub(crate) struct Ram {
    memory: File,
    /// The address of the array.
    vector: u64,
    len: u64,
}

pub(crate) fn ordering_commands(mib: u64) -> String {
    let blocks = (MIB..mib * MIB).step_by(BLOCK);
    let blocks = blocks.chain((0..LOW_RAM).step_by(BLOCK));
    let reads = blocks.map(|address| format!("xp /1bx {address:#x}\n"));
    reads.chain([format!("calc {LAST_ANSWER}\n")]).collect()
}

impl Ram {
    pub(crate) fn of(process: u32, vector: u64, mib: u64) -> io::Result<Self> {
        let path = format!("/proc/{process}/mem");
        let memory = File::options().read(true).write(true).open(path);
        let memory = memory.map_err(|error| {
            let fix = "That needs a kernel.yama.ptrace_scope of 0 or 1.";
            io::Error::other(format!("cannot reach its memory: {error}. {fix}"))
        })?;
        let len = mib * MIB;
        Ok(Self {
            memory,
            vector,
            len,
        })
    }

    fn offset(&self, address: u64) -> u64 {
        self.vector + (address + self.len - MIB) % self.len
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        if address + bytes.len() as u64 > self.len {
            return Err(io::Error::other("its memory is too small for its files"));
        }
        self.memory.write_all_at(bytes, self.offset(address))
    }

    /// A file, and the offset in it of the physical `address`.
    pub(crate) fn file_at(&self, address: u64) -> io::Result<(File, u64)> {
        Ok((self.memory.try_clone()?, self.offset(address)))
    }

    /// Writes an image of all of it.
    pub(crate) fn copy_to(&self, path: &Path) -> io::Result<()> {
        let mut image = io::BufWriter::with_capacity(BLOCK, File::create(path)?);
        for (address, len) in [(0, MIB), (MIB, self.len - MIB)] {
            (&self.memory).seek(SeekFrom::Start(self.offset(address)))?;
            // As any reader, since the kernel copies nothing from this file by itself.
            let part: &mut dyn Read = &mut (&self.memory).take(len);
            if io::copy(part, &mut image)? < len {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        io::Write::flush(&mut image)
    }
}
