//! Puts a kernel, its initrd and its command line into the guest's RAM.
//!
//! [`Plan::new`] reads headers and checks that everything fits, before any VM exists.
//! [`Plan::load`] then streams the files in through bounce frames, so they arrive sealed or public.
//!
//! Only `linux-loader`'s structures are used: its loaders write through the mapping, and do not
//! check that `init_size` fits.

mod bzimage;
mod compression;
mod elf;
mod error;
mod file;
mod info;
mod initramfs;
mod relocations;
#[cfg(test)]
mod tests;
mod unpack;

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use linux_loader::bootparam::setup_header;
use memory_backend::{KernelCode, Memory, Origin, PAGE_SIZE, PublicFiles};
use virtio_devices::GuestRam;

pub use error::BootError;
use error::Problem;
use file::{BootFile, low};
use unpack::Unpacked;

use crate::arch::registers::{self, Entry};
use crate::arch::{acpi, mp_table};
use crate::config::VmConfig;
use crate::layout::{self, HOLE};

/// `mov al, 0xFE; out 0x64, al; hlt`, for kernels that reboot by jumping to the firmware.
const RESET_CODE: [u8; 5] = [0xB0, 0xFE, 0xE6, 0x64, 0xF4];

/// What a kernel's headers ask for.
struct Kernel {
    segments: Vec<Segment>,
    /// The part of the file that is Linux's code.
    code: Option<Range<u64>>,
    /// The end of the RAM that it uses before it reads the memory map.
    end: u64,
    entry: Entry,
    header: setup_header,
}

/// A part of a kernel's file, and its physical address.
struct Segment {
    part: Range<u64>,
    address: u64,
    is_read_only: bool,
}

impl Kernel {
    /// Loads it `shift` bytes above its own addresses. What it does not mean to write is public.
    fn load(
        &self,
        file: &BootFile,
        to: &dyn Memory,
        shift: u64,
        patch: impl Fn(&mut [u8], u64) -> Result<(), Problem>,
    ) -> Result<(), BootError> {
        to.set_kernel_code(KernelCode::default());
        for Segment {
            part,
            address,
            is_read_only,
        } in &self.segments
        {
            let origin = is_read_only.then_some(Origin::Kernel);
            file.stream(part.clone(), (to, address + shift), origin, &patch)?;
            let is_here = |code: &&Range<u64>| part.start <= code.start && code.end <= part.end;
            if let Some(code) = self.code.as_ref().filter(is_here)
                && to.has_public_pages()
            {
                let bytes = file
                    .bytes(code.clone())
                    .map_err(|problem| file.error(problem))?;
                let place = address + shift + (code.start - part.start);
                to.set_kernel_code(KernelCode::new(low(place), &bytes));
            }
        }
        Ok(())
    }
}

/// The files that a guest may run from this `initrd`. It can take half a second.
pub(crate) fn public_files(initrd: &Path) -> PublicFiles {
    // A pipe would not open before it had a writer.
    let file = initrd.is_file().then(|| File::open(initrd).ok()).flatten();
    file.map(initramfs::pages_of).unwrap_or_default()
}

pub(crate) struct Plan {
    file: BootFile,
    kernel: Kernel,
    initrd: Option<BootFile>,
    /// Empty with no initrd.
    initrd_at: Range<u64>,
    cmdline: String,
}

impl Plan {
    pub(crate) fn new(config: &VmConfig) -> Result<Self, BootError> {
        let file = BootFile::open("kernel", &config.kernel)?;
        let kernel = read_headers(&file).map_err(|problem| file.error(problem))?;
        let initrd = config.initrd.as_deref();
        let initrd = initrd
            .map(|path| BootFile::open("initrd", path))
            .transpose()?;

        let (cmdline, ours) = config.full_cmdline();
        let limit = (kernel.header.cmdline_size as usize).min(16 * PAGE_SIZE);
        if cmdline.len() > limit {
            let len = cmdline.len() - ours;
            return Err(file.error(Problem::CmdlineTooLong { len, ours, limit }));
        }

        // The initrd goes as high as it can: below the hole, and where the kernel can reach it.
        let page = PAGE_SIZE as u64;
        let initrd_len = initrd.as_ref().map_or(0, BootFile::len);
        let room = initrd_len.next_multiple_of(page);
        let reach = (u64::from(kernel.header.initrd_addr_max) + 1).min(HOLE.start as u64);
        let top = reach.min(config.memory as u64) / page * page;
        let needed = kernel.end.saturating_add(room);
        if needed > top {
            let [needed, has, reach] =
                [needed, config.memory as u64, reach].map(|n| n.div_ceil(1 << 20));
            return Err(file.error(if needed > reach {
                Problem::OutOfReach { needed, reach }
            } else {
                Problem::GuestTooSmall { needed, has }
            }));
        }
        Ok(Self {
            file,
            kernel,
            initrd,
            initrd_at: top - room..top - room + initrd_len,
            cmdline,
        })
    }

