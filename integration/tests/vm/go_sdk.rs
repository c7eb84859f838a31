//! Firecracker's own Go SDK, unmodified, drives a Linux guest. The scenario is in `go-sdk/`.

use std::fs;
use std::path::Path;
use std::process::Command;

use aho_corasick::AhoCorasick;
use integration::{PATIENCE, built, role, run_in_lab, sh, stdout_of};
use memory_backend::Memory;

use crate::snapshots::{decrypted, make_identity};

const PATTERN: &str = "HELD IN THE GUEST'S RAM";

/// Builds the launcher, the root disk, and the demo guest's initrd with one more script.
fn build_in(folder: &Path) {
    let mut go = Command::new("go");
    go.env(
        "PATH",
        std::env::var("PATH").unwrap() + ":/usr/local/go/bin",
    );
    go.args(["build", "-buildvcs=false", "-o"])
        .arg(folder)
        .arg("./...");
    go.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/go-sdk"));
    stdout_of(go.env("CGO_ENABLED", "0"));
    let disk = "mkdir root; mv guest root/init; printf 'from the disk' >root/unread
                /usr/sbin/mke2fs -q -t ext4 -d root root.ext4 16M";
    stdout_of(Command::new("sh").args(["-ec", disk]).current_dir(folder));

    let mut initrd = fs::read(built().guest.initrd()).unwrap();
    let (name, script) = ("to-root\0", include_str!("../../go-sdk/guest/initrd.sh"));
    let fields = [
        1,
        0o100_755,
        0,
        0,
        1,
        0,
        script.len(),
        0,
        0,
        0,
        0,
        name.len(),
        0,
    ];
    let header = format!(
        "070701{}{name}",
        fields.map(|n| format!("{n:08x}")).concat()
    );
    for part in ["", &header, script] {
        initrd.extend(part.as_bytes());
        initrd.resize(initrd.len().next_multiple_of(4), 0);
    }
    fs::write(folder.join("initrd"), initrd).unwrap();
}

#[test]
#[ignore = "test-full"]
fn the_sdk_boots_reaches_pauses_saves_restores_twice_and_stops_a_guest() {
    scenario(192, "i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd");
}

#[test]
#[ignore = "test-full"]
fn the_sdk_does_that_with_over_3_gib() {
    scenario(3328, "");
}

#[test]
#[ignore = "test-full"]
fn the_sdk_does_that_with_noapic() {
    scenario(192, "noapic");
}

fn scenario(memory_mib: usize, kernel_args: &str) {
    if role().is_none() {
        return run_in_lab("sdk", |lab| build_in(&lab.folder));
    }
    let recipient = make_identity();
    sh(&format!(
        "mkdir /run/vm; cp launcher root.ext4 initrd identity /run/vm; cd /run/vm; touch empty
         ln -s '{}' firecracker; ln -s '{}' kernel
         ip tuntap add tap0 mode tap; ip address add 172.16.0.1/24 dev tap0; ip link set tap0 up",
        built().binary.display(),
        built().guest.kernel().display(),
    ));
    let mut launcher = Command::new("/run/vm/launcher");
    launcher.arg(memory_mib.to_string());
    launcher.args("console=ttyS0 quiet reboot=k panic=1 pci=off rdinit=/to-root".split(' '));
    launcher.args([
        "cryptvmm.clear_pages=40000",
        &format!("cryptvmm.lock_to={recipient}"),
    ]);
    launcher.arg(kernel_args);
    // The lab is slower than the SDK's own limits allow.
    let limit = PATIENCE.as_millis().to_string();
    launcher.current_dir("/run/vm").envs([
        ("PATH", "/run/vm"),
        ("CRYPTVMM_IDENTITY", "identity"),
        ("FIRECRACKER_GO_SDK_INIT_TIMEOUT_SECONDS", "600"),
        ("FIRECRACKER_GO_SDK_REQUEST_TIMEOUT_MILLISECONDS", &limit),
    ]);
    // Its output is not piped: a VMM that it leaves behind would keep the pipe open.
    assert!(launcher.status().unwrap().success());

    let searcher = AhoCorasick::new([PATTERN]).unwrap();
    for file in ["/run/vm/state", "/run/vm/memory"] {
        let mut found = searcher.stream_find_iter(fs::File::open(file).unwrap());
        assert!(found.next().is_none(), "{file}");
    }
    let ((_, memory), mut chunk) = (decrypted("/run/vm/memory"), vec![0; 1 << 16]);
    let has_it = |at| {
        memory.read(at, &mut chunk).unwrap();
        searcher.stream_find_iter(&chunk[..]).next().is_some()
    };
    assert!(
        (0..memory.size()).step_by(1 << 16).any(has_it),
        "the control"
    );
}
