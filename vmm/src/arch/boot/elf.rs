//! Reads an ELF kernel's headers, and its PVH entry point if it has one (Xen: `misc/pvh`).

use linux_loader::bootparam::setup_header;
use linux_loader::elf::{Elf64_Ehdr, Elf64_Nhdr, Elf64_Phdr, PT_LOAD, PT_NOTE};

use super::{BootFile, Entry, Kernel, Problem};

pub(super) const MAGIC: &[u8] = b"\x7fELF";
const CLASS_64: u8 = 2;
const MACHINE_X86_64: u16 = 62;
const MACHINE_ARM64: u16 = 183;
const PT_INTERP: u32 = 3;
const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;

pub(super) fn read(file: &BootFile) -> Result<Kernel, Problem> {
    const PROGRAM: Problem = Problem::NotAKernel("an ordinary program, library or module");
    let elf: Elf64_Ehdr = file.structure(0)?;
    match (elf.e_ident[4], elf.e_machine) {
        (CLASS_64, MACHINE_X86_64) => {}
        (_, MACHINE_ARM64) => return Err(Problem::NotAKernel("an arm64 ELF file")),
        _ => return Err(Problem::NotAKernel("an ELF file for another architecture")),
    }

    let mut kernel = Kernel {
        segments: Vec::new(),
        end: 0,
        entry: Entry::Linux64(elf.e_entry),
        // An ELF kernel has no setup header; these are the values that Linux's would hold.
        header: setup_header {
            boot_flag: 0xAA55,
            header: u32::from_le_bytes(*b"HdrS"),
            version: 0x20C,
            kernel_alignment: 2 << 20,
            cmdline_size: 2047,
            initrd_addr_max: 0x7FFF_FFFF,
            ..Default::default()
        },
    };
    for index in 0..u64::from(elf.e_phnum) {
        let offset = elf
            .e_phoff
            .saturating_add(index * u64::from(elf.e_phentsize));
        let segment: Elf64_Phdr = file.structure(offset)?;
        let in_file = segment.p_offset..segment.p_offset.saturating_add(segment.p_filesz);
        let size = segment.p_memsz.max(segment.p_filesz);
        match segment.p_type {
            PT_INTERP => return Err(PROGRAM),
            PT_LOAD if size > 0 => {
                kernel.end = kernel.end.max(segment.p_paddr.saturating_add(size));
                kernel.segments.push((in_file, segment.p_paddr));
            }
            PT_NOTE => kernel.entry = pvh_entry(file, in_file)?.unwrap_or(kernel.entry),
            _ => {}
        }
    }
    let (Entry::Linux64(entry) | Entry::Pvh(entry)) = kernel.entry;
    if kernel.segments.is_empty() {
        Err(PROGRAM)
    } else if entry >= kernel.end {
        Err(Problem::Unsupported(
            "its entry point is not a physical address inside it",
        ))
    } else {
        Ok(kernel)
    }
}

fn pvh_entry(file: &BootFile, notes: std::ops::Range<u64>) -> Result<Option<Entry>, Problem> {
    let padded = |len: u32| u64::from(len).next_multiple_of(4);
    let mut offset = notes.start;
    while notes.end.saturating_sub(offset) >= size_of::<Elf64_Nhdr>() as u64 {
        let note: Elf64_Nhdr = file.structure(offset)?;
        let name = offset + size_of::<Elf64_Nhdr>() as u64;
        let value = name + padded(note.n_namesz);
        if (note.n_type, note.n_namesz) == (XEN_ELFNOTE_PHYS32_ENTRY, 4)
            && file.structure::<[u8; 4]>(name)? == *b"Xen\0"
        {
            return Ok(Some(Entry::Pvh(file.structure::<u32>(value)?.into())));
        }
        offset = value + padded(note.n_descsz);
    }
    Ok(None)
}
