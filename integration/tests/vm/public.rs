//! Public pages in Debian's kernel: its code, the initrd's files and a public disk stay outside Clear.

use std::fs::File;
use std::os::unix::fs::FileExt;

use images::Linux;
use integration::exec::compile;
use integration::{
    Guest, Launch, built, cryptvmm, eventually, fetch, in_lab, role, run_in_lab, sh, stdout_of,
};

use crate::assert_refused;
use crate::snapshots::make_identity;

/// Too few for nginx unless both the kernel's code and the initrd's files are public.
const SMALL: usize = 448;
const DISK_PAGES: usize = 1024;

/// The pages that userfaultfd write-protects, and that have a frame, by the kernel's account.
pub fn protected_pages(guest: &Guest) -> usize {
    const PRESENT_AND_PROTECTED: u64 = 1 << 63 | 1 << 57;
    let pagemap = File::open(guest.proc("pagemap")).unwrap();
    let count = |mapping: crate::Mapping| {
        let mut entries = vec![0; 8 * mapping.pages];
        (pagemap.read_exact_at(&mut entries, mapping.start / 4096 * 8)).unwrap();
        let entries = entries
            .as_chunks()
            .0
            .iter()
            .map(|it| u64::from_le_bytes(*it));
        let is_public = |entry: &u64| entry & PRESENT_AND_PROTECTED == PRESENT_AND_PROTECTED;
        entries.filter(is_public).count()
    };
    let watched = crate::mappings(guest).into_iter();
    watched
        .filter(|it| it.flags.contains("uw"))
        .map(count)
        .sum()
}

fn nginx_comes_to_fit(guest: &Guest) {
    guest.api().resize(SMALL).unwrap();
    eventually("a working set that fits", || {
        let before = guest.status().faults;
        (0..10).for_each(|_| drop(fetch("/").unwrap()));
        (guest.status().faults - before < 10 * 20).then_some(())
    });
    assert!(guest.status().peak <= SMALL);
}

/// By how many the public pages grow when the guest reads `disk` into its cache.
fn gained_by_reading(guest: &mut Guest, disk: &str) -> isize {
    let before = guest.status().public;
    let sum = guest.shell(&format!("exec 7</dev/{disk}; md5sum <&7"));
    assert_eq!(sum, sh("md5sum </run/public").trim());
    let gained = guest.status().public.cast_signed() - before.cast_signed();
    guest.shell("exec 7<&-");
    gained
}

fn lives_with_them() {
    sh("head -c 4M /dev/urandom >/run/public; cp /run/public /run/private");
    let lock_to = format!("--lock-to={}", make_identity());
    let disks = ["--disk=/run/private,ro", "--disk=/run/public,ro,public"];
    let flags = [&[&*lock_to, "--clear-pages=32768"][..], &disks].concat();
    let mut guest = Guest::linux(&flags).with_tap().start().booted();
    nginx_comes_to_fit(&guest);
    eventually("the kernel's count", || {
        (protected_pages(&guest) == guest.status().public).then_some(())
    });
    let socket = guest.socket();
    let ctl = |words: &[&str]| stdout_of(cryptvmm(&["ctl", "--api-sock"]).arg(&socket).args(words));
    assert!(ctl(&["status"]).contains("pages of public files"));

    guest.api().resize(32768).unwrap();
    let half = (DISK_PAGES / 2).cast_signed();
    assert!(gained_by_reading(&mut guest, "vda") < half);
    assert!(gained_by_reading(&mut guest, "vdb") > half);

    ctl(&["lock"]);
    let (locked, by_the_kernel) = (guest.status(), protected_pages(&guest));
    assert_eq!((locked.resident, locked.public), (0, by_the_kernel));
    ctl(&["unlock", "--identity=identity"]);
    assert!(guest.status().public > locked.public + 3000, "{locked:?}");
    nginx_comes_to_fit(&guest);

    ctl(&["snapshot", "/run/saved"]);
    nginx_comes_to_fit(&guest);
    drop(guest);
    let restore = ["run", "--restore=/run/saved", "--identity=identity"];
    let restored = Launch::new(cryptvmm(&restore)).start().serving();
    eventually("nginx", || fetch("/").ok());
    nginx_comes_to_fit(&restored);
}

#[test]
#[ignore = "test-lab"]
fn nginx_fits_in_448_pages_through_a_lock_and_a_snapshot() {
    in_lab(lives_with_them);
}

#[test]
#[ignore = "test-full: only Debian 12 has this kernel"]
fn it_does_with_a_memfd_on_linux_6_1() {
    match role() {
        Some(_) => lives_with_them(),
        None => run_in_lab("lab", |lab| lab.linux = Linux::V6_1),
    }
}

#[test]
#[ignore = "test-lab"]
fn they_can_be_turned_off_and_an_encrypted_disk_has_none() {
    in_lab(|| {
        sh("head -c 1M /dev/urandom >initrd");
        for (flag, pages) in [("--public-pages=on", 256), ("--public-pages=off", 0)] {
            let guest = Guest::tiny(&["--initrd=initrd", flag]).start().serving();
            assert_eq!([guest.status().public, protected_pages(&guest)], [pages; 2]);
        }
        let to = format!("--to={}", make_identity());
        stdout_of(&mut cryptvmm(&["disk", "create", "luks", "--size=1M", &to]));
        let mut launch = Guest::tiny(&["--disk=luks,public", "--identity=identity"]);
        assert_refused(&mut launch.command, 1, &["luks", "Leave out ,public"]);
    });
}

#[test]
#[ignore = "test-full"]
fn after_a_kexec_no_page_is_public_as_a_kernels() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            drop(compile(&lab.folder, "kexec", &["-static"]))
        });
    }
    let image = built().guest.folder().display();
    sh(&format!(
        "tar -cf /run/next kexec -C '{image}' bzImage initrd"
    ));
    let lock_to = format!("--lock-to={}", make_identity());
    let flags = [&*lock_to, "--clear-pages=32768", "--disk=/run/next,ro"];
    let mut guest = Guest::linux(&flags).start().booted();
    // A lock seals only those.
    let of_the_kernel = |guest: &Guest| {
        let ctl = format!(
            "'{}' ctl --api-sock '{}'",
            built().binary.display(),
            guest.socket().display()
        );
        let before = guest.status().public;
        sh(&format!("{ctl} lock"));
        let sealed = before.saturating_sub(guest.status().public);
        sh(&format!("{ctl} unlock --identity=identity"));
        sealed
    };
    assert!(of_the_kernel(&guest) > 2000);
    guest.send(
        "tar -xf /dev/vda -C /tmp && cd /tmp && ./kexec bzImage initrd \"$(cat /proc/cmdline)\"\n",
    );
    eventually("the second boot", || {
        (guest.console.text().matches("is ready").count() == 2).then_some(())
    });
    eventually("no page of a kernel", || {
        (of_the_kernel(&guest) == 0).then_some(())
    });
}
