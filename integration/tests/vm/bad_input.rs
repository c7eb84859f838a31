//! Bad input is refused before any VM exists, so these need no lab.

use std::fs;
use std::process::Command;

use integration::{built, cryptvmm, sh, stdout_of, tiny};

use crate::assert_refused;

/// A run that can never get as far as KVM, whatever this machine has: its socket is impossible.
fn run(kernel: impl AsRef<std::ffi::OsStr>, arguments: &[&str]) -> Command {
    let mut command = cryptvmm(&["run", "--api-sock=/dev/null"]);
    command.arg("--kernel").arg(kernel).args(arguments);
    command
}

const ACCEPTED: &str = "API socket /dev/null";

#[test]
fn a_wrong_kernel_is_told_by_what_it_looks_like() {
    let folder = tempfile::tempdir().unwrap();
    let kernel = folder.path().join("bzImage");
    let with = |mut bytes: Vec<u8>, at: usize, patch: &[u8]| {
        bytes[at..at + patch.len()].copy_from_slice(patch);
        bytes
    };
    let real = fs::read(built().guest.kernel()).unwrap();
    for (contents, words) in [
        (
            with(with(vec![0; 4096], 0, b"MZ"), 0x38, b"ARM\x64"),
            "an arm64 kernel",
        ),
        (with(tiny::kernel(), 18, &[183]), "an arm64 ELF file"),
        (fs::read(built().guest.initrd()).unwrap(), "an initrd"),
        (b"\x1f\x8b\x08\0\0\0".into(), "a compressed file"),
        (b"<html>404</html>\n".into(), "looks like text"),
        (fs::read("/bin/sh").unwrap(), "an ordinary program"),
        (Vec::new(), "an empty file"),
        (
            real[..real.len() / 2].into(),
            "shorter than its headers say",
        ),
        (tiny::kernel()[..200].into(), "shorter than its headers say"),
        (with(real.clone(), 0x236, &[0]), "a 32-bit kernel"),
        (real, ACCEPTED),
        (tiny::kernel(), ACCEPTED),
    ] {
        fs::write(&kernel, contents).unwrap();
        assert_refused(&mut run(&kernel, &[]), 1, &[words]);
    }
    assert_refused(&mut run(folder.path(), &[]), 1, &["a folder"]);
    assert_refused(
        &mut run("missing", &[]),
        1,
        &["kernel missing: No such file"],
    );
    sh(&format!("rm '{0}'; mkfifo '{0}'", kernel.display()));
    assert_refused(&mut run(&kernel, &[]), 1, &["not a regular file"]);
}

#[test]
fn damaged_kernel_headers_never_crash_the_loader() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = vmm::VmConfig::new(folder.path().join("kernel"));
    config.api_sock = Some("/dev/null".into());
    let mut bzimage = fs::read(built().guest.kernel()).unwrap();
    bzimage.truncate(40_000);
    bzimage[0x1F4..0x1F8].fill(0);
    let mut rng = fastrand::Rng::with_seed(12);
    for (original, header) in [(bzimage, 0x1F1..0x268), (tiny::kernel(), 0..120)] {
        let (mut accepted, mut refused) = (0, 0);
        for _ in 0..2000 {
            let mut kernel = original.clone();
            for _ in 0..rng.u8(1..4) {
                let (at, len) = (rng.usize(header.clone()), rng.usize(1..9));
                kernel[at..at + len].fill(*rng.choice(&[0, 1, 4, 0x7F, 0xFF]).unwrap());
            }
            fs::write(&config.kernel, kernel).unwrap();
            match vmm::Vm::new(&config, vmm::Host::default()).err().unwrap() {
                vmm::Error::Socket(_) => accepted += 1,
                vmm::Error::Boot(_) => refused += 1,
                other => panic!("{other}"),
            }
        }
        assert!(accepted > 100 && refused > 100, "{accepted} {refused}");
    }
}

#[test]
fn a_guest_too_small_is_told_the_size_that_it_needs() {
    let image = &built().guest;
    let initrd = format!("--initrd={}", image.initrd().display());
    let sized = |mib: u64| run(image.kernel(), &[&initrd, &format!("--memory={mib}")]);
    let message = String::from_utf8(sized(32).output().unwrap().stderr).unwrap();
    let named = message
        .split("--memory ")
        .nth(1)
        .unwrap()
        .split('M')
        .next()
        .unwrap();
    let named: u64 = named.parse().unwrap();

    let kernel = fs::read(image.kernel()).unwrap();
    let init_size = u32::from_le_bytes(kernel[0x260..0x264].try_into().unwrap());
    assert!(named << 20 >= u64::from(init_size) + image.initrd().metadata().unwrap().len());
    assert_refused(&mut sized(named - 1), 1, &[&format!("needs {named} MiB")]);
    assert_refused(&mut sized(named), 1, &[ACCEPTED]);
}

