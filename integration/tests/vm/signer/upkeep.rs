//! A signer's commands for keys, certificates and sockets, as an operator uses them over a year.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use integration::signer::{ED25519, Keyring, P256, P384, RSA, as_another_user, handshake};
use integration::{eventually, stdout_of};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::{TOOL, keyring, wherever_it_can};
use crate::assert_refused;

/// A command for the signer at `api`.
fn manage(keyring: &Keyring, arguments: &[&str]) -> String {
    stdout_of(keyring.signer(arguments).arg("--api-sock=api"))
}

fn listed(keyring: &Keyring) -> Vec<Value> {
    serde_json::from_str(&manage(keyring, &["list", "--json"])).unwrap()
}

#[test]
fn keys_are_generated_or_imported_and_added_and_a_bad_file_changes_nothing() {
    wherever_it_can(|| {
        let (keyring, _folder) = keyring(&[("other", P384)]);
        let to = format!("--to={}", keyring.sh("echo 'é pass' >pass; cat recipient"));
        let run = |arguments: &[&str]| stdout_of(&mut keyring.signer(arguments));
        let _signer = keyring.serve(&["--api-sock=api", "--agent-socket=agent"]);
        let identity = "--identity=identity";

        keyring.sh("ssh-keygen -q -t ed25519 -a 1 -N 'é pass' -C ssh -f id");
        run(&[
            "import",
            "id",
            "--out=ssh.age",
            &to,
            "--key-passphrase-file=pass",
        ]);
        run(&["generate", "--out=new.age", "--type=p384", &to]);
        manage(&keyring, &["add", "ssh.age", identity]);
        manage(&keyring, &["add", "new.age", identity]);
        let for_ssh = ["ssh.age", "new.age"].map(|file| run(&["public", file, "--ssh", identity]));
        assert_eq!(for_ssh[0], keyring.sh("cat id.pub"));
        assert_eq!(keyring.sh("ssh-add -L"), for_ssh.concat());

        // A key that was never in a file gets its certificate through the module.
        keyring.sh(
            "openssl req -x509 -engine pkcs11 -keyform engine -key pkcs11:object=new \
             -subj /CN=new -out new.crt",
        );
        let public = keyring.sh("openssl x509 -in new.crt -noout -pubkey");
        assert_eq!(run(&["public", "new.age", identity]), public);
        manage(&keyring, &["certify", "new.crt"]);
        keyring.sh(&format!(
            "{TOOL} --read-object --type cert --label new | openssl x509 -inform DER | cmp - new.crt"
        ));

        let before = listed(&keyring);
        keyring.sh("head -c 300 other.age >short.age");
        for (arguments, named) in [
            (
                &["add", "short.age", identity][..],
                "short.age: it is damaged",
            ),
            (&["add", "other.pem", identity], "signer import"),
            (&["add", "missing.age", identity], "missing.age"),
            (&["add", "other.age"], "needs --identity"),
            (
                &["add", "other.age", identity, "--label=new"],
                "signer replace",
            ),
            (
                &["add", "other.age", identity, "--cert=new.crt"],
                "another key",
            ),
            (&["replace", "other.age", identity], "no key \"other\""),
            (&["certify", "other.crt"], "none of the signer's keys"),
            (&["certify", "other.pem"], "not a certificate"),
            (&["remove", "other"], "no key \"other\""),
        ] {
            assert_refused(keyring.signer(arguments).arg("--api-sock=api"), 1, &[named]);
        }
        assert_eq!(listed(&keyring), before);
        let nobody = ["list", "--api-sock=none"];
        assert_refused(&mut keyring.signer(&nobody), 1, &["no signer answers"]);

        let table = manage(&keyring, &["list"]);
        let row = table.lines().nth(2).unwrap().split_whitespace();
        let [id, "p384", "1", expires, "new"] = Vec::from_iter(row)[..] else {
            panic!("{table}");
        };
        assert!(expires.ends_with('Z'), "{table}");
        manage(&keyring, &["remove", id]);
        assert_eq!(keyring.sh("ssh-add -L"), for_ssh[0]);
    });
}

