//! Does on the host what a bzImage's decompressor would: unpacks the kernel, and picks its addresses.
//!
//! In a small Clear the decompressor's references to its own output are half of a boot's faults.
//! Whatever is not exactly as Linux builds it (`arch/x86/boot/compressed`) is left to unpack itself.

use std::io::{self, Read};

use linux_loader::bootparam::{KASLR_FLAG, setup_header};
use linux_loader::elf::Elf64_Ehdr;
use memory_backend::Memory;
use rustix::rand::{GetRandomFlags, getrandom};

use super::relocations::Relocations;
use super::{BootError, BootFile, Entry, Kernel, Segment, compression, elf};

/// The virtual addresses that a kernel with KASLR keeps for its image.
const IMAGE_SPACE: u64 = 1 << 30;
const LARGE_PAGE: u64 = 2 << 20;

/// The ELF kernel inside a bzImage.
pub(super) struct Unpacked {
    file: BootFile,
    kernel: Kernel,
    entry: u64,
    /// Only a kernel with KASLR has any.
    relocations: Option<Relocations>,
    header: setup_header,
}

/// How far a kernel is moved from where it was linked.
#[derive(Clone, Copy, Default)]
struct Shift {
    physical: u64,
    r#virtual: u64,
}

impl Unpacked {
    /// `packed` is what was read from the headers of the bzImage in `file`.
    pub(super) fn of(file: &BootFile, packed: &Kernel) -> Option<Self> {
        let (header, code) = (packed.header, &packed.segments.first()?.part);
        let start = code.start + u64::from(header.payload_offset);
        let payload = file.bytes(start..start + u64::from(header.payload_length));
        let file = file.with_contents(decompress(&payload.ok()?, header.init_size)?);

        let elf: Elf64_Ehdr = file.structure(0).ok()?;
        let kernel = elf
            .e_ident
            .starts_with(elf::MAGIC)
            .then(|| elf::read(&file));
        let kernel = kernel?.ok()?;
        let place =
            header.pref_address..header.pref_address.checked_add(header.init_size.into())?;
        let fits = |it: &Segment| it.part.end <= file.len() && it.address >= place.start;
        let alignment = u64::from(header.kernel_alignment);
        let is_usual = kernel.segments.iter().all(fits)
            && kernel.end <= place.end
            && place.contains(&elf.e_entry)
            && place.start >= LARGE_PAGE
            && place.end <= IMAGE_SPACE
            && alignment >= LARGE_PAGE
            && alignment.is_power_of_two();
        is_usual.then_some(())?;

        // They follow the table of sections, with which the ELF file ends.
        let table = u64::from(elf.e_shnum) * u64::from(elf.e_shentsize);
        let lists = file
            .bytes(elf.e_shoff.checked_add(table)?..file.len())
            .ok()?;
        let relocations = match lists.is_empty() {
            true => None,
            false => Some(Relocations::parse(&lists, &kernel.segments)?),
        };
        Some(Self {
            file,
            kernel,
            entry: elf.e_entry,
            relocations,
            header,
        })
    }

    /// Loads it below `top`, at random addresses if it `may_move`. Returns its entry, and the header
    /// to give it.
    pub(super) fn load(
        mut self,
        to: &dyn Memory,
        top: u64,
        may_move: bool,
    ) -> Result<(Entry, setup_header), BootError> {
        let relocations = self.relocations.take().filter(|_| may_move);
        let shift = match relocations {
            Some(_) => self
                .random_shift(top)
                .map_err(|error| self.file.error(error.into()))?,
            None => Shift::default(),
        };
        // Only the guest's memory gets the addresses, so that a lock leaves none.
        let patch = |chunk: &mut [u8], offset| match &relocations {
            Some(all) => all.apply(shift.r#virtual, &self.file, chunk, offset),
            None => Ok(()),
        };
        self.kernel.load(&self.file, to, shift.physical, patch)?;
        // On this the kernel also moves its other regions.
        self.header.loadflags &= !KASLR_FLAG;
        self.header.loadflags |= if relocations.is_some() { KASLR_FLAG } else { 0 };
        Ok((Entry::Linux64(self.entry + shift.physical), self.header))
    }

    fn random_shift(&self, top: u64) -> io::Result<Shift> {
        let header = self.header;
        let end = (header.pref_address + u64::from(header.init_size)).next_multiple_of(LARGE_PAGE);
        let below = |top: u64| {
            let (mut random, step) = ([0; 8], u64::from(header.kernel_alignment));
            getrandom(&mut random, GetRandomFlags::empty())?;
            let slots = top.saturating_sub(end) / step + 1;
            io::Result::Ok(u64::from_le_bytes(random) % slots * step)
        };
        Ok(Shift {
            physical: below(top)?,
            r#virtual: below(IMAGE_SPACE)?,
        })
    }
}

/// The last four bytes are the unpacked size. Only for gzip are they a part of the stream.
fn decompress(payload: &[u8], most: u32) -> Option<Vec<u8>> {
    let (stream, size) = payload.split_last_chunk()?;
    let size = Some(u32::from_le_bytes(*size)).filter(|&size| size <= most)?;
    if stream.starts_with(&compression::ZSTD) {
        // As a stream it would also fill a window of up to 128 MiB.
        let bytes = zstd::bulk::decompress(stream, size as usize).ok();
        return bytes.filter(|bytes| bytes.len() == size as usize);
    }
    let is_gzip = stream.starts_with(&compression::GZIP);
    let decoder = compression::decoder(if is_gzip { payload } else { stream })?;
    let mut bytes = Vec::with_capacity(size as usize);
    decoder.take(size.into()).read_to_end(&mut bytes).ok()?;
    (bytes.len() == size as usize).then_some(bytes)
}
