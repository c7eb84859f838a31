//! What reaches a guest as a plain disk, and what the host's other users of a disk keep from it.

use std::fs;
use std::os::unix::fs::FileExt;

use integration::{Guest, cryptvmm, eventually, role, run_in_lab, sh, stdout_of, tiny};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::assert_refused;
use crate::encrypted_disks::{create, secret_of};
use crate::snapshots::{loader, make_identity};

const FORMAT: &str =
    "cryptsetup luksFormat -q --key-file word --pbkdf pbkdf2 --pbkdf-force-iterations 1000";

pub fn drive(path: &str) -> Value {
    json!({"drive_id": "a", "path_on_host": path, "is_root_device": false})
}

/// Gives `vm`, which is in Firecracker's mode, the guest `tiny` and the drive at `path`.
pub fn configured(vm: Guest, path: &str) -> Guest {
    vm.ask("PUT /boot-source", json!({"kernel_image_path": "tiny"}));
    vm.ask("PUT /drives/a", drive(path));
    vm
}

pub const START: &str = r#"{"action_type": "InstanceStart"}"#;

#[track_caller]
fn refuses(arguments: &str, words: &[&str]) {
    let mut run = cryptvmm(&["run", "--kernel=tiny"]);
    assert_refused(run.args(arguments.split(' ')), 1, words);
}

#[track_caller]
fn starts(arguments: &str) -> Guest {
    let mut vm = Guest::tiny(&arguments.split(' ').collect::<Vec<_>>()).start();
    vm.console.until(">");
    vm
}

fn overwrite(path: &str, bytes: &[u8]) {
    let file = fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(bytes, 0).unwrap();
}

#[test]
#[ignore = "test-lab"]
fn what_is_or_was_luks_is_opened_or_refused_unless_it_is_called_plain() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            lab.modules = ["dm_crypt", "ecb", "xts"].map(String::from).into();
        });
    }
    std::env::set_current_dir("/run").unwrap();
    fs::write("tiny", tiny::kernel()).unwrap();
    create("ours", &["--size=1M", "--to", &make_identity()]);
    sh(&format!(
        "printf word >word; truncate -s 3M raw theirs old
         {FORMAT} --offset 4096 theirs; {FORMAT} --type luks1 old"
    ));
    whatever_is_damaged();
    each_cause_is_named();
    in_firecrackers_mode();

    // The guest writes a header to its plain disk, and keeps that disk.
    let mut vm = starts("--disk=raw --on-reboot=restart");
    overwrite("raw", &fs::read("theirs").unwrap());
    vm.send("r");
    vm.console.until(">");
    let same = json!({"drive_id": "vda", "path_on_host": "raw"});
    vm.ask("PATCH /drives/vda", same);
    let other = json!({"drive_id": "vda", "path_on_host": "theirs"});
    vm.refuses("PATCH /drives/vda", other, "is encrypted");
    drop(vm);
    refuses("--disk=raw", &["--disk FILE,plain"]);
    let vm = starts("--disk=raw,plain --disk=ours,plain,ro --disk=old,ro,plain");
    assert_eq!(vm.status().disk_keys, 0);
}

fn whatever_is_damaged() {
    for (disk, zeroed, cause) in [
        ("ours", 512, "cryptsetup repair"),
        ("ours", 2 << 20, "damaged"),
        ("theirs", 512, "cryptsetup repair"),
        ("old", 512, "LUKS1"),
    ] {
        fs::copy(disk, "damaged").unwrap();
        overwrite("damaged", &vec![0; zeroed]);
        for key in ["", " --disk-passphrase-file=word"] {
            refuses(&format!("--disk=damaged{key}"), &[cause, "FILE,plain"]);
        }
    }
    sh("cp theirs damaged; wipefs -qa damaged");
    refuses("--disk=damaged", &["damaged. Nothing has been written"]);
    for key in ["", " --identity=identity"] {
        refuses(
            &format!("--disk=theirs{key}"),
            &["--disk-passphrase-file", "FILE,plain"],
        );
    }
    refuses(
        "--disk=raw --identity=identity",
        &["identity opened no disk"],
    );
    refuses(
        "--disk=ours --disk=raw --identity=identity --disk-passphrase-file=word",
        &["word opened no disk"],
    );
    for from in ["--from=ours", "--from=theirs", "--from=damaged"] {
        let mut create = cryptvmm(&["disk", "create", "new", "--passphrase-file=word", from]);
        assert_refused(&mut create, 1, &["encrypted already"]);
    }
}