#[test]
fn nginx_with_workers_of_another_user_drops_no_handshake_while_its_key_is_replaced() {
    wherever_it_can(|| {
        let (keyring, folder) = keyring(&[("web", RSA), ("next", P256), ("last", P256)]);
        let ids = keyring.sh(&format!(
            "chmod 755 .; {} sh -c 'id -u; id -g'",
            as_another_user()
        ));
        let (user, group) = ids.trim().split_once('\n').unwrap();
        let group = format!("--socket-group={group}");
        keyring.add("ssh", ED25519);
        let _signer = keyring.serve(&[
            "--key=ssh.age",
            "--key=web.age",
            "--api-sock=api",
            "--log=log",
            &group,
        ]);
        let (mut nginx, port) = keyring.nginx_as("daemon", &lab::nginx().unwrap(), "web");
        keyring.sh("cat web.crt next.crt last.crt >all.crt");
        let serves = |certificate: &str| {
            let certificate = folder.path().join(certificate);
            handshake(&format!("127.0.0.1:{port}"), "1.3", &certificate)
        };

        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let changes = scope.spawn(|| {
                for name in ["next", "last"] {
                    let [file, certificate] = ["age", "crt"].map(|end| format!("{name}.{end}"));
                    manage(
                        &keyring,
                        &["replace", &file, "--label=web", "--identity=identity"],
                    );
                    assert!(serves("all.crt") && !serves(&certificate));
                    keyring.sh(&format!("cp {certificate} web.crt"));
                    nginx.signal(Signal::SIGHUP);
                    eventually("the reload", || {
                        let messages = nginx.messages.text();
                        assert!(!messages.contains("[emerg]"), "{messages}");
                        serves(&certificate).then_some(())
                    });
                }
            });
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    assert!(serves("all.crt"));
                }
            });
            let outcome = changes.join();
            is_done.store(true, SeqCst);
            outcome.unwrap();
        });
        let keys = listed(&keyring);
        assert!(keys.len() == 4 && keys.iter().all(|key| key["refusals"] == 0));
        let log = keyring.sh("cat log");
        let by_a_worker = format!(r#""result":"signed","via":"pkcs11","uid":{user},"#);
        assert!(log.lines().count() > 5 && log.lines().all(|line| line.contains(&by_a_worker)));
        manage(&keyring, &["remove", "web", "--retired"]);
        assert_eq!(listed(&keyring).len(), 2);
    });
}

#[test]
fn each_socket_has_its_own_group_and_mode() {
    wherever_it_can(|| {
        let (keyring, _folder) = keyring(&[("ssh", ED25519)]);
        let group = keyring.sh(&format!("{} id -gn", as_another_user()));
        let flags = [
            "--key=ssh.age",
            "--api-sock=api",
            "--socket-mode=666",
            "--agent-socket=agent",
            &format!("--agent-socket-group={}", group.trim()),
        ];
        let signer = keyring.serve(&flags);
        assert_eq!(keyring.sh("stat -c %a sock agent api"), "666\n660\n600\n");
        assert_eq!(keyring.sh("stat -c %G agent"), group);
        drop(signer);
        for (flag, status, named) in [
            ("--socket-group=no such", 2, "no group \"no such\""),
            ("--socket-mode=rw", 2, "0660"),
            ("--socket-mode=1777", 2, "0660"),
            ("--log=none/log", 1, "log none/log"),
        ] {
            let arguments = ["serve", "--socket=sock", "--api-sock=api", flag];
            assert_refused(&mut keyring.signer(&arguments), status, &[named]);
        }
        keyring.sh("test ! -e sock; test ! -e agent");
    });
}

#[test]
#[ignore = "test-full: needs a Java runtime, which is large"]
fn java_finds_a_key_through_its_certificate_and_signs_with_it() {
    wherever_it_can(|| {
        let (keyring, _folder) = keyring(&[("rsa", RSA), ("p384", P384), ("ed", ED25519)]);
        for name in ["rsa", "p384"] {
            keyring.certify(name);
            keyring.sh(&format!("cat root.crt >>{name}.chain"));
        }
        let keys = ["--key=rsa.age", "--key=p384.age", "--key=ed.age"];
        let _signer = keyring.serve(&[&keys[..], &["--cert=rsa.chain", "--api-sock=api"]].concat());
        keyring.sh("printf 'name=signer\\nlibrary=%s/module.so\\n' $PWD >java.cfg");
        let keytool = "keytool -keystore NONE -storetype PKCS11 -storepass any \
                       -addprovider SunPKCS11 -providerarg java.cfg -J-Duser.language=en";
        let entries = keyring.sh(&format!("{keytool} -list"));
        assert!(entries.contains("contains 1 entry"), "{entries}");
        manage(&keyring, &["certify", "p384.chain"]);
        for name in ["rsa", "p384"] {
            let entry = keyring.sh(&format!("{keytool} -list -v -alias {name}"));
            let has_its_chain = entry.contains("chain length: 3");
            assert!(
                entry.contains("PrivateKeyEntry") && has_its_chain,
                "{entry}"
            );
            keyring.sh(&format!(
                "{keytool} -certreq -alias {name} -file request
                 openssl req -in request -verify -noout 2>&1 | grep 'verify OK'"
            ));
        }
    });
}
