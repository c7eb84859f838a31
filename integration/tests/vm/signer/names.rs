//! A name with a newline or an escape stays text, wherever it is shown.

use std::fs;
use std::process::Command;

use integration::signer::P256;
use integration::{cryptvmm, stdout_of};

use super::{TOOL, keyring, wherever_it_can};

const NAME: &str = "a\nforged\x1b[2J\u{9b}";
const SHOWN: &str = r"a\nforged\u001b[2J\u009b";

#[track_caller]
fn assert_is_text(output: &str, shown: &str) {
    let acts = |letter: char| letter.is_control() && !"\n\t".contains(letter);
    assert!(
        output.contains(shown) && !output.contains(acts) && !output.contains("\nforged"),
        "{output:?}"
    );
}

fn all_of(command: &mut Command) -> String {
    // With colours, clap passes escapes on.
    let output = command.env("CLICOLOR_FORCE", "1").output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn in_the_errors_of_every_command() {
    let folder = tempfile::tempdir().unwrap();
    for line in [
        "run --kernel @",
        "--config-file @ --no-api",
        "disk create @/disk --size 1M --passphrase-file @",
        "exec @",
        "ctl status --api-sock @",
        "ctl lock --api-sock @ @2",
        "advise --api-sock @",
        "signer public @",
        "signer list --api-sock @",
        "oci --root state create --bundle @ id",
    ] {
        let mut command = cryptvmm(&[]);
        command.args(line.split(' ').map(|word| word.replace('@', NAME)));
        assert_is_text(&all_of(command.current_dir(&folder)), SHOWN);
    }
    for arguments in [&[NAME][..], &["run", "--memory", NAME]] {
        let said = all_of(&mut cryptvmm(arguments));
        assert!(
            said.contains("forged") && !said.contains("\nforged"),
            "{said:?}"
        );
        assert!(
            !said.contains("\x1b[2J") && !said.contains('\u{9b}'),
            "{said:?}"
        );
    }
}

#[test]
fn in_all_that_shows_a_signers_labels_and_sockets() {
    wherever_it_can(|| {
        let (keyring, folder) = keyring(&[("ec", P256)]);
        let key = format!("{NAME}.age");
        fs::copy(keyring.0.join("ec.age"), keyring.0.join(&key)).unwrap();
        fs::create_dir(keyring.0.join("sockets")).unwrap();
        let api = format!("--api-sock=sockets/{NAME}");
        let signer = keyring.serve(&["--key", &key, "--agent-socket=agent", "--log=log", &api]);
        let ours = |arguments: &[&str]| stdout_of(cryptvmm(arguments).current_dir(&folder));

        let listed = keyring.sh("ssh-add -L | tee key.pub; ssh-add -T key.pub");
        assert_eq!(listed.lines().count(), 1);
        let json = ours(&["signer", "list", "--json", &api]);
        let keys: serde_json::Value = serde_json::from_str(&json).unwrap();
        assert_eq!(keys[0]["label"], NAME);
        for output in [
            listed,
            json,
            keyring.sh("ssh-keygen -D ./module.so"),
            keyring.sh(&format!("{TOOL} --list-objects")),
            keyring.sh("cat log"),
            ours(&["signer", "list", &api]),
            ours(&["signer", "public", &key, "--ssh", "--identity=identity"]),
            ours(&["ctl", "status", "--api-sock=sockets"]),
            ours(&["ctl", "status", "--json", "--api-sock=sockets"]),
            signer.messages.text(),
        ] {
            assert_is_text(&output, SHOWN);
        }
        let metrics = signer::ApiClient::new(keyring.0.join("sockets").join(NAME)).metrics();
        assert_is_text(&metrics.unwrap(), r"a\nforged\\u001b[2J\\u009b");
        ours(&["signer", "remove", SHOWN, &api]);
    });
}

#[test]
fn the_doctor_leaves_a_space_after_each_name() {
    let said =
        |flags: &[&str]| String::from_utf8(cryptvmm(flags).output().unwrap().stdout).unwrap();
    let report: serde_json::Value = serde_json::from_str(&said(&["doctor", "--json"])).unwrap();
    let text = said(&["doctor"]);
    for check in ["readiness", "safety"]
        .iter()
        .flat_map(|part| report[part].as_array().unwrap())
    {
        let name = check["name"].as_str().unwrap();
        let has_it = |line: &str| {
            line.get(7..)
                .is_some_and(|it| it.starts_with(&format!("{name} ")))
        };
        assert!(text.lines().any(has_it), "{name}: {text}");
    }
}
