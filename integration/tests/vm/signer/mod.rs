//! The signer and its module, with stock OpenSSL, pkcs11-tool, OpenSSH and nginx. All but the guest
//! and the dumps run natively.

mod dumps;
mod forwarding;
mod names;
mod upkeep;

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use control::Client;
use images::GUEST_ADDRESS;
use integration::signer::{ED25519, Keyring, P256, RSA, Sshd, handshake, key_uri, nginx_settings};
use integration::{Guest, cryptvmm, eventually, role, run_in_lab, stdout_of};
use lab::Swtpm;
use nix::sys::signal::Signal;
use signer::wire::{self, DigestRequest, Hash, LIST, PublicKey, Refusal, SIGN, Scheme};
use tempfile::TempDir;

use crate::assert_refused;

const TOOL: &str = "pkcs11-tool --module ./module.so";

fn keyring(keys: &[(&str, &str)]) -> (Keyring, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let keyring = Keyring::new(folder.path());
    keys.iter()
        .for_each(|(name, options)| keyring.add(name, options));
    (keyring, folder)
}

/// Runs `body` here if this user has userfaultfd, which a signer needs, and otherwise in the lab.
fn wherever_it_can(body: impl FnOnce()) {
    if memory_backend::host::check_userfaultfd().is_ok() {
        body();
    } else {
        lab::nginx().unwrap();
        integration::in_lab(body);
    }
}

fn ask(stream: &UnixStream, kind: u8, body: &[u8]) -> (u8, Vec<u8>) {
    wire::send(stream, kind, body).unwrap();
    wire::receive(stream).unwrap()
}

fn listed(socket: &Path) -> Vec<PublicKey> {
    PublicKey::decode_all(&ask(&UnixStream::connect(socket).unwrap(), LIST, &[]).1).unwrap()
}

/// PKCS#1 v1.5 over `data`, with the first key.
fn request(socket: &Path, data: &[u8]) -> Vec<u8> {
    let request = DigestRequest {
        id: &listed(socket)[0].id,
        scheme: Scheme::Pkcs1,
        hash_first: Some(Hash::Sha256),
        data,
    };
    request.encode()
}

#[test]
fn every_form_of_a_key_imports_as_the_same_key_and_the_original_stays() {
    let (keyring, _folder) = keyring(&[("rsa", RSA), ("ec", P256)]);
    let to = format!(
        "--to={}",
        keyring.sh("printf '\\357\\273\\277é pass\\r\\n' >pass; cat recipient")
    );
    for kind in ["rsa", "ec"] {
        let secret = "-passout 'pass:é pass'";
        let forms = [
            format!("openssl pkey -in {kind}.pem -traditional"),
            format!(
                "openssl {kind} -in {kind}.pem -outform DER $(test {kind} = ec || echo -traditional)"
            ),
            format!("openssl pkey -in {kind}.pem -traditional -aes128 {secret}"),
            format!("openssl pkcs8 -in {kind}.pem -topk8 -nocrypt -outform DER"),
            format!("openssl pkcs8 -in {kind}.pem -topk8 {secret}"),
            format!("openssl pkcs8 -in {kind}.pem -topk8 -outform DER {secret}"),
            format!("openssl ecparam -name P-256; cat {kind}.crt {kind}.pem"),
            format!("printf '\\357\\273\\277'; sed 's/$/\\r/' {kind}.pem"),
        ];
        for form in forms {
            keyring.sh(&format!(
                "rm -f 'a, é.age'; ({form}) >original; cp original copy"
            ));
            let arguments = [
                "import",
                "original",
                "--out=a, é.age",
                &to,
                "--key-passphrase-file=pass",
            ];
            stdout_of(&mut keyring.signer(&arguments));
            keyring.sh(&format!(
                "cmp original copy; test $(stat -c %a 'a, é.age') = 600
                 age -d -i identity 'a, é.age' | openssl pkey -pubout | cmp - {kind}.pub"
            ));
        }
    }
}

