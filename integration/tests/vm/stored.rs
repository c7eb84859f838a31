//! What users stored with a release. Each fixture was made by the `cryptvmm` of the commit that
//! introduced its format. The signer's key file is tested in `signer`.

use std::path::Path;

use integration::containers::with_images;
use integration::{Guest, Launch, built, cryptvmm, in_lab, role, run_in_lab, sh};

use crate::snapshots::assert_intact;

fn unpack(name: &str) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    std::env::set_current_dir("/run").unwrap();
    let fixtures = fixtures.display();
    sh(&format!(
        "cp '{fixtures}/identity' .; zstd -q -d '{fixtures}/{name}.zst' -o {name}"
    ));
}

/// From dec386b: `ctl snapshot` of the tiny guest, after its command `x`.
#[test]
#[ignore = "test-lab"]
fn a_snapshot_of_version_1_runs_on() {
    if role().is_none() {
        // The lab cannot slow a TSC down. On this clock its own has 1 GHz, whatever the host's has.
        return run_in_lab("lab", |lab| lab.clock = lab::Clock::Instructions);
    }
    unpack("snapshot-v1");
    let restore = ["run", "--restore=snapshot-v1", "--identity=identity"];
    let mut vm = Launch::new(cryptvmm(&restore)).start();
    vm.order('w');
    assert_intact(&mut vm);
}

/// From c94fcfd: `disk create --from` of the output of `seq 9999`, cut off after 8 KiB of its data.
#[test]
#[ignore = "test-lab"]
fn a_disk_with_a_token_opens() {
    in_lab(|| {
        unpack("disk-luks2");
        let flags = [
            "--clear-pages=65536",
            "--disk=disk-luks2",
            "--identity=identity",
        ];
        let mut guest = Guest::linux(&flags).start().booted();
        let expected = sh("seq 9999 | head -c 8192 | md5sum");
        assert_eq!(guest.shell("md5sum </dev/vda"), expected.trim());
    });
}

/// From the commit that added it: the layer of a busybox container that has run `seq 9999 >/made; rm
/// /etc/group`. A volume is the same kind of disk under another name.
#[test]
#[ignore = "test-lab"]
fn a_containers_layer_opens() {
    if role().is_none() {
        return run_in_lab("lab", with_images);
    }
    unpack("layer-v1");
    let binary = built().binary.display();
    let files = sh(&format!(
        r#"mkdir -p root/etc; touch root/etc/group root/etc/kept; mv layer-v1 root/cryptvmm-layer.luks
        echo '{{"volumes": {{"identity": "/run/identity"}}}}' >oci.json
        '{binary}' files --config oci.json export ./root >files.tar; tar -xOf files.tar made; tar -tf files.tar | grep -e group -e kept"#
    ));
    assert_eq!(files, sh("seq 9999; echo etc/kept"));
}
