//! A stock QEMU's guest gets encrypted RAM.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use control::Client;
use integration::exec::under;
use integration::signer::Daemon;
use integration::{Stream, built, in_lab};

use super::{SMALLEST, on_a_fit_host};

/// Boots in `at_boot` pages, and then keeps 16 MiB of data in `later`.
fn boots_and_keeps_its_data(folder: &Path, accelerator: &str, [at_boot, later]: [usize; 2]) {
    let (guest, clear) = (&built().guest, format!("--clear-pages={at_boot}"));
    let mut qemu = under(&[&clear, "--api-sock=sock"], "qemu-system-x86_64");
    qemu.args([
        "-accel",
        accelerator,
        "-m",
        "256",
        "-append",
        "console=ttyS0 quiet",
    ]);
    qemu.args("-nodefaults -no-reboot -display none -serial stdio".split(' '));
    qemu.arg("-kernel")
        .arg(guest.kernel())
        .arg("-initrd")
        .arg(guest.initrd());
    let mut qemu = Daemon::start(
        qemu.current_dir(folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped()),
    );
    let mut console = Stream::collect(qemu.child.stdout.take().unwrap());
    let mut stdin = qemu.child.stdin.take().unwrap();
    console.until("The demo guest is ready");
    console.until("# ");
    let api = Client::new(folder.join("sock"));
    api.resize(later).unwrap();
    let mut sum_of = |script: &str| {
        writeln!(stdin, "{script} | md5sum").unwrap();
        console.until("  -\n").lines().last().unwrap().to_owned()
    };
    let sum = sum_of("head -c 16m /dev/urandom | tee /tmp/data");
    assert_eq!((sum.len(), sum_of("cat /tmp/data")), (32, sum));
    let status = api.status().unwrap();
    assert!(status.peak <= later && status.crypt > 20_000, "{status:?}");
    writeln!(stdin, "poweroff -f").unwrap();
    assert!(qemu.child.wait().unwrap().success());
    assert!(
        !qemu.messages.text().contains("QEMU's"),
        "no warning of ours"
    );
}

#[test]
#[ignore = "test-lab"]
fn linux_boots_under_tcg() {
    on_a_fit_host(|folder| boots_and_keeps_its_data(folder, "tcg", [16_384, 4096]));
}

#[test]
#[ignore = "test-full"]
fn linux_boots_under_kvm() {
    in_lab(|| boots_and_keeps_its_data(tempfile::tempdir().unwrap().path(), "kvm", [60_000, 2048]));
}

#[test]
fn an_option_that_defeats_it_is_refused_unless_that_is_allowed() {
    on_a_fit_host(|_| {
        let qemu = |flags| {
            let mut qemu = under(flags, "qemu-system-x86_64");
            qemu.args(["-version", "-mem-path", "/dev/shm"])
                .stdout(Stdio::null());
            qemu
        };
        let words = ["-mem-path", "PLAINTEXT", "--allow-unprotected"];
        crate::assert_refused(&mut qemu(SMALLEST), 1, &words);
        crate::assert_refused(&mut qemu(&["--allow-unprotected"]), 0, &words[..2]);
    });
}
