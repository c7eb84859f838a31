//! LUKS2 disks and scratch disks. `cryptsetup` runs only in the lab.

use std::fs;
use std::os::unix::fs::FileExt;

use integration::{Guest, cryptvmm, eventually, role, run_in_lab, sh, stdout_of, tiny};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::assert_refused;
use crate::devices::ctl;
use crate::snapshots::{loader, make_identity};

const MARK: &str = "plaintext-0123456789";

pub fn create(name: &str, arguments: &[&str]) -> String {
    let output = cryptvmm(&["disk", "create", name]).args(arguments).output();
    let output = output.unwrap();
    let messages = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{messages}");
    messages
}

fn has_mark(path: &str) -> bool {
    let bytes = fs::read(path).unwrap();
    (aho_corasick::AhoCorasick::new([MARK]).unwrap()).is_match(&bytes)
}

/// The checksum of what dm-crypt reads from the start of `disk`.
fn sum_by_dm_crypt(disk: &str, key: &str, mib: usize) -> String {
    let script = format!(
        "export DM_DISABLE_UDEV=1; {key} | cryptsetup open --key-file - {disk} it
         head -c {mib}M /dev/mapper/it | md5sum; cryptsetup close it"
    );
    sh(&script).trim().into()
}

/// As docs/disks.md has it.
pub fn secret_of(disk: &str) -> String {
    format!(
        r#"cryptsetup token export --token-id 0 {disk} | jq -r .wrapped |
           age --decrypt -i identity"#
    )
}

#[test]
fn bad_input_is_named_and_changes_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(name);
    let command = |arguments: &[&str]| {
        let mut command = cryptvmm(arguments);
        command.current_dir(&folder);
        command
    };
    let to = sh(&format!(
        "cd '{}'; age-keygen -o other; age-keygen -o key; age-keygen -y key
         printf 'QFI\\373' >qcow2; head -c 2M /dev/zero >raw; : >empty; echo wrong >wrong",
        folder.path().display()
    ));
    let (to, disk) = (format!("--to={}", to.trim()), "a disk, é");
    stdout_of(&mut command(&["disk", "create", disk, "--size=1", &to]));
    let sound = fs::read(file(disk)).unwrap();
    assert_eq!(sound.len(), 17 << 20);
    for (arguments, status, words) in [
        (&[disk, "--size=1M", &to][..], 1, "exists"),
        (&["new", "--size=1M"], 2, "nobody could open"),
        (&["new", &to], 2, "give --size"),
        (
            &["new", "--size=1M", "--to=age1x"],
            2,
            "not an age recipient",
        ),
        (
            &["new", "--size=1M", "--from=raw", &to],
            1,
            "smaller than the image",
        ),
        (&["new", "--from=qcow2", &to], 1, "qemu-img convert"),
        (
            &["new", "--size=1M", "--passphrase-file=empty"],
            2,
            "is empty",
        ),
        (&["none/new", "--size=1M", &to], 1, "No such file"),
    ] {
        assert_refused(
            command(&["disk", "create"]).args(arguments),
            status,
            &[words],
        );
    }
    assert!(!file("new").exists() && !file("new.partial").exists());

    fs::write(file("tiny"), tiny::kernel()).unwrap();
    let refuses = |arguments: &[&str], words: &str| {
        let before = fs::read(file(disk)).unwrap();
        let mut run = command(&["run", "--kernel=tiny", "--disk", disk]);
        assert_refused(run.args(arguments), 1, &[disk, words]);
        assert!(fs::read(file(disk)).unwrap() == before);
    };
    refuses(&[], "Give --identity");
    refuses(&["--identity=other"], "not encrypted to the identity other");
    refuses(&["--identity=wrong"], "not an age identity");
    refuses(&["--identity=raw"], "it is over 1048576 bytes");
    refuses(&["--passphrase-file=wrong"], "passphrase is wrong");
    for (places, words) in [
        (&[5000, 136_000][..], "header is damaged"),
        (&[0], "cryptsetup repair"),
        (&[270_000], "slot is damaged"),
    ] {
        let mut damaged = sound.clone();
        places.iter().for_each(|&at| damaged[at] ^= 1);
        fs::write(file(disk), damaged).unwrap();
        refuses(&["--identity=key"], words);
    }
    let mut scratch = command(&[
        "run",
        "--kernel=tiny",
        "--scratch=1G",
        "--scratch-folder=none",
    ]);
    assert_refused(&mut scratch, 1, &["none", "No such file"]);
}

