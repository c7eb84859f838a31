//! Keys as people keep them, beside age itself.

use integration::in_lab;

use super::Desk;

const SSH: &str = "ssh-keygen -q -t ed25519 -N '' -C 'me, at home' -f ed; ssh-keygen -q -t rsa -b 2048 -N secret -f rsa; echo secret >word";

#[test]
fn a_disk_and_a_signers_key_take_all_that_age_does() {
    let desk = Desk::new();
    desk.sh(&format!(
        r#"{SSH}; ssh-keygen -q -t ecdsa -N '' -f ecdsa
        {{ printf '\xef\xbb\xbf# The team\r\n\r\n%s \r\n' $A; tr ' ' '\t' <rsa.pub; cat ecdsa.pub; echo $TOY; }} >team
        cryptvmm disk create disk --from raw --to "$(cat ed.pub)" --to-file team
        cryptvmm disk rekey disk --identity ed; sed 's/$/\r/' ed >ed.dos"#
    ));
    for flags in ["a", "ed", "ed.dos", "rsa --passphrase-file word", "toy"] {
        assert!(desk.opens(&format!("--identity {flags}")), "{flags}");
    }
    desk.sh(
        r#"head -c 128K disk | tail -c +4097 | tr -d '\0' | jq -r '.tokens."0".wrapped' >wrapped
        for it in ed toy; do [ "$(age -d -i $it wrapped)" = "$(age -d -i a wrapped)" ]; done
        cryptvmm disk remove-key disk --to "$(cut -d ' ' -f 1,2 ed.pub)" --identity toy
        cryptvmm signer generate --out key.age -R team; age -d -i toy key.age | grep 'PRIVATE KEY'
        cryptvmm signer public key.age --identity toy"#,
    );
    assert!(!desk.opens("--identity ed") && desk.opens("--identity toy"));

    desk.sh("echo wrong >wrong; echo '# none' >none");
    for (flags, words) in [
        ("--to ed.pub", "that is a file"),
        (r#"--to "$(cat ed.pub rsa.pub)""#, "more than one"),
        (
            r"--to-file <(cat ed.pub rsa.pub | tr -d '\n')",
            "more than one",
        ),
        ("--identity a --new-passphrase-file ed", "holds a key"),
        ("--identity a --new-passphrase-file b", "holds a key"),
        (
            "--to $B --identity b --passphrase-file word",
            "not encrypted to",
        ),
        ("--to-file ed", "line 1: that is a secret key"),
        ("--to-file toy", "that is a secret key"),
        ("--to-file ecdsa.pub", "ssh-ed25519 or ssh-rsa"),
        ("--to-file none", "it has no recipient"),
        ("--to-file absent", "No such file"),
        ("--to $B --identity ecdsa", "ed25519 or RSA"),
        ("--to $B --identity ed.pub", "not an age identity"),
        (
            "--to $B --identity rsa --passphrase-file wrong",
            "passphrase is wrong",
        ),
    ] {
        desk.refuses(&format!("cryptvmm disk add-key disk {flags}"), words);
    }
    desk.sh("rm age-plugin-toy");
    desk.refuses(
        "cryptvmm disk rekey disk --identity a",
        "needs the program age-plugin-toy",
    );
    desk.refuses(
        "cryptvmm disk export disk --identity toy --out new",
        "age-plugin-toy",
    );
}

#[test]
fn a_lock_runs_no_plugin_and_opens_with_one() {
    let desk = Desk::new();
    desk.sh(&format!(r#"{SSH}; {{ cat ed.pub; echo $TOY; }} >team; mkfifo input; exec 3<>input
        cryptvmm exec --api-sock api --lock-to-file team -- sh -c 'echo up; read line' <input >output 3>&- &
        trap 'kill -9 $! || true' EXIT
        until [ -s output ]; do kill -0 $!; sleep 0.1; done
        for it in toy ed toy; do
            rm calls; cryptvmm ctl --api-sock api lock; test ! -e calls
            cryptvmm ctl --api-sock api unlock --identity $it; test -e calls
        done
        echo >&3; wait $!"#));
}

#[test]
#[ignore = "test-full"]
fn a_host_is_unlocked_by_a_plugin_or_an_ssh_key() {
    in_lab(|| {
        ["/etc", "/var/lib"]
            .into_iter()
            .for_each(|it| lab::make_writable(it).unwrap());
        let desk = Desk::new();
        desk.sh(&format!("{SSH}; rm -f /etc/cryptvmm/identity.age /etc/cryptvmm/recipients.json
            ln -s /bin/false apt-get; cryptvmm setup --tap off --to $TOY --to-file ed.pub >log 2>&1
            for it in toy ed; do cryptvmm lock; cryptvmm unlock --identity $it >log 2>&1; done
            rm calls; cryptvmm disk create disk --from raw; cryptvmm disk rekey disk; test ! -e calls
            cryptvmm disk info disk | grep 'this host'; age -d -i toy /etc/cryptvmm/identity.age >host"));
        assert!(desk.opens("") && desk.opens("--identity ed") && desk.opens("--identity host"));
        a_lock_holds_up_an_export_and_a_wipe_ends_it(&desk);
        assert!(!desk.opens(""));
    });
}

/// Each waits for its reader, with more to decrypt than its threads can hold.
fn a_lock_holds_up_an_export_and_a_wipe_ends_it(desk: &Desk) {
    desk.sh(r#"for it in $(seq 8); do cat raw; done >large; cryptvmm disk create large.luks --from large; mkfifo pipe
        start() { cryptvmm disk export large.luks --out - >pipe 2>said & exec 3<pipe; dd bs=1 count=1 <&3 >seen; }
        start; export=$!; cryptvmm lock; cat <&3 >>seen &
        cryptvmm status --json | jq -e '.members[0] | .kind == "job" and .name == "large.luks" and .state == "locked"'
        [ $(wc -c <seen) -lt $(wc -c <large) ]
        cryptvmm unlock --identity ed; wait $export; wait; cmp large seen
        start; cryptvmm wipe; cat <&3 >>seen
        if wait $! || cmp large seen; then exit 1; fi; grep wipe said"#);
}
