//! What a container writes, with no annotation, on a host that is set up.

use std::fs;
use std::os::unix::fs::MetadataExt;

use integration::containers::{RUN, folder_of, import, import_changed, once_up};
use integration::{eventually, sh};

use super::{assert_fails, on_a_set_up_host, outcome};

const IDLE: &str = "sh -c 'trap exit TERM; sleep 9999 & wait'";
const MIB: u64 = 1 << 20;

fn inside(script: &str) -> String {
    sh(&format!("podman exec box sh -ec '{script}'"))
}

/// The room that the volume `name` takes on the host, and the length of its file, in MiB.
fn size_of(name: &str) -> (u64, u64) {
    let about = fs::metadata(format!("{}/cryptvmm.luks", folder_of(name))).unwrap();
    (about.blocks() * 512 / MIB, about.len() / MIB)
}

#[test]
#[ignore = "test-lab"]
fn the_layer_and_each_kind_of_volume_last_as_ciphertext_and_a_read_only_folder_is_live() {
    on_a_set_up_host(|| {
        let seed = "for it in data empty; do mkdir -m 750 $it; echo seed >$it/seed; chown -R 70:70 $it; done";
        import_changed("busybox", seed, &["VOLUME /anonymous"]);
        sh("cd /run; mkdir empty site; echo 1 >site/page; echo 1 >one");
        let mounts = "-v db:/data -v /run/empty:/empty -v /run/site:/srv:ro -v /run/one:/one:ro --tmpfs /srv/a/b";
        sh(&format!(
            "{RUN} -d --name box --network none {mounts} busybox {IDLE}"
        ));
        let files = "/file /data/file /empty/file /anonymous/file";
        let said = inside(&format!(
            "stat -c %u:%a /data /empty; cat /data/* /empty/* /srv/page /one; ! ls /cryptvmm* 2>/dev/null
            echo word | md5sum | tee {files} >/dev/null; rm /etc/group; ! touch /srv/new 2>/dev/null"
        ));
        assert_eq!(said, "70:750\n70:750\nseed\nseed\n1\n1\n");

        sh("cd /run; echo 2 >site/next; mv site/next site/page; echo 3 >site/new; echo 4 >one");
        let is_live = || inside("cat /srv/page /srv/new /one") == "2\n3\n4\n";
        eventually("the host's changes", || is_live().then_some(()));
        let second = format!("{RUN} --rm --network none -v db:/data busybox true");
        assert_fails(&second, "in use by the container \"box\"");
        assert_fails(
            "cryptvmm ctl --container box ping",
            "cryptvmm.lock_unless_pinged",
        );
        assert_eq!(
            sh("cryptvmm files diff box | grep -v /run"),
            "C /etc\nD /etc/group\nA /file\n"
        );
        sh("tar -C /run -c one | cryptvmm files import box /data/in");

        // Nothing has been synced, and nothing is asked to end.
        sh("podman kill box; podman start box");
        let word = sh("echo word | md5sum");
        assert_eq!(
            inside(&format!(
                "cat {files} /data/in/one; ! ls /etc/group 2>/dev/null"
            )),
            word.repeat(4) + "4\n"
        );
        assert_eq!(sh("cryptvmm files export box /data | tar -xO file"), word);
        sh("podman stop -t 600 box");
        assert_eq!(
            sh(&format!("ls -A {}; ls -A /run/empty", folder_of("db"))),
            "cryptvmm.luks\n".repeat(2)
        );
        let disks = "find /var/lib/containers /run/empty -name 'cryptvmm*.luks*'";
        assert_eq!(sh(disks).lines().count(), 4);
        let (room, len) = size_of("db");
        assert!(room < 8 && len < 320, "{room} and {len} MiB");
        sh("podman rm --volumes box");
        assert_eq!(sh(disks).lines().count(), 2);
    });
}

