//! The guest's physical address space, I/O ports and interrupt lines.

use std::ops::Range;

use virtio_devices::Region;

// Below the hole, a guest-physical address is also an offset in the memory.
/// Where a kernel tells a BIOS, by [`WARM_BOOT`], that the reboot is a warm one.
pub(crate) const WARM_BOOT_FLAG: usize = 0x472;
pub(crate) const WARM_BOOT: u16 = 0x1234;
pub(crate) const GDT: usize = 0x500;
/// `boot_params`, or PVH's `hvm_start_info` and its lists.
pub(crate) const BOOT_INFO: usize = 0x7000;
pub(crate) const BOOT_STACK_TOP: usize = 0x9000;
/// Six pages.
pub(crate) const PAGE_TABLES: usize = 0x9000;
pub(crate) const CMDLINE: usize = 0x2_0000;
/// Reserved in the memory map, as on a PC.
pub(crate) const FIRMWARE: Range<usize> = 0x9_FC00..0x10_0000;
/// The last KiB of base memory, where a kernel searches for it.
pub(crate) const MP_TABLE: usize = FIRMWARE.start;
/// On a page of its own.
pub(crate) const GENERATION_ID: usize = 0xD_F000;
/// The RSDP comes first, where a kernel that is not told would search for it.
pub(crate) const ACPI_TABLES: usize = 0xE_0000;
pub(crate) const RESET_VECTOR: usize = 0xF_FFF0;

/// No RAM lies here, so that devices have 32-bit addresses.
pub(crate) const HOLE: Range<usize> = 3 << 30..4 << 30;
pub(crate) const VIRTIO_BASE: u32 = 0xD000_0000;
pub(crate) const VIRTIO_SIZE: u32 = 0x1000;
/// Guests expect it at the start of Firecracker's hole, which has been at either. The second is also
/// the first virtio device's magic number, which takes no write.
pub(crate) const BOOT_TIMER: [u64; 2] = [0xC000_0000, 0xD000_0000];
pub(crate) const IO_APIC: u32 = 0xFEC0_0000;
pub(crate) const LOCAL_APIC: u32 = 0xFEE0_0000;
/// Three pages that KVM needs on Intel.
pub(crate) const KVM_TSS: usize = 0xFFFB_D000;

pub(crate) const SERIAL_PORTS: Range<u16> = 0x3F8..0x400;
pub(crate) const KEYBOARD_PORT: u16 = 0x60;
/// The keyboard controller's command and status port.
pub(crate) const RESET_PORT: u16 = 0x64;
pub(crate) const RESET_COMMAND: u8 = 0xFE;
pub(crate) const PVPANIC_PORT: u16 = 0x505;
pub(crate) const SLEEP_PORT: u16 = 0x600;
/// ACPI's fixed registers, of two bytes each, for a guest that needs them.
pub(crate) const PM_STATUS_PORT: u16 = 0x604;
pub(crate) const PM_ENABLE_PORT: u16 = 0x606;
pub(crate) const PM_CONTROL_PORT: u16 = 0x608;
/// The sleep type that powers off.
pub(crate) const SLEEP_S5: u8 = 5;

pub(crate) const KEYBOARD_IRQ: u32 = 1;
/// ACPI's generic event, which tells of a new generation ID.
pub(crate) const EVENT_IRQ: u32 = 3;
pub(crate) const SERIAL_IRQ: u32 = 4;
/// The last line of the 8259s.
pub(crate) const LAST_PIC_IRQ: u32 = 15;
/// One for each virtio device: the rest of the I/O APIC's pins.
pub(crate) const VIRTIO_IRQS: Range<u32> = 5..24;

/// Where `size` bytes of RAM lie: below the hole, and the rest above it.
pub(crate) fn regions(size: usize) -> Vec<Region> {
    let low = size.min(HOLE.start);
    [(0, 0, low), (HOLE.end as u64, low, size - low)]
        .into_iter()
        .filter(|&(_, _, len)| len > 0)
        .map(|(address, offset, len)| Region {
            address,
            offset,
            len,
        })
        .collect()
}

/// The address and interrupt line of each of a VM's `devices`, and then of its `bays`. Those share the
/// lines that are left.
pub(crate) fn virtio_windows(devices: usize, bays: usize) -> impl Iterator<Item = (u32, u32)> {
    let left = VIRTIO_IRQS.skip(devices).cycle().take(bays);
    let addresses = (VIRTIO_BASE..).step_by(VIRTIO_SIZE as usize);
    addresses.zip(VIRTIO_IRQS.take(devices).chain(left))
}
