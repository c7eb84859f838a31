//! Each command, as an operator uses it.

use serde_json::{Value, json};

use super::Desk;

const CREATE: &str = "cryptvmm disk create disk --from raw --to $A --to $B";
/// Some ciphertext, which only another master key changes.
const SAMPLE: &str = "dd if=disk bs=1M skip=16 count=1 status=none | md5sum";

fn info(desk: &Desk) -> Value {
    serde_json::from_str(&desk.sh("cryptvmm disk info disk --json")).unwrap()
}

#[test]
fn people_come_and_go_and_a_rekey_keeps_the_rest() {
    let desk = Desk::new();
    desk.sh(&format!(
        "{CREATE}; chmod 640 disk; cryptvmm disk add-key disk --to $C --identity b"
    ));
    assert_eq!(desk.openers(), "abc");
    let (before, sample) = (info(&desk), desk.sh(SAMPLE));
    desk.sh("cryptvmm disk add-key disk --to $C --identity a; cryptvmm disk info disk | grep \"^Slot 1  *$C\"");
    assert_eq!(info(&desk)["slots"], before["slots"]);

    let said = desk.sh("cryptvmm disk remove-key disk --to $A --identity c 2>&1");
    assert!(said.contains("only `cryptvmm disk rekey`"), "{said}");
    assert_eq!(
        (desk.openers(), desk.sh(SAMPLE)),
        ("bc".into(), sample.clone())
    );
    desk.refuses(
        "cryptvmm disk remove-key disk --to $A --identity c",
        "none of its recipients",
    );
    desk.refuses(
        "cryptvmm disk remove-key disk --slot 9 --identity c",
        "no slot 9",
    );
    desk.refuses(
        "cryptvmm disk remove-key disk --to $B --to $C --identity c",
        "last way in",
    );
    desk.refuses(
        "cryptvmm disk remove-key disk --to $B --identity a",
        "not encrypted to",
    );

    let said =
        desk.sh("ln -s disk link; cryptvmm disk rekey link --identity c 2>&1; stat -c %a disk");
    assert!(
        said.contains("100% of 5 MiB") && said.ends_with("640\n"),
        "{said}"
    );
    assert!(desk.openers() == "bc" && desk.sh(SAMPLE) != sample);
    assert_eq!(info(&desk)["uuid"], before["uuid"]);
    desk.refuses(
        "ln disk twin; cryptvmm disk rekey disk --identity c",
        "hard links",
    );
}

#[test]
fn a_rekey_needs_each_passphrase() {
    let desk = Desk::new();
    desk.sh(&format!("{CREATE}; echo word >word; cryptvmm disk add-key disk --identity a --new-passphrase-file word"));
    desk.refuses(
        "cryptvmm disk rekey disk --identity a",
        "to keep slot 1, give its passphrase",
    );
    desk.sh("cryptvmm disk rekey disk --disk-passphrase-file word; printf word >exact");
    assert!(desk.opens("--disk-key-file exact") && desk.openers() == "ab");
    desk.sh("cryptvmm disk remove-key disk --slot 1 --identity a; cryptvmm disk rekey disk --identity a");
    assert!(!desk.opens("--disk-key-file exact"));
}

