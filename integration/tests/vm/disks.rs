//! Odd disks, a large paste and an odd command line, which share one boot of Linux.

use std::fs;

use integration::{Guest, cryptvmm, in_lab, sh};

#[test]
#[ignore = "test-lab"]
fn ordinary_oddities_work_in_a_linux_guest() {
    in_lab(|| {
        sh("head -c 100000 /dev/urandom >'odd, é.img'; head -c 65536 /dev/urandom >ro.img; chmod 444 ro.img
            head -c 1M /dev/urandom >/run/4k.img; cp /run/4k.img 4k.before
            mkdir /run/small; mount -t tmpfs -o size=1M tmpfs /run/small; truncate -s 16M /run/small/sparse.img");
        let device = sh("losetup --find --show --sector-size 4096 /run/4k.img");
        let cmdline = r#"quiet greeting="a  b" -- "c  d" panic=7"#;
        let mut guest = Guest::linux(&[
            "--clear-pages=70000",
            "--disk=odd, é.img",
            "--disk=ro.img,ro",
            &format!("--disk={}", device.trim()),
            "--disk=/run/small/sparse.img",
            &format!("--cmdline={cmdline}"),
        ])
        .start();
        // Typed before the kernel has a console.
        guest.send("echo early$((6*7))\n");
        guest.console.until("The demo guest is ready");
        guest.console.until("early42");
        guest.shell("stty -echo; PS1=");

        let ours = "console=ttyS0 reboot=k panic=-1 reboot=panic_warm root=/dev/vda rw";
        assert_eq!(
            guest.shell("cat /proc/cmdline"),
            format!("{ours} {cmdline}")
        );
        check_disks(&mut guest, device.trim());
        check_paste(&mut guest);

        let messages = guest.messages.text();
        for note in [
            "nothing need be sealed",
            "last 160 bytes",
            "page cache",
            "No space left",
        ] {
            assert_eq!(messages.matches(note).count(), 1, "{note}: {messages}");
        }
        guest.send("reboot\n");
        assert_eq!(guest.wait(), Some(0));
    });
}

fn check_disks(guest: &mut Guest, device: &str) {
    assert_eq!(
        guest.shell("md5sum </dev/vda"),
        sh("head -c 99840 odd* | md5sum").trim()
    );
    assert_eq!(guest.shell("md5sum </dev/vdb"), sh("md5sum <ro.img").trim());
    assert_eq!(guest.shell("cat /sys/block/vd[ab]/ro"), "0\n1");
    // A descriptor may be closed before `cat` reaches it.
    let direct = sh(&format!(
        "cat {}/* | grep ^flags",
        guest.proc("fdinfo").display()
    ));
    let is_direct = |line: &&str| u32::from_str_radix(&line[7..], 8).unwrap() & 0o40000 != 0;
    assert_eq!(
        direct.lines().filter(is_direct).count(),
        3,
        "O_DIRECT on all but tmpfs"
    );

    // One sector inside a host block of 4096 bytes, and the last sector before the odd tail.
    let mut expected = [
        fs::read("4k.before").unwrap(),
        fs::read("odd, é.img").unwrap(),
    ];
    for ((disk, sector), expected) in [("vdc", 9), ("vda", 194)].into_iter().zip(&mut expected) {
        let write =
            format!("dd if=/dev/zero of=/dev/{disk} seek={sector} count=1 oflag=direct conv=fsync");
        assert!(guest.shell(&write).contains("1+0 records out"));
        expected[sector * 512..][..512].fill(0);
    }
    assert!([fs::read(device).unwrap(), fs::read("odd, é.img").unwrap()] == expected);

    let mut second = cryptvmm(&["run", "--disk=odd, é.img", "--kernel"]);
    crate::assert_refused(
        second.arg(integration::built().guest.kernel()),
        1,
        &["in use by another VM"],
    );

    let overflow = guest.shell("dd if=/dev/zero of=/dev/vdd bs=1M count=4 oflag=direct");
    assert!(overflow.contains("Input/output error"), "{overflow}");
}

fn check_paste(guest: &mut Guest) {
    let paste: String = (0..2000).map(|line| format!("line {line:>44}\n")).collect();
    fs::write("paste", &paste).unwrap();
    guest.send("echo g''o; head -n 2000 | md5sum\n");
    guest.console.until("go\n");
    guest.send(paste);
    guest.console.until(sh("md5sum <paste").trim());
}