#[test]
#[ignore = "test-full"]
fn a_volume_grows_and_gives_room_back_and_a_full_disk_loses_nothing_that_was_synced() {
    on_a_set_up_host(|| {
        import("busybox", &[]);
        sh(&format!(
            "{RUN} -d --name box --network none -v db:/data busybox {IDLE}"
        ));
        let until =
            |what: &str, holds: &dyn Fn() -> bool| eventually(what, || holds().then_some(()));
        inside("dd if=/dev/zero of=/data/big bs=1M count=100 conv=fsync 2>&1");
        assert!(size_of("db").0 >= 100);
        inside("rm /data/big; sync");
        until("the room", &|| size_of("db").0 < 8);
        inside("dd if=/dev/zero of=/data/big bs=1M count=100 conv=fsync 2>&1; rm /data/big");
        sh("podman stop -t 600 box");
        let (room, len) = size_of("db");
        assert!(room < 8 && len < 320, "{room} and {len} MiB");

        sh("podman start box");
        let gib_free = || inside("stat -f -c %a /data").trim().parse::<u64>().unwrap() >> 18;
        inside("fallocate -l 12G /data/first");
        until("its growth", &|| gib_free() > 12);
        inside(
            "fallocate -l 12G /data/second; seq 99999 >/data/last; rm /data/first /data/second; sync",
        );
        sh("podman stop -t 600 box; podman rm box");

        sh("mkdir /run/small; mount -t tmpfs -o size=40M tmpfs /run/small");
        sh(&format!(
            "{RUN} -d --name box --network none -v db:/data -v /run/small:/small busybox {IDLE}"
        ));
        let fill = "for n in $(seq 99); do seq 200000 | dd of=/small/$n conv=fsync status=none || exit; echo $n; done";
        let (status, synced, said) = outcome(&format!("podman exec box sh -c '{fill}'"));
        assert!(
            status != 0 && (said.contains("No space") || said.contains("Input/output")),
            "{said}"
        );
        assert!(synced.lines().count() > 10, "{synced}");
        sh("podman stop -t 600 box; mount -o remount,size=200M /run/small; podman start box");
        let names = synced.replace('\n', " ");
        let sums = inside(&format!(
            "cd /small; touch new; md5sum {names} | cut -c-32 | uniq; md5sum </data/last"
        ));
        assert_eq!(
            sums,
            sh("seq 200000 | md5sum | cut -c-32; seq 99999 | md5sum")
        );
        sh("podman rm -f -t 600 box");

        // A copy that was cut short is not taken for one whose end was never written.
        sh("truncate -s -16M /run/small/cryptvmm.luks");
        assert_fails("cryptvmm files export /run/small", "cut short");
    });
}

