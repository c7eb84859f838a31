//! Reads an ELF kernel's headers, its PVH entry point if it has one (Xen: `misc/pvh`), and where
//! its code is if it is Linux.

use std::ops::Range;

use linux_loader::bootparam::setup_header;
use linux_loader::elf::{Elf64_Ehdr, Elf64_Nhdr, Elf64_Phdr, PT_LOAD, PT_NOTE};

use super::{BootFile, Entry, Kernel, Problem, Segment};

pub(super) const MAGIC: &[u8] = b"\x7fELF";
const CLASS_64: u8 = 2;
const MACHINE_X86_64: u16 = 62;
const MACHINE_ARM64: u16 = 183;
const PT_INTERP: u32 = 3;
const PF_W: u32 = 2;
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
        code: None,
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
                kernel.segments.push(Segment {
                    part: in_file,
                    address: segment.p_paddr,
                    is_read_only: segment.p_flags & PF_W == 0,
                });
            }
            PT_NOTE => read_notes(file, &elf, in_file, &mut kernel)?,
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

fn read_notes(
    file: &BootFile,
    elf: &Elf64_Ehdr,
    notes: Range<u64>,
    kernel: &mut Kernel,
) -> Result<(), Problem> {
    let padded = |len: u32| u64::from(len).next_multiple_of(4);
    let mut offset = notes.start;
    while notes.end.saturating_sub(offset) >= size_of::<Elf64_Nhdr>() as u64 {
        let note: Elf64_Nhdr = file.structure(offset)?;
        let name = offset + size_of::<Elf64_Nhdr>() as u64;
        let value = name + padded(note.n_namesz);
        match (note.n_namesz, note.n_type) {
            (4, XEN_ELFNOTE_PHYS32_ENTRY) if file.structure::<[u8; 4]>(name)? == *b"Xen\0" => {
                kernel.entry = Entry::Pvh(file.structure::<u32>(value)?.into());
            }
            // Linux has had such a note since 4.19.
            (6, _) if kernel.code.is_none() && file.structure::<[u8; 6]>(name)? == *b"Linux\0" => {
                kernel.code = text_section(file, elf);
            }
            _ => {}
        }
        offset = value + padded(note.n_descsz);
    }
    Ok(())
}

/// Linux links it first, and never frees any of it.
fn text_section(file: &BootFile, elf: &Elf64_Ehdr) -> Option<Range<u64>> {
    let section = |index: u16| {
        let place = u64::from(index) * u64::from(elf.e_shentsize);
        let [name_and_type, _, _, offset, len] = file
            .structure::<[u64; 5]>(elf.e_shoff.checked_add(place)?)
            .ok()?;
        Some((
            name_and_type & u64::from(u32::MAX),
            offset..offset.checked_add(len)?,
        ))
    };
    let ((name, text), (_, names)) = (section(1)?, section(elf.e_shstrndx)?);
    let name: [u8; 6] = file.structure(names.start.checked_add(name)?).ok()?;
    (name == *b".text\0").then_some(text)
}