#[test]
fn a_command_line_over_the_limit_is_refused_with_the_limit() {
    let with = |len| run(built().guest.kernel(), &["--cmdline", &"x".repeat(len)]);
    assert_refused(
        &mut with(1998),
        1,
        &["limited to 2047 bytes", "has 1998", "adds 50"],
    );
    assert_refused(&mut with(1997), 1, &[ACCEPTED]);
}

#[test]
fn bad_usage_has_status_2_and_says_the_way_out() {
    let lock_to = format!("--lock-to={}", control::Identity::generate().1);
    let many = ["--tap=t"; 20];
    for (arguments, words) in [
        (
            &["--clear-pages=64", "--cpus=2"][..],
            "too small for 2 vCPUs: one instruction can need more pages than that. Use at least 256.",
        ),
        (&["--clear-pages=1.5"], "--clear-pages"),
        (&["--cpus=0"], "1 to 32"),
        (&["--cpus=33"], "1 to 32"),
        (&["--memory=lots"], "512M or 1.5G"),
        (&["--memory=268435456"], "a bare number is MiB"),
        (&["--encryption=maybe"], "on, off"),
        (&["--tap=a-name-that-is-too-long"], "1 to 15 bytes"),
        (&many, "at most 19"),
        (&["--lock-to=age1nonsense"], "not an age recipient"),
        (&["--lock-to=ssh-ed25519 AAAA"], "not an age recipient"),
        (&["--lock-unless-pinged=5m"], "needs --lock-to"),
        (&[&lock_to, "--encryption=off"], "needs --encryption on"),
        (&["--seal-idle-after=soon"], "500ms, 30s, 5m or 1h"),
        (&["--seal-idle-after=0"], "too short"),
        (&["--tpm=/dev/tpm0"], "needs --key-root tpm"),
        (&["--clear-pages=256KiB"], "Use at least 128"),
        (&["--clear-pages=101%"], "above 0%, up to 100%"),
        (&["--boot-clear-pages=512"], "at least as large"),
        (&["--boot-clear-for=1m"], "--boot-clear-pages"),
        (&["--warm-keys=0"], "--warm-keys"),
    ] {
        assert_refused(&mut run("unread", arguments), 2, &[words]);
    }
    assert_refused(&mut cryptvmm(&["ctl", "status"]), 2, &["--api-sock"]);
    assert_refused(
        &mut cryptvmm(&["ctl", "--api-sock=none", "status"]),
        1,
        &["nothing answers at none"],
    );
}

#[test]
fn a_secret_key_in_the_wrong_place_is_refused_and_not_repeated() {
    const SECRET: &str = "AGE-SECRET-KEY-1QQQQ";
    for mut command in [
        run("unread", &["--lock-to", SECRET]),
        cryptvmm(&["ctl", "--api-sock=none", "unlock", "--identity", SECRET]),
    ] {
        let output = command.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{message}");
        assert!(
            message.contains("key") && !message.contains("QQQQ"),
            "{message}"
        );
    }
}

#[test]
fn the_released_binary_has_no_test_hook() {
    let has_hooks = |package: &str, edges: &str| {
        let mut tree = Command::new(env!("CARGO"));
        tree.args(["tree", "--locked", "--format={f}", "--package", package]);
        stdout_of(tree.args(["--edges", edges])).contains("test-hooks")
    };
    for package in ["cryptvmm", "cryptvmm-preload", "cryptvmm-capi"] {
        assert!(!has_hooks(package, "normal"), "{package}");
    }
    assert!(has_hooks("integration", "normal,dev"), "the control");
}

#[test]
fn image_writes_the_guest_and_keeps_a_kernel_that_is_not_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let out = images::Image::in_folder(folder.path().join("new, é"));
    let image = |flags: &[&str]| {
        let mut command = cryptvmm(&["image", "--out"]);
        command.arg(out.folder()).args(flags);
        command
    };
    let is_demo = || fs::read(out.kernel()).unwrap() == fs::read(built().guest.kernel()).unwrap();
    stdout_of(&mut image(&[]));
    stdout_of(&mut image(&[]));
    assert!(is_demo() && out.initrd().exists());

    fs::write(out.kernel(), "mine").unwrap();
    assert_refused(&mut image(&[]), 1, &["--force"]);
    assert!(!is_demo());
    stdout_of(&mut image(&["--force"]));
    assert!(is_demo());
}
