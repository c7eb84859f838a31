//! Images of the lab's RAM, while a command has a disk's master key.

use std::collections::BTreeMap;
use std::fs::{self, File};

use aho_corasick::AhoCorasick;
use integration::{eventually, observe_in_lab, role};
use lab::Lab;
use vmm::disk::NewDisk;

use super::Desk;

const CHANGES: [&str; 2] = ["add-key --to $B --to $TOY", "remove-key --to $B"];

/// The plugin notes its call in a FIFO, and so waits like one that wants a touch.
fn change_the_slots() {
    let (desk, folder) = (Desk::new(), std::env::current_dir().unwrap());
    desk.sh(&format!("cp {folder:?}/disk {folder:?}/a .; mkfifo calls"));
    for change in CHANGES {
        let script = format!("exec cryptvmm disk {change} disk --identity a");
        let mut command = desk.command(&script).spawn().unwrap();
        eventually("the plugin", || {
            assert!(command.try_wait().unwrap().is_none(), "{change}");
            let (is_waiting, _) = desk.outcome("grep -q ^age-plugin-toy /proc/[0-9]*/comm");
            is_waiting.then_some(())
        });
        lab::request_image(change).unwrap();
        let calls = desk.0.path().join("calls");
        let _reader = File::options().read(true).write(true).open(calls).unwrap();
        assert!(command.wait().unwrap().success(), "{change}");
    }
    let _in_ram = fs::read("key").unwrap();
    lab::request_image("the control").unwrap();
}

#[test]
#[ignore = "test-full"]
fn the_master_key_is_sealed_while_a_change_of_slots_waits() {
    if role().is_some() {
        return change_the_slots();
    }
    let desk = Desk::new();
    let disk = NewDisk {
        size: Some(1 << 20),
        recipients: vec![desk.sh("printf %s $A")],
        ..NewDisk::default()
    };
    let key = disk.create(&desk.0.path().join("disk"), |_, _| {}).unwrap();
    let prepare = |lab: &mut Lab| {
        desk.sh(&format!("cp disk a {:?}", lab.folder));
        fs::write(lab.folder.join("key"), &*key).unwrap();
        lab.memory_mib = 512;
    };
    let (search, mut found) = (AhoCorasick::new(key.chunks(16)).unwrap(), BTreeMap::new());
    observe_in_lab(prepare, |label, ram, _| {
        let pieces = search.find_iter(&fs::read(ram).unwrap()).count();
        found.insert(label.to_owned(), pieces);
    });
    assert!(found["the control"] >= 4);
    assert_eq!(CHANGES.map(|change| found[change]), [0; 2]);
}
