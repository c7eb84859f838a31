//! A VM that runs has its disk grown, and is backed up while it writes.

use integration::{Guest, Launch, cryptvmm, in_lab};

use super::Desk;

/// Adds 1 to a number that it has in RAM and in the last sectors of each disk, after checking those.
const COUNT: &str = "step() { for it in a b c; do \
    [ $n = 0 ] || [ x$(dd if=/dev/vd$it bs=4k skip=1279 count=1 iflag=direct 2>&- | head -1) = x$n ] || echo $it$n >>/tmp/wrong; \
    echo $((n + 1)) | dd of=/dev/vd$it bs=4k seek=1279 oflag=direct conv=sync 2>&-; done; n=$((n + 1)); echo $n >>/tmp/steps; }";
/// Waits for a whole step, and prints what any has found wrong.
const TWO_MORE: &str = "m=$(wc -l </tmp/steps); until [ $(wc -l </tmp/steps) -gt $((m + 1)) ]; do sleep 1; done; cat /tmp/wrong";

#[test]
#[ignore = "test-lab"]
fn a_disk_grows_and_a_backup_belongs_together() {
    in_lab(|| {
        let desk = Desk::at(tempfile::tempdir_in("/run").unwrap());
        std::env::set_current_dir(&desk.0).unwrap();
        let to =
            desk.sh("cryptvmm disk create disk --from raw --to $A; cp raw plain; printf %s $A");
        let flags = [
            "--clear-pages=65536",
            "--disk=disk",
            "--disk=plain",
            "--scratch=5M",
            "--identity=a",
            "--lock-to",
            &to,
        ];
        let mut guest = Guest::linux(&flags).start().booted();
        desk.sh("cryptvmm disk grow disk --size 64G; cryptvmm disk grow plain --size 6M");
        guest.shell("until grep -q 134217728 /sys/block/vda/size && grep -q 12288 /sys/block/vdb/size; do sleep 1; done");
        assert_eq!(
            guest.shell("dd if=/dev/vda bs=1M skip=60000 count=1 2>&- | tr -d '\\0' | wc -c"),
            "0"
        );
        desk.refuses("cryptvmm disk rekey disk --identity a", "in use");

        guest.shell(COUNT);
        guest.shell("yes scratch-row | head -c 64k >/dev/vdc; sync; : >/tmp/wrong; n=0; step; (while :; do step; done &)");
        let backup = format!("cryptvmm ctl --api-sock {:?} backup saved", guest.socket());
        desk.sh(&backup);
        desk.refuses(&backup, "it exists");
        assert_eq!(guest.shell(TWO_MORE), "");
        assert_eq!(guest.status().disk_keys, 2);
        drop(guest);

        desk.sh("rm disk plain; cp -a saved other; [ $(du -sm saved/disk0 | cut -f1) -lt 8 ]; test ! -e saved.partial
            [ $(grep -ac scratch-row saved/disk2) = 0 ]; cryptvmm disk export saved/disk2 --identity a --out seen; grep -aq scratch-row seen");
        let mut restored = Launch::new(cryptvmm(&[
            "run",
            "--restore=other",
            "--identity=a",
            "--clear-pages=65536",
        ]))
        .start();
        assert_eq!(restored.shell(TWO_MORE), "");
        assert_eq!(
            restored.shell("dd if=/dev/vdc bs=4k count=1 iflag=direct 2>&- | head -1"),
            "scratch-row"
        );
        drop(restored);
        desk.refuses(
            "cryptvmm run --restore other --identity a",
            "has been restored before",
        );
        desk.refuses(
            "cryptvmm run --restore saved/snapshot --identity a",
            "disk disk",
        );
    });
}
