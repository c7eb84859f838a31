//! `--arena-file`

use std::path::Path;

use images::PatternGuest;
use integration::{Guest, Launch, cryptvmm, in_lab, role, run_in_lab, sh};

#[test]
#[ignore = "test-full"]
fn a_guest_can_be_larger_than_its_host() {
    if role().is_none() {
        return run_in_lab("small host", |lab| lab.memory_mib = 256);
    }
    let kernel = PatternGuest::new(400 << 20).unwrap().kernel();
    std::fs::write("kernel", kernel).unwrap();
    sh("truncate -s 1M disk");
    let mut command = cryptvmm(&["run", "--kernel=kernel", "--memory=400M"]);
    command.args(["--disk=disk", "--arena-file=arena"]);
    let mut guest = Launch::new(command).start();
    guest.console.until(&".".repeat(50));
    assert!(guest.status().crypt > 390 * 256 && !guest.console.text().contains('!'));
    guest.send("p");
    assert_eq!(guest.wait(), Some(0));
    assert!(!Path::new("arena").exists());
}

#[test]
#[ignore = "test-lab"]
fn a_disk_too_small_for_the_arena_is_refused_before_the_boot() {
    in_lab(|| {
        sh("mkdir /run/small; mount -t tmpfs -o size=64M tmpfs /run/small");
        let mut guest = Guest::tiny(&["--arena-file=/run/small/arena"]).start();
        assert_eq!(
            (guest.wait(), guest.console.text()),
            (Some(1), String::new())
        );
        let message = guest.messages.text();
        assert!(message.contains("No space left") && message.contains("It needs 128 MiB"));
        assert_eq!(sh("ls /run/small"), "");
    });
}
