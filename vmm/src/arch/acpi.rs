//! The ACPI tables of a hardware-reduced machine (ACPI 6.5, section 4.1).
//!
//! Distribution kernels learn of CPUs and virtio-mmio devices in no other way. One whose command
//! line needs the fixed hardware gets that instead.
//!
//! On a hardware-reduced machine Linux gives up the 8259s and renumbers the ISA interrupts, which
//! `noapic` and `i8042.nopnp` do not survive.

use acpi_tables::Aml;
use acpi_tables::aml::{self, Device, EISAName, Name, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use crate::config::VmConfig;
use crate::layout::{self, ACPI_TABLES};

const OEM: [u8; 6] = *b"CRYPTV";
const OEM_TABLE: [u8; 8] = *b"CRYPTVMM";
/// IA-PC boot flags: an 8042, no VGA and no CMOS clock.
const BOOT_FLAGS: u16 = 1 << 1 | 1 << 2 | 1 << 5;
/// What VMGenID's driver is notified with.
const NEW_GENERATION: u8 = 0x80;

/// The tables, laid out for [`ACPI_TABLES`].
pub(crate) fn tables(config: &VmConfig) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = (ACPI_TABLES + bytes.len()) as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = append(&dsdt(config));
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, 1);
    xsdt.add_entry(append(&fadt(dsdt, config.sci_irq())));
    xsdt.add_entry(append(&madt(config.cpus)));
    let rsdp = encode(&Rsdp::new(OEM, append(&xsdt)));
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    bytes
}

fn fadt(dsdt: u64, sci_irq: Option<u32>) -> impl Aml {
    let port = |port: u16| {
        GAS::new(
            AddressSpace::SystemIo,
            8,
            0,
            AccessSize::ByteAccess,
            port.into(),
        )
    };
    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, 1)
        .dsdt_64(dsdt)
        .flag(Flags::ResetRegSup)
        // These two mean that there is no such fixed button.
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = BOOT_FLAGS.into();
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = layout::RESET_COMMAND;
    if let Some(irq) = sci_irq {
        // It is never raised.
        fadt.sci_int = u16::try_from(irq).expect("a line").into();
        (fadt.pm1a_evt_blk, fadt.pm1_evt_len) = (u32::from(layout::PM_STATUS_PORT).into(), 4);
        (fadt.pm1a_cnt_blk, fadt.pm1_cnt_len) = (u32::from(layout::PM_CONTROL_PORT).into(), 2);
    } else {
        fadt = fadt.flag(Flags::HwReducedAcpi);
        fadt.sleep_control_reg = port(layout::SLEEP_PORT);
        fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    }
    fadt.finalize()
}

fn madt(cpus: usize) -> MADT {
    let local_apic = LocalInterruptController::Address(layout::LOCAL_APIC);
    let mut madt = MADT::new(OEM, OEM_TABLE, 1, local_apic);
    for id in (0..).take(cpus) {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    madt
}

fn dsdt(config: &VmConfig) -> Sdt {
    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, OEM_TABLE, 1);
    let serial = layout::SERIAL_PORTS.start;
    let ports = aml::IO::new(serial, serial, 1, 8);
    let uart = EISAName::new("PNP0501");
    dsdt.append_slice(&device("COM1", &uart, 0, &[&ports], layout::SERIAL_IRQ));
    let [data, command] =
        [layout::KEYBOARD_PORT, layout::RESET_PORT].map(|p| aml::IO::new(p, p, 1, 1));
    let keyboard = EISAName::new("PNP0303");
    dsdt.append_slice(&device(
        "PS2K",
        &keyboard,
        0,
        &[&data, &command],
        layout::KEYBOARD_IRQ,
    ));
    dsdt.append_slice(&generation_id());
    dsdt.append_slice(&pvpanic());
    let windows = layout::virtio_windows(config.device_count(), config.bays);
    for (index, (address, irq)) in windows.enumerate() {
        let registers = aml::Memory32Fixed::new(true, address, layout::VIRTIO_SIZE);
        let name = format!("VM{index:02}");
        dsdt.append_slice(&device(&name, &"LNRO0005", index, &[&registers], irq));
    }
    let power_off = aml::Package::new(vec![&layout::SLEEP_S5]);
    dsdt.append_slice(&encode(&Name::new("_S5_".into(), &power_off)));
    dsdt
}

fn device(
    name: &str,
    hardware: &dyn Aml,
    index: usize,
    registers: &[&dyn Aml],
    irq: u32,
) -> Vec<u8> {
    let interrupt = interrupt(irq);
    let resources = ResourceTemplate::new([registers, &[&interrupt]].concat());
    encode(&Device::new(
        format!("\\_SB_.{name}").as_str().into(),
        vec![
            &Name::new("_HID".into(), hardware),
            &Name::new("_UID".into(), &index),
            &Name::new("_CRS".into(), &resources),
        ],
    ))
}

fn pvpanic() -> Vec<u8> {
    let port = aml::IO::new(layout::PVPANIC_PORT, layout::PVPANIC_PORT, 1, 1);
    encode(&Device::new(
        "\\_SB_.PEVT".into(),
        vec![
            &Name::new("_HID".into(), &"QEMU0001"),
            &Name::new("_CRS".into(), &ResourceTemplate::new(vec![&port])),
        ],
    ))
}

/// VMGenID, and the generic event device that tells of a change (ACPI 6.5, 5.6.9).
fn generation_id() -> Vec<u8> {
    const PATH: &str = "\\_SB_.VGEN";
    let address = aml::Package::new(vec![&layout::GENERATION_ID, &aml::ZERO]);
    let counter = encode(&Device::new(
        PATH.into(),
        vec![
            &Name::new("_HID".into(), &"VMGENCTR"),
            &Name::new("_CID".into(), &"VM_Gen_Counter"),
            &Name::new("_DDN".into(), &"VM_Gen_Counter"),
            &Name::new("ADDR".into(), &address),
        ],
    ));
    let (path, interrupt) = (aml::Path::new(PATH), interrupt(layout::EVENT_IRQ));
    let notify = aml::Notify::new(&path, &NEW_GENERATION);
    let events = encode(&Device::new(
        "\\_SB_.GED_".into(),
        vec![
            &Name::new("_HID".into(), &"ACPI0013"),
            &Name::new("_CRS".into(), &ResourceTemplate::new(vec![&interrupt])),
            &aml::Method::new("_EVT".into(), 1, true, vec![&notify]),
        ],
    ));
    [counter, events].concat()
}

fn interrupt(irq: u32) -> aml::Interrupt {
    let (consumer, edge, active_low, shared) = (true, true, false, false);
    aml::Interrupt::new(consumer, edge, active_low, shared, irq)
}

fn encode(item: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    item.to_aml_bytes(&mut bytes);
    bytes
}