#[test]
#[ignore = "test-lab"]
fn linux_and_cryptsetup_read_what_the_other_wrote() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            lab.modules = ["dm_crypt", "ecb", "xts"].map(String::from).into();
        });
    }
    std::env::set_current_dir("/run").unwrap();
    let recipient = make_identity();
    sh(&format!(
        "yes {MARK} | head -c 2M >raw; printf 'pass word\\r\\n' >passphrase; printf 'pass word' >exact
         mkdir scratch full; mount -t tmpfs -o size=17M tmpfs full
         for disk in full/theirs:argon2id theirs:pbkdf2; do
             truncate -s 20M ${{disk%:*}}
             cryptsetup luksFormat -q --sector-size 4096 --key-file exact --pbkdf ${{disk#*:}} \\
                 --pbkdf-force-iterations 1000 $([ ${{disk#*:}} = pbkdf2 ] && echo --hash sha512 || echo --pbkdf-memory 32) ${{disk%:*}}
         done
         export DM_DISABLE_UDEV=1; cryptsetup open --key-file exact theirs it
         cat raw >/dev/mapper/it; cryptsetup close it"
    ));
    let progress = create("ours", &["--from=raw", "--size=4M", "--to", &recipient]);
    assert!(progress.contains("100% of 2 MiB"), "{progress}");
    let raw = sh("md5sum <raw").trim().to_owned();
    assert_eq!(sum_by_dm_crypt("ours", &secret_of("ours"), 2), raw);
    // One copy of the header will do, and cryptsetup mends the other.
    let ours = fs::File::options().write(true).open("ours").unwrap();
    ours.write_all_at(b"damage", 5000).unwrap();

    let arguments = "--clear-pages=65536 --disk=ours --disk=theirs --disk=full/theirs --scratch=8M \
        --scratch-folder=scratch --identity=identity --disk-passphrase-file=passphrase --lock-to";
    let arguments: Vec<_> = arguments.split(' ').chain([&*recipient]).collect();
    let mut guest = Guest::linux(&arguments).start().booted();
    guest.messages.until("Run `cryptsetup repair`");
    assert_eq!(guest.status().disk_keys, 4);
    for disk in ["vda", "vdb"] {
        assert_eq!(
            guest.shell(&format!("head -c 2m /dev/{disk} | md5sum")),
            raw
        );
    }
    assert_eq!(
        guest.shell("tail -c 2m /dev/vda | cat - /dev/vdd | tr -d '\\0' | wc -c"),
        "0"
    );
    guest.api().lock().unwrap();
    assert_eq!(guest.status().exposed_disk_keys, 0);
    stdout_of(&mut ctl(&guest, &["unlock", "--identity=identity"]));

    // Pieces of a sector of 4096 bytes, and a host disk that fills up.
    let sum = guest.shell(&format!(
        "yes {MARK}+ | head -c 1m | tee /tmp/data | md5sum"
    ));
    for (disk, piece) in [("vda", "64k"), ("vdb", "7680"), ("vdd", "64k")] {
        guest.shell(&format!(
            "dd if=/tmp/data of=/dev/{disk} bs={piece} oflag=direct conv=fsync"
        ));
        assert_eq!(
            guest.shell(&format!(
                "dd if=/dev/{disk} bs=1M count=1 iflag=direct 2>&- | md5sum"
            )),
            sum
        );
    }
    assert!(
        guest
            .shell("dd if=/dev/zero of=/dev/vdc bs=1M oflag=direct")
            .contains("Input/output error")
    );
    guest.messages.until("No space left");
    let mut descriptors = fs::read_dir(guest.proc("fd"))
        .unwrap()
        .map(|it| it.unwrap().path());
    let scratch = descriptors.find(|it| {
        it.read_link()
            .is_ok_and(|it| it.starts_with("/run/scratch"))
    });
    let scratch = scratch.unwrap().display().to_string();
    assert_eq!(
        ["raw", "ours", "theirs", &scratch].map(has_mark),
        [true, false, false, false]
    );
    assert!(
        fs::read(&scratch).unwrap()[..1 << 20]
            .iter()
            .filter(|&&byte| byte == 0)
            .count()
            < 8192
    );
    let mut snapshot = ctl(&guest, &["snapshot", "saved"]);
    assert_refused(&mut snapshot, 1, &["would run on", "ctl pause"]);
    guest.api().pause().unwrap();
    assert_refused(&mut snapshot, 1, &["scratch disk"]);
    guest.api().resume().unwrap();

    // What was flushed outlasts a kill in the middle of other writes.
    let written = || fs::metadata("ours").unwrap().modified().unwrap();
    let flushed_at = written();
    guest.send("while :; do dd if=/tmp/data of=/dev/vda bs=1M seek=1 oflag=direct; done\n");
    eventually("a write", || (written() != flushed_at).then_some(()));
    guest.signal(Signal::SIGKILL);
    guest.wait();
    assert_eq!(fs::read_dir("scratch").unwrap().count(), 0);
    sh("cryptsetup repair -q ours");
    assert_eq!(sum_by_dm_crypt("ours", &secret_of("ours"), 1), sum);
    assert_eq!(sum_by_dm_crypt("theirs", "cat exact", 1), sum);

    // A slot that cryptsetup adds opens ours; theirs is passed through if it is called plain.
    sh(&format!(
        "{} | cryptsetup luksAddKey --key-file - --pbkdf argon2i --pbkdf-force-iterations 4 --pbkdf-memory 64 ours exact",
        secret_of("ours")
    ));
    for (arguments, keys) in [
        (["--disk=ours", "--passphrase-file=passphrase"], 1),
        (["--disk=theirs,plain", "--cpus=1"], 0),
    ] {
        let mut vm = Guest::tiny(&arguments).start();
        vm.console.until(">");
        assert_eq!(vm.status().disk_keys, keys);
        assert_eq!(vm.messages.text().contains("page cache"), keys == 0);
    }
    firecrackers_mode_opens_and_swaps_them(&recipient);
}

fn firecrackers_mode_opens_and_swaps_them(recipient: &str) {
    fs::write("tiny", tiny::kernel()).unwrap();
    create("second", &["--size=1M", "--to", recipient]);
    let (mut vm, drive) = (
        loader(&[]),
        |path| json!({"drive_id": "a", "path_on_host": path}),
    );
    vm.ask("PUT /boot-source", json!({"kernel_image_path": "tiny"}));
    let plain = json!({"drive_id": "a", "path_on_host": "raw", "is_root_device": false});
    vm.ask("PUT /drives/a", plain);
    vm.ask("PUT /actions", json!({"action_type": "InstanceStart"}));
    vm.console.until(">");
    assert_eq!(vm.status().disk_keys, 0);
    for path in ["ours", "second"] {
        vm.ask("PATCH /drives/a", drive(path));
        assert_eq!(vm.status().disk_keys, 1);
    }
    vm.refuses("PATCH /drives/a", drive("raw"), "not encrypted");
}

#[test]
#[ignore = "test-full"]
fn cryptsetup_opens_a_new_disk_by_its_passphrase() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            lab.memory_mib = 3072;
            fs::write(lab.folder.join("passphrase"), "\u{feff}wört\r\n").unwrap();
            let arguments = [
                "disk",
                "create",
                "disk",
                "--size=1M",
                "--passphrase-file=passphrase",
            ];
            stdout_of(cryptvmm(&arguments).current_dir(&lab.folder));
        });
    }
    // cryptsetup cannot read a file in the shared folder.
    sh("cp disk /run; printf wört | cryptsetup open --test-passphrase --key-file - /run/disk");
}