fn each_cause_is_named() {
    sh(&format!(
        "cp ours revoked; {secret} >secret
         cryptsetup luksAddKey --key-file secret --pbkdf pbkdf2 --pbkdf-force-iterations 1000 revoked word
         cryptsetup luksKillSlot --key-file word revoked 0
         truncate -s 1M data; {FORMAT} --header header data
         cryptsetup luksHeaderBackup theirs --header-backup-file backup
         cp theirs erased; cryptsetup erase -q erased
         cp theirs halfway
         cryptsetup reencrypt -q --init-only --key-file word --pbkdf pbkdf2 --pbkdf-force-iterations 1000 halfway",
        secret = secret_of("ours")
    ));
    refuses("--disk=revoked --identity=identity", &["has been revoked"]);
    for (disk, cause) in [
        ("header", "detached LUKS2 header"),
        ("backup,ro", "a backup"),
        ("data", "lost or detached"),
        ("erased", "erased. Only"),
        ("halfway", "middle of a re-encryption"),
    ] {
        refuses(
            &format!("--disk={disk} --disk-passphrase-file=word"),
            &[cause],
        );
    }
}

fn in_firecrackers_mode() {
    // Its token goes, as if it had been made with a passphrase alone.
    sh("cryptsetup token remove --token-id 0 revoked; : >placeholder");
    let keyless = |flags| Guest::firecracker(flags).start().serving();
    let vm = configured(keyless(&[]), "revoked");
    vm.refuses("PUT /actions", START, "plain_drives=a");
    vm.ask("PUT /drives/a", drive("theirs"));
    vm.ask("PUT /actions", START);
    let patch = |path| json!({"drive_id": "a", "path_on_host": path});
    for path in ["old", "damaged", "placeholder"] {
        vm.ask("PATCH /drives/a", patch(path));
    }
    overwrite("placeholder", &fs::read("ours").unwrap());
    for path in ["ours", "revoked", "placeholder"] {
        vm.refuses("PATCH /drives/a", patch(path), "is encrypted");
    }
    configured(loader(&[]), "theirs").refuses("PUT /actions", START, "is encrypted");
    configured(keyless(&["--plain-drives=a"]), "ours").ask("PUT /actions", START);
}

#[test]
fn a_create_that_is_cut_short_leaves_no_disk_and_can_be_run_again() {
    let folder = tempfile::tempdir().unwrap();
    let [disk, partial] = ["disk", "disk.partial"].map(|name| folder.path().join(name));
    fs::write(folder.path().join("tiny"), tiny::kernel()).unwrap();
    let to = format!("--to={}", control::Identity::generate().1);
    let command = |arguments: &[&str]| {
        let mut command = cryptvmm(arguments);
        command.current_dir(&folder);
        command
    };
    let create = || command(&["disk", "create", "disk", "--from=tiny", "--size=8M", &to]);
    for signal in [
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGHUP,
        Signal::SIGKILL,
    ] {
        // Its first line of progress waits behind these bytes, so it cannot finish.
        let (reader, mut writer) = std::io::pipe().unwrap();
        nix::fcntl::fcntl(&writer, nix::fcntl::F_SETPIPE_SZ(4096)).unwrap();
        std::io::Write::write_all(&mut writer, &[b' '; 4096]).unwrap();
        let mut launch = integration::Launch::at(create(), "".as_ref());
        launch.command.stderr(writer);
        let mut making = launch.start();
        eventually("the draft", || {
            (partial.metadata().ok()?.len() > 16 << 20).then_some(())
        });
        assert_refused(&mut create(), 1, &["disk.partial exists"]);
        making.signal(signal);
        if signal != Signal::SIGKILL {
            eventually("its removal", || (!partial.exists()).then_some(()));
            drop(reader);
        }
        assert_ne!(making.wait(), Some(0));
        assert!(!disk.exists());
    }
    let mut run = command(&["run", "--kernel=tiny", "--disk=disk.partial"]);
    assert_refused(&mut run, 1, &["did not finish"]);
    stdout_of(&mut create());
    assert!(disk.exists() && !partial.exists());

    fs::rename(&disk, &partial).unwrap();
    assert_refused(&mut create(), 1, &["disk.partial exists"]);
}

