//! Each kind of kernel, and each shape of machine, boots Linux.

use std::fs;

use integration::{Guest, built, in_lab, role, run_in_lab, sh};

/// Writes the ELF kernel that is packed inside the demo guest's bzImage.
fn unpack_vmlinux(path: &std::path::Path) -> Vec<u8> {
    let bzimage = fs::read(built().guest.kernel()).unwrap();
    let field = |at: usize| u32::from_le_bytes(bzimage[at..at + 4].try_into().unwrap()) as usize;
    let start = (usize::from(bzimage[0x1F1]) + 1) * 512 + field(0x248);
    // The last four bytes are the unpacked size.
    fs::write(path, &bzimage[start..start + field(0x24C) - 4]).unwrap();
    // zstd also reads gzip, xz and lz4.
    sh(&format!(
        "zstd -dcq <'{0}' >'{0}.elf'; mv '{0}.elf' '{0}'",
        path.display()
    ));
    fs::read(path).unwrap()
}

fn boot_elf(has_pvh: bool) {
    if role().is_none() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("any name");
        let mut elf = unpack_vmlinux(&path);
        let note = elf
            .windows(8)
            .position(|bytes| bytes == b"\x12\0\0\0Xen\0")
            .unwrap();
        if !has_pvh {
            elf[note] = 0x7F;
            fs::write(&path, elf).unwrap();
        }
        return run_in_lab("lab", |lab| lab.folder = folder.path().into());
    }
    let mut guest = Guest::linux(&["--kernel=any name", "--clear-pages=20000"])
        .start()
        .booted();
    // The PVH entry point makes up its own boot parameters, with Xen's loader type.
    let loader = guest.shell("cat /proc/sys/kernel/bootloader_type");
    assert_eq!(loader == "255", !has_pvh, "{loader}");
    assert!(guest.shell("wget -qO- 127.0.0.1").contains("Hello"));
    guest.send("poweroff -f\n");
    assert_eq!(guest.wait(), Some(0));
}

#[test]
#[ignore = "test-lab"]
fn an_elf_kernel_with_pvh() {
    boot_elf(true);
}

#[test]
#[ignore = "test-full"]
fn an_elf_kernel_without_pvh() {
    boot_elf(false);
}

/// Boots with `size` of RAM, and checks that the guest has and uses all of it.
fn boot_with_memory(size: &str, mib: u64) {
    in_lab(|| {
        sh("head -c 4M /dev/urandom >disk");
        let arguments = ["--memory", size, "--clear-pages=30000", "--disk=disk"];
        let mut guest = Guest::linux(&arguments).start().booted();
        let map = guest.shell("grep '^[0-9a-f].*System RAM' /proc/iomem");
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        let ranges = map
            .lines()
            .map(|line| line.split(' ').next().unwrap().split_once('-').unwrap());
        let total: u64 = ranges.map(|(first, last)| hex(last) + 1 - hex(first)).sum();
        // All but the PC's reserved area and the first page.
        assert_eq!(total.div_ceil(1 << 20), mib, "{map}");
        assert_eq!(map.contains("100000000-"), mib > 3072, "{map}");

        let ramdisk = guest.shell("dmesg | grep -o 'RAMDISK: .*'");
        assert!(hex(ramdisk.split("-0x").nth(1).unwrap().trim_end_matches(']')) < 3 << 30);
        // Linux takes its buffers from the highest zone first.
        assert_eq!(guest.shell("md5sum </dev/vda"), sh("md5sum <disk").trim());
    });
}

#[test]
#[ignore = "test-lab"]
fn memory_of_5_gib() {
    boot_with_memory("5G", 5120);
}

#[test]
#[ignore = "test-full"]
fn memory_of_4_gib() {
    boot_with_memory("4096", 4096);
}

#[test]
#[ignore = "test-full"]
fn memory_of_3_5_gib() {
    boot_with_memory("3.5GiB", 3584);
}

#[test]
#[ignore = "test-full"]
fn memory_of_3_gib() {
    boot_with_memory("3g", 3072);
}

#[test]
#[ignore = "test-lab"]
fn linux_starts_32_vcpus() {
    if role().is_none() {
        // On the wall clock, one emulated CPU cannot keep up with the timers of 32.
        return run_in_lab("lab", |lab| lab.clock = lab::Clock::Instructions);
    }
    let mut guest = Guest::linux(&["--cpus=32", "--memory=512M", "--clear-pages=65536"])
        .start()
        .booted();
    assert_eq!(guest.shell("nproc"), "32");
    assert_eq!(
        guest.shell("cat /sys/devices/system/cpu/cpu31/topology/package_cpus_list"),
        "0-31"
    );
    assert_eq!(
        guest.shell("dmesg | grep -ciE 'firmware bug|acpi (bios )?(error|warning)'"),
        "0"
    );
}

#[test]
#[ignore = "test-full"]
fn a_kernel_with_no_root_boots_panics_and_ends_with_a_hint() {
    in_lab(|| {
        let mut command = integration::cryptvmm(&["run", "--encryption=off", "--kernel"]);
        command.arg(built().guest.kernel());
        let mut guest = integration::Launch::new(command).start();
        assert_eq!(guest.wait(), Some(1));
        assert!(guest.console.text().contains("Unable to mount root fs"));
        assert!(guest.messages.text().contains("`cryptvmm image`"));
    });
}

/// With them, most boots in a small Clear hang, but not all: so the boot is no test of this.
#[test]
#[ignore = "test-lab"]
fn the_guest_is_offered_kvmclock_but_no_async_page_faults() {
    in_lab(|| {
        let mut guest = Guest::tiny(&[]).start();
        guest.console.until(">");
        guest.send("k");
        let bits = guest.console.until("k").into_bytes();
        assert_eq!([3, 4, 10, 14].map(|bit| bits[bit]), *b"1000");
    });
}