    pub(crate) fn load(self, ram: &GuestRam, config: &VmConfig) -> Result<Entry, BootError> {
        let memory = ram.memory();
        let (entry, header) = self.load_kernel(memory, config)?;
        // Unpacking leaves megabytes.
        crate::sys::trim_heap();
        if let Some(initrd) = &self.initrd {
            let to = (memory, self.initrd_at.start);
            initrd.stream(0..initrd.len(), to, Some(Origin::File), |_, _| Ok(()))?;
        }
        let boot_info = match entry {
            Entry::Linux64(_) => info::linux(header, &self.initrd_at, ram.regions()),
            Entry::Pvh(_) => info::pvh(&self.initrd_at, ram.regions()),
        };
        for (address, bytes) in [
            (layout::GDT, &registers::gdt()[..]),
            (layout::BOOT_INFO, &boot_info),
            (layout::PAGE_TABLES, &registers::page_tables()),
            (layout::CMDLINE, self.cmdline.as_bytes()),
            (layout::MP_TABLE, &mp_table::build(config.cpus)),
            (layout::ACPI_TABLES, &acpi::tables(config)),
            (layout::RESET_VECTOR, &RESET_CODE),
        ] {
            (memory.write(address, bytes)).map_err(|error| self.file.error(error.into()))?;
        }
        Ok(entry)
    }

    fn load_kernel(
        &self,
        to: &dyn Memory,
        config: &VmConfig,
    ) -> Result<(Entry, setup_header), BootError> {
        // Only the kernel knows which addresses such words leave it (`boot/compressed/kaslr.c`).
        let limits_memory = |word: &str| {
            let names = ["mem=", "memmap=", "hugepagesz="];
            names.iter().any(|name| word.starts_with(name))
        };
        let words = || self.cmdline.split_ascii_whitespace();
        if config.unpack_kernel
            && !words().any(limits_memory)
            && let Some(unpacked) = Unpacked::of(&self.file, &self.kernel)
        {
            let may_move = !words().any(|word| word == "nokaslr");
            return unpacked.load(to, self.initrd_at.start, may_move);
        }
        self.kernel.load(&self.file, to, 0, |_, _| Ok(()))?;
        Ok((self.kernel.entry, self.kernel.header))
    }
}

/// Loads the guest of `config` into plain memory, with no VM. A plan that is accepted must load.
#[cfg(feature = "fuzzing")]
pub fn fuzz_load(config: &VmConfig) {
    if let Ok(plan) = Plan::new(config) {
        let memory = memory_backend::PlainMemory::new(config.memory).expect("memory");
        let ram = GuestRam::new(std::sync::Arc::new(memory), &layout::regions(config.memory));
        plan.load(&ram, config).expect("the plan has been checked");
    }
}

fn read_headers(file: &BootFile) -> Result<Kernel, Problem> {
    let start = file.start()?;
    let kernel = if start.starts_with(elf::MAGIC) {
        elf::read(file)?
    } else if bzimage::is_one(&start) {
        bzimage::read(file)?
    } else {
        return Err(Problem::NotAKernel(describe(&start)));
    };
    for Segment { part, address, .. } in &kernel.segments {
        if part.end > file.len() {
            return Err(Problem::Truncated);
        } else if *address < layout::FIRMWARE.end as u64 {
            return Err(Problem::Unsupported("it wants to be loaded below 1 MiB"));
        }
    }
    Ok(kernel)
}

/// What a file that is no x86 kernel seems to be, by its first bytes.
fn describe(start: &[u8]) -> &'static str {
    const COMPRESSED: &str = "a compressed file, such as an initrd or an arm64 vmlinuz";
    const KINDS: [(usize, &[u8], &str); 13] = [
        (0x38, b"ARM\x64", "an arm64 kernel"),
        (0x38, b"RSC\x05", "a RISC-V kernel"),
        (0x24, b"\x18\x28\x6f\x01", "a 32-bit Arm kernel"),
        (
            0,
            b"MZ\0\0zimg",
            "a compressed EFI kernel for arm64 or another architecture",
        ),
        (0, b"MZ", "an EFI program, such as a unified kernel image"),
        (0, b"07070", "an initrd (a cpio archive)"),
        (0, b"\x1f\x8b", COMPRESSED),
        (0, b"\x28\xb5\x2f\xfd", COMPRESSED),
        (0, b"\xfd7zXZ", COMPRESSED),
        (0, b"\x02\x21\x4c\x18", COMPRESSED),
        (0, b"!<arch>", "a Debian package or another archive"),
        (0x438, b"\x53\xef", "an ext4 disk image"),
        (0x1FE, b"\x55\xaa", "a disk image"),
    ];
    let matches = |at: usize, magic| start.get(at..).is_some_and(|rest| rest.starts_with(magic));
    match KINDS.iter().find(|(at, magic, _)| matches(*at, magic)) {
        Some((_, _, kind)) => kind,
        None if start
            .iter()
            .all(|b| b.is_ascii_graphic() || b.is_ascii_whitespace()) =>
        {
            "text"
        }
        None => "data of some other kind",
    }
}
