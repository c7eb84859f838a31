//! What a kernel is told at its entry point, in the form of each boot protocol.

use std::ops::Range;

use linux_loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use linux_loader::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use virtio_devices::Region;
use vm_memory::ByteValued;

use crate::layout::{ACPI_TABLES, BOOT_INFO, CMDLINE, FIRMWARE};

const RAM: u32 = 1;
const RESERVED: u32 = 2;
const UNKNOWN_LOADER: u8 = 0xFF;
const PVH_MAGIC: u32 = 0x336E_C578;

/// The "zero page".
pub(super) fn linux(mut header: setup_header, initrd: &Range<u64>, regions: &[Region]) -> Vec<u8> {
    header.type_of_loader = UNKNOWN_LOADER;
    header.cmd_line_ptr = narrow(CMDLINE as u64);
    if !initrd.is_empty() {
        header.ramdisk_image = narrow(initrd.start);
        header.ramdisk_size = narrow(initrd.end - initrd.start);
    }
    let mut parameters = boot_params {
        hdr: header,
        acpi_rsdp_addr: ACPI_TABLES as u64,
        ..Default::default()
    };
    for (addr, size, r#type) in memory_map(regions) {
        let entry = boot_e820_entry { addr, size, r#type };
        parameters.e820_table[usize::from(parameters.e820_entries)] = entry;
        parameters.e820_entries += 1;
    }
    parameters.as_slice().to_vec()
}

/// `hvm_start_info`, then the list of modules, then the memory map.
pub(super) fn pvh(initrd: &Range<u64>, regions: &[Region]) -> Vec<u8> {
    let map = memory_map(regions);
    let modules_at = BOOT_INFO + size_of::<hvm_start_info>();
    let start_info = hvm_start_info {
        magic: PVH_MAGIC,
        version: 1,
        nr_modules: (!initrd.is_empty()).into(),
        modlist_paddr: modules_at as u64,
        cmdline_paddr: CMDLINE as u64,
        rsdp_paddr: ACPI_TABLES as u64,
        memmap_paddr: (modules_at + size_of::<hvm_modlist_entry>()) as u64,
        memmap_entries: narrow(map.len() as u64),
        ..Default::default()
    };
    let module = hvm_modlist_entry {
        paddr: initrd.start,
        size: initrd.end - initrd.start,
        ..Default::default()
    };
    let mut bytes = [start_info.as_slice(), module.as_slice()].concat();
    for (addr, size, type_) in map {
        let reserved = 0;
        bytes.extend(
            hvm_memmap_table_entry {
                addr,
                size,
                type_,
                reserved,
            }
            .as_slice(),
        );
    }
    bytes
}

/// Address, size and E820 type.
fn memory_map(regions: &[Region]) -> Vec<(u64, u64, u32)> {
    let (start, end) = (FIRMWARE.start as u64, FIRMWARE.end as u64);
    let mut map = vec![(0, start, RAM), (start, end - start, RESERVED)];
    for region in regions {
        let first = region.address.max(end);
        map.push((first, region.address + region.len as u64 - first, RAM));
    }
    map
}

fn narrow(number: u64) -> u32 {
    u32::try_from(number).expect("it lies below the hole")
}
