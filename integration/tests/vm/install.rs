//! The demo works from each way of installing, away from the checkout and with an empty cache.

use std::path::Path;
use std::process::Command;

use integration::stdout_of;

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Runs `make dist`, and unpacks its archive in `folder`.
pub fn unpack_dist(folder: &Path) {
    let mut make = Command::new("make");
    make.arg("dist").arg(format!("DIST={}", folder.display()));
    stdout_of(make.current_dir(checkout()));
    let mut unpack = Command::new("sh");
    stdout_of(
        unpack
            .args(["-c", "tar --strip-components=1 -xf cryptvmm-*.tar.gz"])
            .current_dir(folder),
    );
}

fn assert_demo_works(binary: &Path, folder: &Path) {
    // With the CPU's flags hidden the demo must use the lab, so no test runs a vCPU on this machine.
    let hide_kvm = "mount --bind /dev/null /proc/cpuinfo; exec \"$0\" demo";
    let mut demo = Command::new("unshare");
    demo.args(["--map-root-user", "--mount", "sh", "-ec", hide_kvm])
        .arg(binary);
    demo.current_dir(folder)
        .env_remove(memory_backend::host::KEY_ROOT_VARIABLE)
        .env("CRYPTVMM_CACHE", folder.join("cache"));
    let shown = stdout_of(&mut demo);
    assert!(shown.starts_with("Using the lab"), "{shown}");
    assert_eq!(
        shown.matches("Hello from the cryptvmm demo guest").count(),
        2,
        "{shown}"
    );
    assert!(
        shown.contains("pages           1024") && shown.contains("Done."),
        "{shown}"
    );
    assert!(shown.contains("debug registers") && !shown.contains("everything"));
    // In the lab, which can page a program whatever this host is.
    let script = "\"$0\" exec -- sh -c 'cat /proc/$$/task/*/comm' && \"$0\" library --prefix made";
    let mut lab = Command::new(binary);
    lab.env_remove(memory_backend::host::KEY_ROOT_VARIABLE);
    lab.args(["lab", "--retries=2", "--", "sh", "-c", script])
        .arg(binary);
    assert_eq!(stdout_of(lab.current_dir(folder)), "sh\ncryptvmm-pager\n");
    assert!(folder.join("made/lib/libcryptvmm.so").exists());
}

#[test]
#[ignore = "test-full"]
fn from_cargo_install_of_the_committed_tree() {
    let folder = tempfile::tempdir().unwrap();
    let mut install = Command::new("cargo");
    install.args([
        "install",
        "--git",
        &format!("file://{}", checkout().display()),
        "--root",
        ".",
        "cryptvmm",
    ]);
    stdout_of(install.current_dir(&folder));
    assert_demo_works(&folder.path().join("bin/cryptvmm"), folder.path());
}

#[test]
#[ignore = "test-full"]
fn from_the_archive_of_make_dist() {
    let folder = tempfile::tempdir().unwrap();
    unpack_dist(folder.path());
    for file in [
        "docs/security.md",
        "module/dkms.conf",
        "lib/pkgconfig/cryptvmm.pc",
        "man/man1/cryptvmm-run.1",
        "completions/_cryptvmm",
    ] {
        assert!(folder.path().join(file).exists(), "{file}");
    }
    // There is no library in there, so only a static program starts.
    let jailed = |program| {
        let mut chroot = Command::new("unshare");
        chroot.args(["--map-root-user", "--root=.", program, "--version"]);
        chroot.current_dir(&folder).output().unwrap().stdout
    };
    for name in ["/firecracker", "/firecracker-cryptvmm"] {
        assert!(jailed(name).starts_with(b"Firecracker v1."));
    }
    assert!(jailed("/cryptvmm").is_empty(), "the control");
    assert_demo_works(&folder.path().join("cryptvmm"), folder.path());
}
