//! The C library, as a user gets it.

use std::process::Command;

use integration::exec::compile;
use integration::{cryptvmm, stdout_of};

use super::on_a_fit_host;

#[test]
fn it_installs_builds_with_pkg_config_and_keeps_its_contract() {
    on_a_fit_host(|folder| {
        // Twice, as for an upgrade. Then it moves, as out of an archive.
        for _ in 0..2 {
            stdout_of(cryptvmm(&["library", "--prefix=unpacked"]).current_dir(folder));
        }
        std::fs::rename(folder.join("unpacked"), folder.join("prefix")).unwrap();
        let mut pkg_config = Command::new("pkg-config");
        pkg_config.env("PKG_CONFIG_PATH", folder.join("prefix/lib/pkgconfig"));
        let options = stdout_of(pkg_config.args(["--cflags", "--libs", "cryptvmm"]));

        let heap = compile(folder, "heap", &Vec::from_iter(options.split_whitespace()));
        let frames = |arguments: &[&str]| -> usize {
            stdout_of(Command::new(&heap).args(arguments))
                .trim()
                .parse()
                .unwrap()
        };
        assert!((1..=128).contains(&frames(&[])) && frames(&["control"]) == 2000);

        let example = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../process/capi/examples/secret.c"
        );
        let script = format!(
            "cc {example} {}; printf 'pin 1234' | ./a.out",
            options.trim()
        );
        let said = stdout_of(
            Command::new("sh")
                .args(["-ec", &script])
                .current_dir(folder),
        );
        assert_eq!(said, "8 bytes, 4 digits\n");
    });
}
