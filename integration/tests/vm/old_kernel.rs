//! A host whose kernel has no `UFFDIO_MOVE`.

use integration::{Guest, cryptvmm, fetch, role, run_in_lab, sh, stdout_of};

#[test]
#[ignore = "test-full: only Debian 12 has this kernel"]
fn linux_6_1_serves_nginx_from_1024_pages_and_loses_nothing() {
    if role().is_none() {
        return run_in_lab("old", |lab| lab.linux = images::Linux::V6_1);
    }
    assert!(sh("uname -r").starts_with("6.1."));
    assert!(stdout_of(&mut cryptvmm(&["doctor"])).contains("slower before Linux 6.8"));
    let mut refused = Guest::tiny(&["--paging=move"]).start();
    assert_eq!(refused.wait(), Some(1));
    assert!(refused.messages.text().contains("needs Linux 6.8"));
    crate::assert_refused(&mut cryptvmm(&["exec", "true"]), 1, &["needs Linux 6.8"]);

    sh("truncate -s 8M disk");
    let arguments = ["--cpus=2", "--clear-pages=40000", "--disk=disk"];
    let mut guest = Guest::linux(&arguments).with_tap().start().booted();
    let page = fetch("/").unwrap();
    guest.api().resize(1024).unwrap();
    let sum = guest.shell("head -c 8m /dev/urandom | tee /tmp/data | md5sum");
    guest.shell("dd if=/tmp/data of=/dev/vda bs=1M oflag=direct");
    assert_eq!(guest.shell("md5sum </tmp/data"), sum);
    assert_eq!(sh("md5sum <disk").trim(), sum);
    assert_eq!(fetch("/").unwrap(), page);
    let status = guest.status();
    assert!(status.peak <= 1024 && status.crypt > 5000 && status.hits_seen > 0);
    guest.send("poweroff -f\n");
    assert_eq!(guest.wait(), Some(0));
}
