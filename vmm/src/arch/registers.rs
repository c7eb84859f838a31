//! The state in which firmware would hand a CPU to the kernel.

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::{Error, VcpuFd};
use memory_backend::PAGE_SIZE;

use crate::layout::{BOOT_INFO, BOOT_STACK_TOP, GDT, PAGE_TABLES};

// Flat segments. Linux's protocol fixes the selectors of its two.
const CODE_32: (u16, u64) = (0x08, 0x00CF_9B00_0000_FFFF);
const CODE_64: (u16, u64) = (0x10, 0x00AF_9B00_0000_FFFF);
const DATA: (u16, u64) = (0x18, 0x00CF_9300_0000_FFFF);
const TASK: (u16, u64) = (0x20, 0x0000_8B00_0000_0067);

const CR0_PROTECTED: u64 = 1 | 1 << 4;
const CR0_PAGING: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
const PRESENT_WRITABLE: u64 = 0b11;
const HUGE: u64 = 1 << 7;

/// How the first vCPU starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// Linux's 64-bit boot protocol.
    Linux64(u64),
    /// Xen's PVH: 32-bit protected mode with no paging.
    Pvh(u64),
}

pub(crate) fn gdt() -> Vec<u8> {
    // In long mode, a task segment's descriptor takes two entries.
    let entries = [0, CODE_32.1, CODE_64.1, DATA.1, TASK.1, 0];
    entries
        .iter()
        .flat_map(|entry| entry.to_le_bytes())
        .collect()
}

/// Maps the first 4 GiB one to one, in 2 MiB pages: a PML4, a PDPT and four directories.
pub(crate) fn page_tables() -> Vec<u8> {
    let table = |index: usize| (PAGE_TABLES + index * PAGE_SIZE) as u64 | PRESENT_WRITABLE;
    let mut entries = vec![0; 2 * 512];
    entries[0] = table(1);
    (0..4).for_each(|gib| entries[512 + gib] = table(2 + gib));
    entries.extend((0..4 * 512).map(|page| page << 21 | HUGE | PRESENT_WRITABLE));
    entries
        .iter()
        .flat_map(|entry| entry.to_le_bytes())
        .collect()
}

pub(crate) fn set_msrs(vcpu: &VcpuFd) -> std::io::Result<()> {
    const MISC_ENABLE: u32 = 0x1A0;
    const FAST_STRINGS: u64 = 1;
    const MTRR_DEFAULT: u32 = 0x2FF;
    const ON_AND_WRITE_BACK: u64 = 1 << 11 | 6;
    super::msr::set_msrs(
        vcpu,
        [MISC_ENABLE, MTRR_DEFAULT],
        [FAST_STRINGS, ON_AND_WRITE_BACK],
    )
}

pub(crate) fn set_entry(vcpu: &VcpuFd, entry: Entry) -> Result<(), Error> {
    let mut regs = kvm_regs {
        rflags: 2,
        rsp: BOOT_STACK_TOP as u64,
        ..Default::default()
    };
    let mut sregs = vcpu.get_sregs()?;
    sregs.gdt.base = GDT as u64;
    sregs.gdt.limit = u16::try_from(gdt().len() - 1).expect("the table is small");
    sregs.idt.limit = 0;
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [segment(DATA); 5];
    sregs.tr = segment(TASK);
    sregs.cr0 = CR0_PROTECTED;
    match entry {
        Entry::Linux64(address) => {
            (regs.rip, regs.rsi) = (address, BOOT_INFO as u64);
            sregs.cs = segment(CODE_64);
            sregs.cr0 |= CR0_PAGING;
            (sregs.cr3, sregs.cr4, sregs.efer) = (PAGE_TABLES as u64, CR4_PAE, EFER_LONG_MODE);
        }
        Entry::Pvh(address) => {
            (regs.rip, regs.rbx) = (address, BOOT_INFO as u64);
            sregs.cs = segment(CODE_32);
        }
    }
    vcpu.set_sregs(&sregs)?;
    vcpu.set_regs(&regs)
}

/// What the CPU would load from a descriptor whose base is zero.
fn segment((selector, descriptor): (u16, u64)) -> kvm_segment {
    let [limit_low, limit_high, _, _, _, access, flags, _] = descriptor.to_le_bytes();
    let limit = u32::from_le_bytes([limit_low, limit_high, flags & 0xF, 0]);
    let in_pages = flags >> 7;
    kvm_segment {
        selector,
        limit: if in_pages == 1 {
            limit << 12 | 0xFFF
        } else {
            limit
        },
        type_: access & 0xF,
        s: access >> 4 & 1,
        present: access >> 7,
        l: flags >> 5 & 1,
        db: flags >> 6 & 1,
        g: in_pages,
        ..Default::default()
    }
}
