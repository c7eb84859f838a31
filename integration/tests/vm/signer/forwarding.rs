//! `ssh -A` to a real sshd on loopback: what the remote side can have signed.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::process::Command;

use integration::signer::{Daemon, ED25519, Keyring, P256, Sshd, as_another_user};
use integration::stdout_of;

use super::{keyring, wherever_it_can};
use crate::assert_refused;

/// Returns its port, and the user who can log in with `user.ssh.pub`.
fn listening_sshd(keyring: &Keyring) -> (Daemon, u16, String) {
    Sshd::new(keyring);
    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    keyring.sh(&format!(
        r#"{{ echo ListenAddress 127.0.0.1:{port}; echo PidFile none; echo StrictModes no
              echo "HostKey $PWD/host.ssh.pub"; echo "HostKeyAgent $SSH_AUTH_SOCK"
              echo "AuthorizedKeysFile $PWD/user.ssh.pub"; echo PermitUserRC no
              test ! -e sshd/sshd-session || echo "SshdSessionPath $PWD/sshd/sshd-session"
              test ! -e sshd/sshd-auth || echo "SshdAuthPath $PWD/sshd/sshd-auth"
           }} >sshd_config
           echo "[127.0.0.1]:{port} $(cat host.ssh.pub)" >known_hosts
           sed "/^daemon:/s,:[^:]*:[^:]*\$,:$PWD:/bin/sh," /etc/passwd >passwd
           chmod -R a+rwX .; chmod 644 *.pub"#
    ));
    let (user, sshd) = (as_another_user(), "$PWD/sshd/sshd -D -e -f sshd_config");
    let script = match user {
        "" => format!("exec {sshd}"),
        // That user gets a shell, in a namespace of the server's own.
        _ => format!(
            "exec unshare --mount sh -ec 'mount --bind passwd /etc/passwd; exec {user} {sshd}'"
        ),
    };
    let mut command = Command::new("sh");
    command
        .args(["-ec", &script])
        .env("LD_LIBRARY_PATH", keyring.0.join("sshd"));
    let mut daemon = Daemon::start(keyring.enter(&mut command));
    daemon.messages.until("Server listening");
    (
        daemon,
        port,
        keyring.sh(&format!("{user} id -un")).trim().into(),
    )
}

#[test]
fn a_forwarded_agent_signs_only_with_the_keys_that_are_named() {
    lab::sshd().unwrap();
    wherever_it_can(|| {
        let (keyring, _folder) = keyring(&[("user", ED25519), ("host", P256)]);
        for name in ["user", "host"] {
            let key = format!("{name}.age");
            let line =
                stdout_of(&mut keyring.signer(&["public", &key, "--ssh", "--identity=identity"]));
            std::fs::write(keyring.0.join(format!("{name}.ssh.pub")), line).unwrap();
        }
        let flags = [
            "--key=user.age",
            "--key=host.age",
            "--agent-socket=agent",
            "--agent-socket-mode=666",
            "--log=log",
        ];
        let signer = keyring.serve(&flags);
        let (_sshd, port, user) = listening_sshd(&keyring);
        let (folder, ssh) = (
            keyring.0.display(),
            format!("ssh -F none -p {port} -l {user} -o BatchMode=yes"),
        );
        std::fs::write(
            keyring.0.join("remote"),
            format!(
                "cd {folder}; ssh-add -L | wc -l
                 for key in user host; do ssh-add -T $key.ssh.pub && echo $key; done
                 {ssh} -o UserKnownHostsFile=known_hosts 127.0.0.1 echo onward || true"
            ),
        )
        .unwrap();
        let remote = format!(
            "chmod a+r remote; {ssh} -o UserKnownHostsFile=known_hosts -A 127.0.0.1 sh $PWD/remote"
        );

        assert_eq!(keyring.sh(&remote), "2\n");
        assert_eq!(keyring.sh("grep -c '\"result\":\"forwarded\"' log"), "3\n");
        keyring.sh("ssh-add -T user.ssh.pub host.ssh.pub");
        drop(signer);

        let _signer = keyring.serve(&[&flags[..], &["--forward-key=user"]].concat());
        assert_eq!(keyring.sh(&remote), "2\nuser\nonward\n");
        let mut misspelt = keyring.signer(&["serve", "--identity=identity", "--forward-key=usr"]);
        assert_refused(misspelt.args(flags), 2, &["--forward-key", "usr"]);
    });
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
fn no_later_binding_undoes_a_forwarding_and_a_damaged_one_counts_as_one() {
    const FAILURE: u8 = 5;
    const SUCCESS: u8 = 6;
    wherever_it_can(|| {
        let (keyring, _folder) = keyring(&[("key", ED25519)]);
        let _signer = keyring.serve(&["--key=key.age", "--agent-socket=agent"]);
        let fields = [
            &b"session-bind@openssh.com"[..],
            b"host",
            b"session",
            b"signature",
        ];
        let bind = |end: &[u8]| [&[27], &fields.map(string).concat()[..], end].concat();
        let another_extension = [&[27], &string(b"query")[..]].concat();
        for (requests, can_sign) in [
            (
                vec![(bind(&[0]), SUCCESS), (another_extension, FAILURE)],
                true,
            ),
            (vec![(bind(&[1]), SUCCESS), (bind(&[0]), SUCCESS)], false),
            (vec![(bind(&[0]), SUCCESS), (bind(&[2]), SUCCESS)], false),
            (vec![(bind(&[]), FAILURE)], false),
            (vec![(bind(&[0, 0]), FAILURE)], false),
        ] {
            let stream = UnixStream::connect(keyring.0.join("agent")).unwrap();
            for (request, reply) in &requests {
                assert_eq!(ask(&stream, request), [*reply]);
            }
            // The answer's type and count, the key, and its label.
            let listing = ask(&stream, &[11]);
            let key = &listing[5..listing.len() - string(b"key").len()];
            let reply = ask(&stream, &[&[13], key, &string(b"data"), &[0; 4]].concat());
            assert_eq!(reply != [FAILURE], can_sign, "{requests:?}");
        }
    });
}