#[test]
fn what_is_no_usable_key_is_refused_by_name_and_nothing_is_overwritten() {
    let (keyring, _folder) = keyring(&[("ec", P256), ("rsa", RSA)]);
    let to = format!("--to={}", keyring.sh("echo wrong >wrong; cat recipient"));
    let locked = "openssl pkcs8 -topk8 -in ec.pem -passout pass:right";
    for (make, named) in [
        ("cat ec.pub", "a public key"),
        ("cat ec.crt", "a certificate"),
        ("cat ec.age", "a key file already"),
        ("head -c 200 ec.pem", "cut short"),
        ("true", "empty"),
        (locked, "passphrase is wrong"),
        ("openssl genpkey -algorithm ed448", "ED448"),
        ("openssl genrsa 1024", "RSA of 1024 bits"),
        ("openssl ecparam -genkey -name P-521", "secp521r1"),
        (
            "openssl rsa -in rsa.pem -traditional -outform DER | head -c -4; printf 1234",
            "do not match",
        ),
    ] {
        keyring.sh(&format!("({make}) >original"));
        let arguments = [
            "import",
            "original",
            "--out=new",
            &to,
            "--key-passphrase-file=wrong",
        ];
        assert_refused(&mut keyring.signer(&arguments), 1, &["key original", named]);
    }
    let before = keyring.sh("test ! -e new; cat ec.pem");
    for (arguments, named) in [
        (&["import", "ec.pem", "--out=ec.pem", &to][..], "left alone"),
        (&["module", "--out=ec.pem"], "left alone"),
        (&["generate", "--out=-", &to], "needs a file"),
        (&["serve", "--socket=s", "--key=ec.age"], "needs --identity"),
        (&["serve", "--socket=s", "--key=ec.pem"], "signer import"),
    ] {
        assert_refused(&mut keyring.signer(arguments), 1, &[named]);
    }
    assert_eq!(keyring.sh("cat ec.pem"), before);
}

#[test]
fn a_key_file_of_the_first_release_opens_and_so_does_one_with_a_passphrase() {
    wherever_it_can(|| {
        let (keyring, folder) = keyring(&[("new", P256)]);
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
        keyring.sh(&format!(
            "cp '{}'/signer-v1.* .; rm new.age",
            fixtures.display()
        ));
        let with_passphrase = "--passphrase-file=signer-v1.passphrase";
        stdout_of(&mut keyring.signer(&["import", "new.pem", "--out=new.age", with_passphrase]));
        let wrong = [
            "serve",
            "--socket=s",
            "--key=new.age",
            "--passphrase-file=recipient",
        ];
        assert_refused(
            &mut keyring.signer(&wrong),
            1,
            &["new.age", "passphrase is wrong"],
        );

        let _signer = keyring.serve(&["--key=signer-v1.age", "--key=new.age", with_passphrase]);
        assert_eq!(
            folder
                .path()
                .join("sock")
                .metadata()
                .unwrap()
                .permissions()
                .mode()
                & 0o777,
            0o600
        );
        for name in ["signer-v1", "new"] {
            keyring.sh(&format!(
                "openssl dgst -sha256 -engine pkcs11 -keyform engine -sign 'pkcs11:object={name}' \
                 -out signature recipient
                 openssl dgst -sha256 -verify {name}.pub -signature signature recipient"
            ));
        }
    });
}

#[test]
fn pkcs11_tool_lists_and_signs_and_openssl_verifies() {
    wherever_it_can(|| {
        let rsa = |bits| RSA.replace("2048", bits);
        let (larger, largest) = (rsa("3072"), rsa("4096"));
        let keys = [("r2", RSA), ("r3", &larger), ("r4", &largest), ("ec", P256)];
        let (keyring, folder) = keyring(&keys);
        let _signer = keyring.serve(&[
            "--key=r2.age",
            "--key=r3.age",
            "--key=r4.age",
            "--key=ec.age",
        ]);
        let objects = keyring.sh(&format!("{TOOL} --list-objects"));
        assert_eq!(
            objects.matches("Private Key Object").count(),
            4,
            "{objects}"
        );
        assert!(
            objects.contains("RSA 4096 bits") && objects.contains("label:      ec"),
            "{objects}"
        );

        keyring.sh("head -c 5000 /dev/urandom >data; openssl dgst -sha384 -binary data >digest");
        for key in listed(&folder.path().join("sock")) {
            let pss = "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest";
            let rsa = [
                ("SHA256-RSA-PKCS -i data", "-sha256".into()),
                ("SHA512-RSA-PKCS-PSS -i data", format!("-sha512 {pss}")),
                (
                    "RSA-PKCS-PSS --hash-algorithm SHA384 -i digest",
                    format!("-sha384 {pss}"),
                ),
            ];
            let ec = [
                ("ECDSA-SHA256 -i data", "-sha256".into()),
                ("ECDSA -i digest", "-sha384".into()),
            ];
            let (id, name) = (hex::encode(&key.id), &key.label);
            for (how, check) in if key.is_rsa() { &rsa[..] } else { &ec } {
                keyring.sh(&format!(
                    "{TOOL} --sign --id {id} -m {how} --signature-format openssl -o signature
                     verify='openssl dgst {check} -verify {name}.pub -signature signature'
                     $verify data; ! $verify digest"
                ));
            }
        }

        let public = keyring.sh("ssh-keygen -D ./module.so");
        for name in ["r3", "ec"] {
            let expected = keyring.sh(&format!(
                "ssh-keygen -i -m PKCS8 -f {name}.pub | tee ca.pub"
            ));
            assert!(public.contains(expected.trim()), "{public}");
            // To show a certificate, ssh-keygen verifies it.
            keyring.sh(
                "cp ca.pub user.pub; ssh-keygen -s ca.pub -D ./module.so -I me user.pub
                        ssh-keygen -L -f user-cert.pub",
            );
        }
    });
}

