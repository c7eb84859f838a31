//! Loads a bzImage by Linux's 16-bit boot protocol (`Documentation/arch/x86/boot.rst`).

use std::io;

use super::mailbox;
use crate::bochs_ram::Ram;

const SETUP: u64 = 0x1_0000;
const HEAP_END: u16 = 0xE000;
const CMDLINE: u32 = 0x2_0000;
const KERNEL: u64 = 1 << 20;
const INITRD: u64 = mailbox::ADDRESS + (1 << 20);

/// Its boot sector only jumps to what [`load`] has put in RAM.
pub(super) fn floppy() -> Vec<u8> {
    let instructions: [&[u8]; 5] = [
        // cli; mov ax, 0x1000
        &[0xFA, 0xB8, 0x00, 0x10],
        // mov ds, ax; mov es, ax; mov fs, ax; mov gs, ax
        &[0x8E, 0xD8, 0x8E, 0xC0, 0x8E, 0xE0, 0x8E, 0xE8],
        // mov ss, ax; mov sp, HEAP_END
        &[0x8E, 0xD0, 0xBC],
        &HEAP_END.to_le_bytes(),
        // jmp 0x1020:0
        &[0xEA, 0x00, 0x00, 0x20, 0x10],
    ];
    let mut disk = instructions.concat();
    disk.resize(1440 << 10, 0);
    disk[510..512].copy_from_slice(&[0x55, 0xAA]);
    disk
}

pub(super) fn load(ram: &Ram, kernel: &[u8], initrd: &[u8], cmdline: &str) -> io::Result<()> {
    const CAN_USE_HEAP_AND_LOADED_HIGH: u8 = 0x81;
    let sectors = kernel.get(0x1F1).map_or(0, |&n| usize::from(n) + 1);
    let parts = kernel.split_at_checked(sectors * 512);
    let parts = parts.filter(|(setup, _)| setup.get(0x202..0x206) == Some(b"HdrS"));
    let (setup, rest) = parts.ok_or_else(|| io::Error::other("the kernel is no bzImage"))?;
    let narrow = |number: u64| u32::try_from(number).map_err(io::Error::other);
    let parts: [(u64, &[u8]); 9] = [
        (SETUP, setup),
        (SETUP + 0x210, &[0xFF, CAN_USE_HEAP_AND_LOADED_HIGH]),
        (SETUP + 0x218, &narrow(INITRD)?.to_le_bytes()),
        (SETUP + 0x21C, &narrow(initrd.len() as u64)?.to_le_bytes()),
        (SETUP + 0x224, &(HEAP_END - 0x200).to_le_bytes()),
        (SETUP + 0x228, &CMDLINE.to_le_bytes()),
        (CMDLINE.into(), cmdline.as_bytes()),
        (KERNEL, rest),
        (INITRD, initrd),
    ];
    (parts.iter()).try_for_each(|(address, bytes)| ram.write(*address, bytes))
}
