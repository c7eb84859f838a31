//! Disks that QEMU has too. It is a program of its own, since a fork would hold other tests' locks.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use tempfile::NamedTempFile;
use virtio_devices::block::Disk;

fn image() -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    file.as_file().set_len(512).unwrap();
    file
}

/// QEMU with `file` as a drive, once it has tried to open it.
fn qemu_with(file: &NamedTempFile, read_only: bool) -> Option<Child> {
    let drive = format!(
        "file={},format=raw,if=virtio,readonly={read_only}",
        file.path().display()
    );
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args("-accel tcg -S -nodefaults -display none -m 8 -qmp stdio -drive".split(' '));
    let qemu = qemu.arg(drive).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut qemu = qemu.spawn().expect("QEMU is installed");
    // It fails if QEMU has ended already.
    let _ = writeln!(
        qemu.stdin.as_ref().unwrap(),
        r#"{{"execute": "qmp_capabilities"}}"#
    );
    let mut lines = BufReader::new(qemu.stdout.as_mut().unwrap()).lines();
    if lines.any(|line| line.unwrap().contains("return")) {
        return Some(qemu);
    }
    assert!(!qemu.wait().unwrap().success());
    None
}

#[test]
fn a_disk_is_shared_with_qemu_only_if_neither_writes() {
    let end = |mut qemu: Child| drop((qemu.kill(), qemu.wait()));
    for (theirs, ours) in [(false, false), (false, true), (true, false), (true, true)] {
        let file = image();
        let qemu = qemu_with(&file, theirs).unwrap();
        let refusal = Disk::open(file.path(), ours).err();
        end(qemu);
        let is_in_use = refusal.map(|it| it.to_string().contains("in use"));
        assert_eq!(is_in_use, (!(theirs && ours)).then_some(true));

        let file = image();
        let _disk = Disk::open(file.path(), ours).unwrap();
        assert_eq!(qemu_with(&file, theirs).map(end).is_some(), theirs && ours);
    }
}