#[test]
fn nginx_serves_through_a_lock_and_a_restart_of_a_signer_with_its_root_in_a_tpm() {
    wherever_it_can(|| {
        let ((keyring, folder), tpm) = (
            keyring(&[("rsa", RSA), ("ec", P256)]),
            Swtpm::start().unwrap(),
        );
        let lock_to = format!("--lock-to={}", keyring.sh("cat recipient"));
        let tpm = format!("--tpm={}", tpm.socket().display());
        let flags = [
            "--key=rsa.age",
            "--key=ec.age",
            "--api-sock=api",
            "--key-root=tpm",
            &tpm,
            &lock_to,
        ];
        let mut signer = keyring.serve(&flags);
        let servers =
            ["rsa", "ec"].map(|name| (name, keyring.nginx(&lab::nginx().unwrap(), name, true)));
        let served = || {
            let works = |(name, (_, port)): &(&str, (_, u16)), version| {
                handshake(
                    &format!("127.0.0.1:{port}"),
                    version,
                    &folder.path().join(format!("{name}.crt")),
                )
            };
            let both = |server| ["1.2", "1.3"].map(|version| works(server, version));
            servers.iter().flat_map(both).filter(|&works| works).count()
        };
        assert_eq!(served(), 4);
        let api = Client::new(folder.path().join("api"));
        let status = api.status().unwrap();
        assert!(
            status.key_root == memory_backend::KeyRoot::usual_tpm() && status.resident == 0,
            "{status:?}"
        );

        signer.signal(Signal::SIGUSR1);
        eventually("the lock", || api.status().unwrap().locked.then_some(()));
        assert_eq!(served(), 0);
        stdout_of(
            cryptvmm(&["ctl", "--api-sock=api", "unlock", "--identity=identity"])
                .current_dir(&folder),
        );
        api.rekey().unwrap();
        assert_eq!(served(), 4);

        api.wipe().unwrap();
        assert!(signer.child.wait().unwrap().success() && !folder.path().join("sock").exists());
        assert_eq!(served(), 0);
        let _signer = keyring.serve(&["--key=ec.age", "--key=rsa.age"]);
        assert_eq!(served(), 4);
    });
}

#[test]
fn a_signer_that_gets_no_ping_locks_and_signs_again_after_an_unlock() {
    wherever_it_can(|| {
        let (keyring, folder) = keyring(&[("ssh", ED25519)]);
        let lock_to = format!("--lock-to={}", keyring.sh("cat recipient"));
        let mut signer = keyring.serve(&[
            "--key=ssh.age",
            "--api-sock=api",
            "--agent-socket=agent",
            "--lock-unless-pinged=2s",
            &lock_to,
        ]);
        let public = ["public", "ssh.age", "--ssh", "--identity=identity"];
        let public = stdout_of(&mut keyring.signer(&public));
        std::fs::write(folder.path().join("id.pub"), public).unwrap();
        let signs = || keyring.sh("ssh-add -T id.pub && printf yes || true") == "yes";

        signer.messages.until("no ping came");
        let api = Client::new(folder.path().join("api"));
        assert!(api.status().unwrap().locked && !signs());
        // On a slow machine it may lock again before it has signed.
        eventually("a signature", || {
            let unlock = ["ctl", "--api-sock=api", "unlock", "--identity=identity"];
            let _ = cryptvmm(&unlock).current_dir(&folder).output().unwrap();
            signs().then_some(())
        });
    });
}