#[test]
fn a_huge_disk_takes_room_only_for_its_data() {
    let desk = Desk::new();
    desk.sh(&format!("{CREATE} --size 1T; cryptvmm disk grow disk --size 2T; cryptvmm disk rekey disk --identity a
        cryptvmm disk export disk --identity b --out huge; cmp -n 5M raw huge"));
    let about = info(&desk);
    assert!(about["size"] == 2_u64 << 40 && about["used"].as_u64().unwrap() < 7 << 20);
    assert_eq!(
        desk.sh("stat -c %s huge; [ $(stat -c %b huge) -lt 10240 ]"),
        "2199023255552\n"
    );
    desk.refuses("cryptvmm disk grow disk --size 1G", "cannot shrink");
}

#[test]
fn an_export_streams_and_overwrites_nothing() {
    let desk = Desk::new();
    desk.sh(&format!(
        "truncate -s +512 raw; {CREATE}; cryptvmm disk grow disk --size 30M; truncate -s 30M raw
        cryptvmm disk export disk --identity - --out - <a | cmp - raw"
    ));
    desk.refuses("cryptvmm disk export disk --identity a --out raw", "exists");
    desk.refuses(
        "cryptvmm disk export raw --identity a --out new",
        "not encrypted",
    );
    desk.refuses(
        "cryptvmm disk export disk --identity a --out - | true",
        "Broken pipe",
    );
    desk.refuses(
        "head -c 18M disk >cut; cryptvmm disk export cut --identity a --out new",
        "cut short",
    );
    for command in [
        "export --out new",
        "rekey",
        "add-key --to $C",
        "remove-key --to $B",
        "grow --size 1G",
    ] {
        desk.refuses(
            &format!("flock disk cryptvmm disk {command} disk --identity a"),
            "in use",
        );
    }
    desk.sh("flock disk cryptvmm disk info disk; test ! -e new");
}

fn with_fixture(name: &str) -> Desk {
    let (desk, fixtures) = (
        Desk::new(),
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"),
    );
    desk.sh(&format!("cp '{fixtures}/identity' a; echo A=$(age-keygen -y a) >>names; zstd -q -d '{fixtures}/{name}.zst' -o disk"));
    desk
}

#[test]
fn a_disk_of_the_first_release_takes_every_command() {
    let desk = with_fixture("disk-luks2");
    assert_eq!(
        info(&desk)["slots"],
        json!([{"slot": 0, "token": 0, "recipients": [], "unlisted": 1}])
    );
    desk.sh("seq 9999 >raw; truncate -s 8192 raw; cp disk first; cryptvmm disk grow disk --size 1M; cryptvmm disk rekey disk --identity a");
    assert_eq!(desk.openers(), "a");
    desk.refuses(
        "cryptvmm disk remove-key disk --to $A --identity a",
        "last way in",
    );
    desk.sh("mv first disk; cryptvmm disk add-key disk --to $B --identity a; cryptvmm disk remove-key disk --to $A --identity b");
    assert_eq!(desk.openers(), "b");
}

/// As the first release left it, and as a forger would.
fn edit_tokens(desk: &Desk, edit: impl Fn(&mut Value)) {
    let path = desk.0.path().join("disk");
    let mut disk = std::fs::read(&path).unwrap();
    for copy in disk.chunks_mut(128 << 10).take(2) {
        let mut all = serde_json::Deserializer::from_slice(&copy[4096..]).into_iter::<Value>();
        let mut json = all.next().unwrap().unwrap();
        edit(&mut json["tokens"]["0"]);
        copy[448..].fill(0);
        std::io::Write::write_all(&mut &mut copy[4096..], json.to_string().as_bytes()).unwrap();
        let sum = ring::digest::digest(&ring::digest::SHA256, copy);
        copy[448..480].copy_from_slice(sum.as_ref());
    }
    std::fs::write(path, disk).unwrap();
}

#[test]
fn a_slot_with_no_true_list_gains_nobody_and_loses_only_whom_it_must() {
    let desk = Desk::new();
    desk.sh(CREATE);
    let forged = json!(desk.sh("printf %s $C"));
    edit_tokens(&desk, |token| token["recipients"][1] = forged.clone());
    desk.sh("cryptvmm disk rekey disk --identity a");
    assert_eq!(desk.openers(), "ab");
    desk.sh("cryptvmm disk remove-key disk --to $B --identity a");
    assert_eq!(desk.openers(), "a");

    desk.sh(&format!("rm disk; {CREATE} --to $C"));
    edit_tokens(&desk, |token| token["recipients"] = Value::Null);
    desk.refuses(
        "cryptvmm disk remove-key disk --to $B --identity a",
        "remove-key --slot 0",
    );
    desk.sh("cryptvmm disk add-key disk --to $A --to $C --identity a; cryptvmm disk remove-key disk --slot 0 --identity a");
    assert_eq!(desk.openers(), "ac");
}

#[test]
fn a_volume_is_named_by_its_folder_and_exports_as_its_whole_file_system() {
    let desk = with_fixture("layer-v1");
    let made = desk.sh("mkdir volume; mv disk volume/cryptvmm.luks; cryptvmm disk grow volume --size 1G
        cryptvmm disk add-key volume --to $B --identity a; cryptvmm disk rekey volume --identity b
        cryptvmm disk info volume | grep -q 'grows by itself'; [ $(ls volume) = cryptvmm.luks ]
        cryptvmm disk export volume --identity a --out image; e2fsck -fn image >&2; debugfs -R 'cat upper/made' image");
    assert_eq!(made, desk.sh("seq 9999"));
}
