//! A container's volume across locks, wipes and restarts.

use integration::containers::{RUN, import, once_up};
use integration::sh;

use super::{assert_fails, make_volume, with_engines_in_lab};

#[test]
#[ignore = "test-full"]
fn a_lock_holds_until_an_unlock_and_loses_nothing() {
    with_engines_in_lab(|| {
        import("busybox", &[]);
        let recipient = make_volume();
        let volume = "--network none --read-only --annotation cryptvmm.volume.data=/data";
        let script = "trap exit TERM; echo ran >>/data/runs; sleep 9999 & wait";
        let id = sh(&format!(
            "{RUN} -d --name box {volume} --annotation cryptvmm.lock_to={recipient} busybox sh -c '{script}'"
        ));
        let ctl = format!("cryptvmm ctl --container {}", &id[..12]);
        once_up("box", "podman exec box cat /data/runs");

        // Nothing has synced the line, so a locked VM is its only copy.
        sh(&format!("{ctl} lock"));
        let warning = "is still on this host";
        assert!(sh(&format!("{ctl} status")).contains(warning));
        assert!(
            !sh(&format!(
                "mv /run/key /run/away; {ctl} status; mv /run/away /run/key"
            ))
            .contains(warning)
        );
        assert_fails("podman restart -t 0 box", "is locked");
        sh(&format!(
            "{ctl} unlock --identity /run/key; podman stop -t 600 box; podman start box"
        ));
        once_up("box", "podman exec box grep -c ran /data/runs | grep 2");

        sh(&format!("podman exec box sync; {ctl} lock; {ctl} wipe"));
        assert_eq!(sh("podman wait box"), "137\n");
        assert_fails("podman start box", "a lock holds until an unlock");
        let reader = format!("{RUN} --rm {volume}:ro busybox cat /data/runs");
        assert_fails(&reader, "data.img\" was locked");
        assert_fails(&format!("{ctl} status"), "ended while it was locked");
        sh("age-keygen -o /run/other");
        assert_fails(&format!("{ctl} unlock --identity /run/other"), "identity");
        assert_fails("podman start box", "a lock holds until an unlock");
        sh(&format!("{ctl} unlock --identity /run/key"));

        assert_fails(&reader, "its journal has to be replayed");
        sh("podman start box");
        once_up("box", "podman exec box grep -c ran /data/runs | grep 3");
        sh(&format!("podman exec box sync; {ctl} wipe"));
        assert_eq!(sh("podman wait box"), "137\n");
        sh(&format!("podman rm box; {RUN} --rm {volume} busybox true"));
        assert_eq!(sh(&reader), "ran\n".repeat(3));
    });
}
