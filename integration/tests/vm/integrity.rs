//! Nothing is lost or changed on its way through Crypt.

use integration::{Guest, fetch, in_lab, sh, tiny};

const CLEAR_MIB: usize = 4;

fn sums(text: &str) -> Vec<&str> {
    text.split_whitespace()
        .filter(|word| word.len() == 32)
        .collect()
}

#[test]
#[ignore = "test-full"]
fn two_vcpus_checksum_16_times_clear_in_ram_and_through_the_disk() {
    in_lab(|| {
        let half = 16 * CLEAR_MIB / 2;
        sh(&format!("truncate -s {}M disk", 2 * half));
        let arguments = [
            "--cpus=2",
            "--memory=384M",
            "--clear-pages=40000",
            "--disk=disk",
        ];
        let mut guest = Guest::linux(&arguments).with_tap().start().booted();
        assert_eq!(guest.shell("nproc"), "2");
        guest.api().resize(CLEAR_MIB * 256).unwrap();
        // Runs a script on each vCPU at once, and returns the checksum that each printed.
        let on_both = |guest: &mut Guest, script: &str| {
            let both = format!(
                "(for i in 0 1; do i=$i taskset $((i+1)) sh -c '{script}' >/run/$i & done; wait)"
            );
            let printed = guest.shell(&format!("{both}; cat /run/0 /run/1"));
            assert_eq!(sums(&printed).len(), 2, "{printed}");
            printed
        };
        let dd = format!("dd bs=8M count={} status=none", half / 8);
        let place = format!("$((i*{}))", half / 8);

        let made = on_both(
            &mut guest,
            &format!("head -c {half}m /dev/urandom | tee /tmp/$i | md5sum"),
        );
        assert_ne!(sums(&made)[0], sums(&made)[1]);
        assert!(guest.status().crypt > 16 * CLEAR_MIB * 256);
        assert_eq!(on_both(&mut guest, "md5sum </tmp/$i"), made);

        let before = guest.status().bounced;
        let write = format!("{dd} if=/tmp/$i of=/dev/vda seek={place} oflag=direct conv=fsync");
        let read = format!("{dd} if=/dev/vda skip={place} iflag=direct");
        assert_eq!(
            on_both(&mut guest, &format!("{write}; {read} | md5sum")),
            made
        );
        let on_the_host = sh(&format!(
            "for i in 0 1; do {dd} if=disk skip={place} | md5sum; done"
        ));
        assert_eq!(sums(&on_the_host), sums(&made));
        // dd's buffers are twice Clear each, so most of their pages were Crypt during the I/O.
        assert!(guest.status().bounced - before > 16 * CLEAR_MIB as u64 * 256);

        let sum = guest.shell("head -c 1m /tmp/0 | tee /srv/data | md5sum");
        std::fs::write("fetched", fetch("/data").unwrap()).unwrap();
        assert_eq!(sums(&sh("md5sum fetched")), sums(&sum));
        assert!(guest.status().peak <= CLEAR_MIB * 256);
    });
}

#[test]
#[ignore = "test-lab"]
fn a_guest_in_the_smallest_clear_reads_what_it_wrote() {
    in_lab(|| {
        let mut guest = Guest::tiny(&["--clear-pages=128"]).start();
        "wcwc".chars().for_each(|command| guest.order(command));
        assert_eq!(guest.console.text(), ">wcwc");
        assert!(guest.status().crypt > tiny::DATA.len() - 128 && guest.status().peak <= 128);
    });
}

/// KVM does not promise this, and the policy is much worse without it.
#[test]
#[ignore = "test-lab"]
fn the_dirty_log_shows_reads_of_pages_that_are_already_in_clear() {
    in_lab(assert_hits_are_seen);
}

pub fn assert_hits_are_seen() {
    let mut guest = Guest::tiny(&[]).start();
    guest.order('s');
    let before = guest.status();
    guest.order('s');
    let after = guest.status();
    let (faults, hits) = (
        after.faults - before.faults,
        after.hits_seen - before.hits_seen,
    );
    // Each scanned page shows once. A sample, every 256 faults or so, adds the hot pages.
    assert!(faults <= tiny::SCAN + tiny::HOT, "{faults}");
    assert!(
        hits > tiny::SCAN + tiny::HOT * (faults / 256) / 2,
        "{faults} faults, {hits} hits"
    );
}
