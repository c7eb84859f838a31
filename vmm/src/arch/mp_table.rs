//! The CPUs and interrupts in the form of Intel's MultiProcessor Specification 1.4, for kernels
//! without ACPI.

use crate::layout::{IO_APIC, LOCAL_APIC, MP_TABLE, VIRTIO_IRQS};

const REVISION: u8 = 4;
const POINTER_BYTES: usize = 16;
const HEADER_BYTES: usize = 44;

/// The floating pointer and then the table, laid out for [`MP_TABLE`].
pub(crate) fn build(cpus: usize) -> Vec<u8> {
    let cpus = u8::try_from(cpus).expect("the configuration was validated");
    let (io_apic, enabled, boots) = (cpus, 1, 2);
    let mut entries = Vec::new();
    for id in 0..cpus {
        let flags = if id == 0 { enabled | boots } else { enabled };
        // Family 6, with an FPU and an APIC.
        let mut processor = vec![0, id, 0x14, flags, 0, 6, 0, 0, 1, 2];
        processor.resize(20, 0);
        entries.push(processor);
    }
    entries.push(b"\x01\0ISA   ".into());
    entries.push([[2, io_apic, 0x11, enabled], IO_APIC.to_le_bytes()].concat());
    // Each line of the bus goes to the pin of the same number.
    let pins = (0..).take(VIRTIO_IRQS.end as usize);
    entries.extend(pins.map(|pin| vec![3, 0, 0, 0, 0, pin, io_apic, pin]));
    // The 8259s go to the first CPU's LINT0, and NMI to LINT1 of all.
    entries.extend([
        vec![4, 3, 0, 0, 0, 0, 0, 0],
        vec![4, 1, 0, 0, 0, 0, 0xFF, 1],
    ]);

    let short = |n: usize| u16::try_from(n).expect("the table is small").to_le_bytes();
    let body = entries.concat();
    let table = [
        &b"PCMP"[..],
        &short(HEADER_BYTES + body.len()),
        &[REVISION, 0],
        b"CRYPTVMMMICROVM     ",
        &[0; 6],
        &short(entries.len()),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &body,
    ];
    let address = (MP_TABLE + POINTER_BYTES).to_le_bytes();
    let pointer = [b"_MP_", &address[..4], &[1, REVISION], &[0; 6]];
    [summed(pointer.concat(), 10), summed(table.concat(), 7)].concat()
}

fn summed(mut bytes: Vec<u8>, checksum_at: usize) -> Vec<u8> {
    bytes[checksum_at] = bytes.iter().fold(0, |sum, &byte| sum.wrapping_sub(byte));
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_whole_and_fits_the_last_kib_of_base_memory() {
        for cpus in 1..=crate::config::MAX_CPUS {
            let bytes = build(cpus);
            assert!(bytes.len() <= 1024);
            let (pointer, table) = bytes.split_at(POINTER_BYTES);
            for part in [pointer, table] {
                assert_eq!(part.iter().map(|&b| usize::from(b)).sum::<usize>() % 256, 0);
            }
            let short = |at: usize| usize::from(u16::from_le_bytes([table[at], table[at + 1]]));
            assert_eq!(short(4), table.len());
            assert_eq!(
                HEADER_BYTES + cpus * 20 + (short(34) - cpus) * 8,
                table.len()
            );
        }
    }
}
