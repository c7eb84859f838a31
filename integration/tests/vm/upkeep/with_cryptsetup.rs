//! cryptsetup reads what each command leaves, and we read what it makes.

use integration::{Guest, role, run_in_lab};

use super::Desk;

const FORMAT: &str =
    "cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --key-file key";
/// Compares `disk` with `raw`, through dm-crypt.
const READ: &str = "read_with() { DM_DISABLE_UDEV=1 cryptsetup open \"$@\" disk it; cmp -n $(wc -c <raw) raw /dev/mapper/it
    blockdev --getsize64 /dev/mapper/it; DM_DISABLE_UDEV=1 cryptsetup close it; }
    secret() { cryptsetup token export --token-id $1 disk | jq -r .wrapped | age -d -i $2; }";

#[test]
#[ignore = "test-full"]
fn cryptsetup_accepts_every_result_and_its_own_disks_open() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            lab.modules = ["dm_crypt", "ecb", "xts"].map(String::from).into()
        });
    }
    let desk = Desk::at(tempfile::tempdir_in("/run").unwrap());
    let sizes = desk.sh(&format!(
        "{READ}; cryptvmm disk create disk --from raw --to $A --to $B
        cryptvmm disk grow disk --size 8M; secret 0 a | read_with --key-file -
        cryptvmm disk add-key disk --to $C --identity a; secret 1 c | read_with --key-file -
        cryptvmm disk remove-key disk --to $A --identity a; secret 2 b | read_with --key-file -
        cryptvmm disk rekey disk --identity b; secret 0 c | read_with --key-file -
        cp disk before; cryptsetup repair -q disk; cmp disk before"
    ));
    assert_eq!(sizes, "8388608\n".repeat(4));
    a_full_disk_loses_nothing(&desk);

    std::env::set_current_dir(&desk.0).unwrap();
    let sum = desk.sh(r"printf 'a\0\377\nb\n' >key; md5sum <raw");
    for (options, header) in [
        ("--key-size 256 --label home", ""),
        ("--sector-size 512", "--header header"),
    ] {
        desk.sh(&format!("{READ}; rm disk; truncate -s 22M disk; {FORMAT} {options} {header} disk
            export DM_DISABLE_UDEV=1; cryptsetup open --key-file key {header} disk it; cat raw >/dev/mapper/it; cryptsetup close it
            cryptvmm disk add-key disk {header} --disk-key-file key --to $A; cryptvmm disk grow disk {header} --size 32M
            read_with --key-file key {header} | grep 33554432"));
        assert!(desk.opens(&format!("{header} --identity a")));
        let disk = format!("--disk=disk{}", header.replace("--header ", ",header="));
        let mut guest = Guest::linux(&["--clear-pages=65536", &disk, "--disk-key-file=key"])
            .start()
            .booted();
        assert_eq!(guest.shell("head -c 5m /dev/vda | md5sum"), sum.trim());
        drop(guest);
        if header.is_empty() {
            desk.sh(&format!("{READ}; cryptvmm disk rekey disk --disk-key-file key; read_with --key-file key
                cryptsetup luksDump disk >dump; grep 'Label:.*home' dump; grep 'Key: *512 bits' dump"));
        }
    }
    desk.refuses(
        "cryptvmm disk rekey disk --header header --identity a",
        "cryptsetup reencrypt",
    );
    desk.refuses(
        "cryptvmm disk export header --identity a --out new",
        "detached",
    );
}

fn a_full_disk_loses_nothing(desk: &Desk) {
    desk.sh("mkdir small; mount -t tmpfs -o size=16M tmpfs small; cp --sparse=always disk small; ln -sf small/disk disk
        cat /dev/zero >small/filler || true");
    let commands = [
        "rekey disk",
        "export disk --out small/new",
        "add-key disk --to $A",
    ];
    for command in commands {
        desk.refuses(
            &format!("cryptvmm disk {command} --identity b"),
            "No space left",
        );
        assert_eq!(desk.openers(), "bc");
    }
    desk.sh("rm small/filler");
    commands
        .iter()
        .for_each(|it| drop(desk.sh(&format!("cryptvmm disk {it} --identity b"))));
    assert_eq!(desk.openers(), "abc");
}