#[test]
#[ignore = "test-full"]
fn a_folder_with_files_is_refused_and_each_way_on_works() {
    on_a_set_up_host(|| {
        import("busybox", &[]);
        sh("mkdir -p '/run/my data/deep' /run/out; cd '/run/my data'; seq 9999 >deep/long; ln deep/long same
            ln -s /absent link; mkfifo pipe; chown -Rh 33:7 .; chmod 2750 .; echo old >/run/out/old");
        let describe = "cd \"$0\"; find . | sort | xargs stat -c \"%n %F %u:%g %a\"; stat -c %h same; md5sum same";
        let before = sh(&format!(
            "/run/lab/busybox sh -c '{describe}' '/run/my data'"
        ));
        let run = format!(
            "{RUN} --rm --network none -v '/run/my data:/data' busybox sh -c '{describe}' /data"
        );
        for words in [
            ":ro",
            "cryptvmm files move '/run/my data'",
            "cryptvmm.plaintext=/data",
        ] {
            assert_fails(&run, words);
        }
        assert_fails(
            "cryptvmm files move '/run/my data' <'/run/my data/same'",
            "open. Stop it first",
        );
        sh("cryptvmm files move '/run/my data'");
        assert_eq!(sh("ls -A '/run/my data'"), "cryptvmm.luks\n");
        assert_eq!(sh(&run), before);

        sh("echo late >'/run/my data/late'");
        assert_fails(&run, "beside its volume");
        sh("cd /run; cryptvmm files move './my data'");
        assert_eq!(
            sh("cryptvmm files export '/run/my data' | tar -xO | wc -l"),
            "10000\n"
        );

        sh("echo other >'/run/my data/late'");
        assert_fails(
            "cryptvmm files move '/run/my data'",
            "already has another \"late\"",
        );
        assert_eq!(sh("cat '/run/my data/late'"), "other\n");

        let plain = format!(
            "{RUN} -d --name box --network none --user 33:7 -v /run/out:/out --annotation cryptvmm.plaintext=/out busybox {IDLE}"
        );
        assert_fails(&plain, "\"allow\": [\"usual\", \"plaintext\"]");
        integration::containers::set_operators_file(
            serde_json::json!({"allow": ["usual", "plaintext"]}),
        );
        sh(&format!("chmod 777 /run/out; podman rm -f box; {plain}"));
        inside(
            "cd /out; umask 0; mkdir made; mv old made; echo a >new; echo b >>new; ln -s new link; seq 99999 >long; sync",
        );
        let seen = sh("cd /run/out; stat -c '%u:%g %a' made new; cat made/old link; md5sum <long");
        assert_eq!(
            seen,
            format!(
                "33:7 777\n33:7 666\nold\na\nb\n{}",
                sh("seq 99999 | md5sum")
            )
        );
        assert!(
            sh("cryptvmm status").contains("The container box writes plaintext to \"/run/out\".")
        );
        sh("cryptvmm lock; cryptvmm unlock --identity /run/key");
        assert_eq!(inside("cat /out/new"), "a\nb\n");

        // A commit saves the layer as ciphertext, and an export gives its plaintext.
        sh("podman exec box touch /tmp/made; podman stop -t 600 box; podman commit -q box saved");
        assert_eq!(
            sh(&format!("{RUN} --rm --network none saved ls /tmp")),
            "made\n"
        );
        let root = sh("podman mount box");
        let changes = sh(&format!("cryptvmm files diff {root}"));
        assert!(
            changes.contains("A /tmp/made\n") && !changes.contains("/out"),
            "{changes}"
        );
        let import = format!("tar -C /run -c out | cryptvmm files import {root}");
        assert_fails(&import, "\"/out\" is a mount");
        sh(&format!(
            "cryptvmm files export {} | podman import -q - plain; podman rm box",
            root.trim()
        ));
        assert_eq!(sh("podman run --rm --network none plain ls /tmp"), "made\n");
    });
}

#[test]
#[ignore = "test-full"]
fn a_second_reader_is_let_in_and_a_tree_of_many_files_needs_few_descriptors() {
    on_a_set_up_host(|| {
        import("busybox", &[]);
        sh("mkdir /run/tree; cd /run/tree; seq 3000 | xargs touch");
        sh(
            "podman volume create db; tar -C /run/tree -c 1 | cryptvmm files import /var/lib/containers/storage/volumes/db/_data",
        );
        let limited = "#!/bin/sh\nulimit -n 1024\nexec cryptvmm oci \"$@\"\n";
        fs::write("/run/limited", limited).unwrap();
        let script = "stat /tree/* | grep -c File; ls /data; exec sleep 9999";
        sh(&format!(
            "chmod +x /run/limited
            podman --runtime /run/limited run -d --rm --name box --network none -v /run/tree:/tree:ro -v db:/data:ro busybox sh -c '{script}'"
        ));
        once_up("box", "podman logs box | grep -x 1");
        assert_eq!(sh("podman logs box 2>/dev/null"), "3000\n1\n");
        assert_eq!(
            sh(&format!(
                "{RUN} --rm --network none -v db:/data:ro busybox ls /data"
            )),
            "1\n"
        );
        assert_fails(
            &format!("{RUN} --rm --network none -v db:/data busybox true"),
            "\"box\", which reads it",
        );
        sh("podman --runtime cryptvmm-oci create --name fresh --network none busybox stat -c %a /tmp /tmp/file
            mkdir -m 700 /run/given; install -m 640 /dev/null /run/given/file
            tar -C /run/given -c . | cryptvmm files import $(podman mount fresh) /tmp");
        assert_eq!(
            sh("podman start -a fresh; podman rm fresh"),
            "1777\n640\nfresh\n"
        );
        assert_fails(
            "cryptvmm files move /run/tree",
            "\"box\" has it as an ordinary folder",
        );
        sh("podman rm -f -t 0 box");
    });
}
