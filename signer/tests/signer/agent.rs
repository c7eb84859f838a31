//! The agent's socket, with stock OpenSSH and git.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use integration::signer::{ED25519, KINDS, Keyring, RSA, Sshd};
use signer::Signer;

use crate::support::{folder, new_key, parse, serve};

const FAILURE: [u8; 1] = [5];

/// Serves on `agent`, and leaves each key's line of `authorized_keys` in `NAME.ssh.pub`.
fn serve_agent(keyring: &Keyring, keys: &[(&str, &str)]) -> Arc<Signer> {
    let signer = serve(keyring, keys);
    for (name, _) in keys {
        let key = parse(keyring, &format!("cat {name}.pem")).unwrap();
        let line = key.public_ssh(name).unwrap() + "\n";
        std::fs::write(keyring.0.join(format!("{name}.ssh.pub")), line).unwrap();
    }
    let listener = UnixListener::bind(keyring.0.join("agent")).unwrap();
    let served = Arc::clone(&signer);
    std::thread::spawn(move || signer::serve_agent(&served, &listener));
    signer
}

fn signatures(signer: &Signer) -> Vec<u64> {
    signer.status().iter().map(|key| key.signatures).collect()
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&u32::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat()
}

fn ask(mut stream: &UnixStream, request: &[u8]) -> Vec<u8> {
    stream.write_all(&string(request)).unwrap();
    let mut len = [0; 4];
    stream.read_exact(&mut len).unwrap();
    let mut reply = vec![0; u32::from_be_bytes(len) as usize];
    stream.read_exact(&mut reply).unwrap();
    reply
}

#[test]
fn git_signs_with_each_kind_of_key_and_ssh_add_only_lists() {
    let (keyring, _folder) = folder();
    let signer = serve_agent(&keyring, &KINDS);
    let pss = new_key(&keyring, "pss", "-algorithm RSA-PSS");
    signer.add("pss", pss).unwrap();
    keyring.sh(
        "git init -q .; git config user.name me; git config user.email me@example.org
         git config gpg.format ssh; git config gpg.ssh.allowedSignersFile allowed",
    );
    for (name, _) in KINDS {
        keyring.sh(&format!(
            "git -c user.signingKey={name}.ssh.pub commit -q -S --allow-empty -m {name}
             echo me@example.org $(cat {name}.ssh.pub) >allowed; git verify-commit HEAD"
        ));
    }
    assert_eq!(signatures(&signer), [1, 1, 1, 1, 0]);

    keyring.sh("ssh-keygen -q -t ed25519 -N '' -f other
         for change in other -D '-d ed.ssh.pub'; do ssh-add $change && exit 1; done
         cat rsa.ssh.pub p256.ssh.pub p384.ssh.pub ed.ssh.pub >all; ssh-add -L | cmp - all");

    let next = new_key(&keyring, "next", ED25519);
    signer.replace("ed", next).unwrap();
    let (listed, old) = (keyring.sh("ssh-add -L"), keyring.sh("cat ed.ssh.pub"));
    assert!(listed.lines().count() == 4 && !listed.contains(&old));
    let sign_with_the_old_key = "ssh-add -T ed.ssh.pub";
    keyring.sh(sign_with_the_old_key);
    signer.remove("ed", true).unwrap();
    keyring.sh(&format!("! {sign_with_the_old_key}"));
}

#[test]
fn ssh_logs_in_to_an_sshd_and_both_have_their_key_in_the_agent() {
    let (keyring, _folder) = folder();
    let signer = serve_agent(&keyring, &KINDS);
    let sshd = Sshd::new(&keyring);
    for (name, _) in KINDS {
        assert!(sshd.log_in(&format!("{name}.ssh.pub"), ""), "{name}");
    }
    assert_eq!(signatures(&signer), [2; 4]);
    assert!(sshd.log_in("rsa.ssh.pub", "HostKeyAlgorithms rsa-sha2-256"));

    keyring.sh("ssh-keygen -q -t ed25519 -N '' -f ca; ssh-keygen -s ca -I host -h ed.ssh.pub");
    let only_a_certificate = "HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com
         HostCertificate ed.ssh-cert.pub";
    assert!(sshd.log_in("ed.ssh.pub", only_a_certificate));

    signer.remove("p256", false).unwrap();
    assert!(!sshd.log_in("p256.ssh.pub", ""));
}

#[test]
fn a_request_that_is_damaged_or_for_sha1_fails_and_the_connection_goes_on() {
    let (keyring, _folder) = folder();
    let signer = serve_agent(&keyring, &[("rsa", RSA)]);
    let connect = || UnixStream::connect(keyring.0.join("agent")).unwrap();
    let stream = connect();
    // The answer's type and count, the key, and its label.
    let listing = ask(&stream, &[11]);
    let key = &listing[5..listing.len() - string(b"rsa").len()];
    let request = |flags: u32| [&[13], key, &string(b"data"), &flags.to_be_bytes()].concat();
    let good = ask(&stream, &request(2));
    assert_eq!(good[0], 14);
    assert_eq!(ask(&stream, &request(0)), FAILURE);
    assert_eq!(signer.status()[0].refusals, 1);

    let mut rng = fastrand::Rng::with_seed(19);
    for _ in 0..300 {
        let mut damaged = request(2);
        if rng.bool() {
            damaged.truncate(rng.usize(..damaged.len()));
        } else {
            damaged[rng.usize(..=key.len())] ^= rng.u8(1..);
        }
        assert_eq!(ask(&stream, &damaged), FAILURE);
    }
    let mut greedy = connect();
    greedy.write_all(&[255; 4]).unwrap();
    assert_eq!(greedy.read(&mut [0]).unwrap(), 0);

    // More than the module's socket keeps.
    let others = Vec::from_iter((0..200).map(|_| connect()));
    assert_eq!(ask(&others[199], &[11]), listing);
    assert_eq!(ask(&stream, &request(2)), good);
}