#[test]
fn slow_and_malformed_clients_disturb_no_other() {
    wherever_it_can(|| {
        let (keyring, folder) = keyring(&[("rsa", RSA), ("ec", P256)]);
        let _signer = keyring.serve(&["--key=rsa.age", "--key=ec.age"]);
        let socket = folder.path().join("sock");
        let (connect, good) = (
            || UnixStream::connect(&socket).unwrap(),
            request(&socket, b"hello"),
        );
        keyring.sh("printf hello | openssl dgst -sha256 -sign rsa.pem -out expected");
        let expected = (0, std::fs::read(folder.path().join("expected")).unwrap());

        let stalled = |sent: usize| {
            let mut stream = connect();
            stream
                .write_all(&wire::message(SIGN, &good)[..sent % 40])
                .unwrap();
            stream
        };
        let _more_than_it_keeps: Vec<_> = (0..200).map(stalled).collect();
        let mut deaf = connect();
        deaf.set_nonblocking(true).unwrap();
        while deaf.write_all(&wire::message(LIST, &[])).is_ok() {}
        let mut greedy = connect();
        greedy.write_all(&[SIGN, 255, 255, 255, 255]).unwrap();
        assert!(wire::receive(&greedy).is_err());

        std::thread::scope(|scope| {
            for _ in 0..4 {
                let stream = connect();
                let (good, expected) = (&good, &expected);
                // Past several renewals of the blinding.
                scope.spawn(move || {
                    (0..70).for_each(|_| assert!(ask(&stream, SIGN, good) == *expected))
                });
            }
            let (stream, mut rng, keys) = (connect(), fastrand::Rng::with_seed(1), listed(&socket));
            let mut answers = std::collections::BTreeSet::new();
            for _ in 0..600 {
                let (hash, mask, salt) = (Hash::Sha256, Hash::Sha512, rng.u16(220..226));
                let request = DigestRequest {
                    id: &keys[rng.usize(..2)].id,
                    scheme: [
                        Scheme::Pkcs1,
                        Scheme::Ecdsa,
                        Scheme::Pss { hash, mask, salt },
                    ][rng.usize(..3)],
                    hash_first: rng.bool().then_some(hash),
                    data: &vec![255; [0, 32, 245, 246][rng.usize(..4)]],
                };
                let mut bytes = request.encode();
                assert_eq!(DigestRequest::decode(&bytes), Some(request));
                let at = rng.usize(..3 * bytes.len());
                bytes
                    .iter_mut()
                    .skip(at)
                    .take(1)
                    .for_each(|byte| *byte = rng.u8(..));
                answers.insert(ask(&stream, SIGN, &bytes).0);
            }
            assert!(answers.into_iter().eq(0..=Refusal::Length as u8));
        });
    });
}

#[test]
#[ignore = "test-full"]
fn nginx_ssh_and_sshd_in_a_guest_sign_over_vsock() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            let keyring = Keyring::new(&lab.folder);
            keyring.add("web", RSA);
            let settings = nginx_settings("443", "/opt/web.crt", &key_uri("web"));
            std::fs::write(lab.folder.join("nginx.conf"), settings).unwrap();
            keyring.add("ssh", ED25519);
            let public = ["public", "ssh.age", "--ssh", "--identity=identity"];
            let public = stdout_of(&mut keyring.signer(&public));
            std::fs::write(lab.folder.join("ssh.ssh.pub"), public).unwrap();
            Sshd::new(&keyring);
            keyring.sh("cp $(which ssh) sshd
                        needed=$(ldd sshd/ssh sshd/sshd* | grep -o '=> /[^ ]*' | cut -c 4- | sort -u)
                        cp $(echo \"$needed\" | grep -v /libc.so) sshd
                        mkdir opt lib; cp -r module.so web.crt nginx.conf sshd log-in ssh.ssh.pub opt
                        cp $(ldd module.so | grep -o '/[^ ]*libgcc[^ ]*') lib
                        tar -chf tools.tar opt lib /usr/lib/x86_64-linux-gnu/engines-3/pkcs11.so");
        });
    }
    let keyring = Keyring::in_the_lab(&["web.age", "ssh.age"]);
    let signer = keyring.serve(&[
        "--key=web.age",
        "--key=ssh.age",
        "--socket=/run/vsock_443",
        "--agent-socket=/run/vsock_22",
    ]);
    let flags = [
        "--clear-pages=32768",
        "--vsock=/run/vsock",
        "--disk=tools.tar,ro",
    ];
    let mut guest = Guest::linux(&flags).with_tap().start().booted();
    let started = guest.shell(
        "tar -xf /dev/vda -C / && echo vsock:443 >/etc/cryptvmm-signer && \
         PKCS11_MODULE_PATH=/opt/module.so nginx -p /opt -c nginx.conf",
    );
    assert_eq!(started, "");
    let works = |version| {
        handshake(
            &format!("{GUEST_ADDRESS}:443"),
            version,
            Path::new("web.crt"),
        )
    };
    assert!(works("1.2") && works("1.3"));

    guest.shell(
        "cd /opt; mkdir /run/sshd; echo sshd:x:100:100::/:/bin/false >>/etc/passwd; \
         export PATH=$PATH:/opt/sshd SSH_AUTH_SOCK=/run/agent SHELL=/bin/sh; \
         (socat UNIX-LISTEN:/run/agent,fork VSOCK-CONNECT:2:22 2>/dev/null &); \
         until test -e /run/agent; do sleep 1; done",
    );
    let login = guest.shell("sh log-in ssh.ssh.pub");
    assert!(login.contains("Authenticated to host"), "{login}");

    drop(signer);
    assert!(!works("1.3"), "the guest has no key of its own");
    assert!(
        !guest
            .shell("sh log-in ssh.ssh.pub")
            .contains("Authenticated")
    );
}