#[test]
#[ignore = "test-lab"]
fn a_disk_that_the_host_uses_is_refused_and_one_that_it_caches_is_named() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            lab.modules = ["crc32c_generic", "btrfs"].map(String::from).into();
        });
    }
    std::env::set_current_dir("/run").unwrap();
    fs::write("tiny", tiny::kernel()).unwrap();
    let device = sh(
        "truncate -s 120M image; ln image link; mkfs.btrfs -q image >&2; losetup --find --show image",
    );
    let (device, to) = (device.trim(), format!("--to={}", make_identity()));
    for disk in ["image", "link,ro"] {
        refuses(&format!("--disk={disk}"), &[&format!("in use by {device}")]);
    }
    sh("truncate -s 1M shared; losetup --find --read-only shared");
    refuses("--disk=shared", &["losetup -d"]);
    drop(starts("--disk=shared,ro"));
    let is_cached = |disk: &str| {
        let mut vm = starts(&format!("--disk={disk}"));
        vm.send("p");
        vm.wait();
        vm.messages.text().contains("page cache")
    };
    assert!(!is_cached(device));

    sh(&format!(
        "mkdir btrfs; mount {device} btrfs; truncate -s 1M btrfs/disk"
    ));
    assert!(is_cached("btrfs/disk"));
    let _vm = starts("--disk=btrfs/disk");
    for (from, words) in [
        (device, "Unmount it"),
        ("image", "in use by /dev"),
        ("btrfs/disk", "in use by another"),
    ] {
        let mut create = cryptvmm(&["disk", "create", "new", &to, "--from", from]);
        assert_refused(&mut create, 1, &[words]);
    }
}

#[test]
#[ignore = "test-full"]
fn linux_finds_the_partitions_of_any_sector_size_and_reboots_with_many_disks() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            lab.modules = ["dm_crypt", "ecb", "xts"].map(String::from).into();
        });
    }
    std::env::set_current_dir("/run").unwrap();
    // The tables are made as through dm-crypt on the host, or as by a guest that had 512-byte sectors.
    sh(&format!(
        "printf word >word; export DM_DISABLE_UDEV=1
         for disk in gpt-4096 dos-4096 gpt-512 dos-512; do
             truncate -s 4M table; truncate -s 6M $disk
             {FORMAT} --offset 4096 --sector-size 4096 $disk
             device=$(losetup --find --show --sector-size ${{disk#*-}} table)
             echo 1MiB,2MiB | sfdisk -q --no-reread --no-tell-kernel --label ${{disk%-*}} $device
             losetup -d $device; echo $disk | dd of=table bs=1M seek=1 conv=notrunc 2>&1
             cryptsetup open --key-file word $disk it; cat table >/dev/mapper/it; cryptsetup close it
             mv table $disk.raw
         done
         truncate -s 1M blank"
    ));
    let device = sh("losetup --find --show --sector-size 4096 gpt-4096.raw");
    let names = ["gpt-4096", "dos-4096", "gpt-512", "dos-512"];
    let disks = names
        .iter()
        .copied()
        .chain([device.trim(), "blank,ro,sector=4096"]);
    let mut arguments: Vec<_> = disks
        .chain(["blank,ro"; 13])
        .map(|it| format!("--disk={it}"))
        .collect();
    arguments.push(format!("--lock-to={}", make_identity()));
    let common = [
        "--clear-pages=65536",
        "--on-reboot=restart",
        "--disk-passphrase-file=word",
    ];
    let arguments: Vec<_> = arguments.iter().map(String::as_str).chain(common).collect();
    let check = |guest: &mut Guest| {
        let sizes = guest.shell("echo $(cat /sys/block/vd[a-g]/queue/logical_block_size)");
        assert_eq!(sizes, "4096 4096 512 512 4096 4096 512");
        let found = guest.shell(
            "for p in /dev/vd[a-e]1; do dd if=$p bs=4k count=1 iflag=direct 2>&- | head -n 1; done",
        );
        assert_eq!(found, names.join("\n") + "\ngpt-4096");
    };
    let mut guest = Guest::linux(&arguments).start().booted();
    check(&mut guest);
    for action in [&["pause"][..], &["snapshot", "saved"], &["wipe"]] {
        stdout_of(&mut crate::devices::ctl(&guest, action));
    }
    guest.wait();
    let mut guest = crate::life::restored(&common);
    check(&mut guest);
    guest.send("reboot -f\n");
    check(&mut guest.booted());
}
