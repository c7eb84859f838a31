//! Debian's `ssh` and `sshd`, joined by a pipe, with their keys in a keyring's `agent`.

use super::{Keyring, as_another_user};

/// An sshd that each login starts afresh.
pub struct Sshd<'k>(&'k Keyring);

impl<'k> Sshd<'k> {
    /// Puts it into the keyring's folder as `sshd/`, with a script `log-in`.
    pub fn new(keyring: &'k Keyring) -> Self {
        let programs = lab::sshd().expect("sshd");
        let script = r#"
            cp "$1" authorized_keys; chmod a+r authorized_keys
            { echo "HostKey $PWD/$1"; echo "HostKeyAgent $SSH_AUTH_SOCK"; echo "$2"
              echo "AuthorizedKeysFile $PWD/authorized_keys"; echo StrictModes no
              test ! -e sshd/sshd-session || echo "SshdSessionPath $PWD/sshd/sshd-session"
              test ! -e sshd/sshd-auth || echo "SshdAuthPath $PWD/sshd/sshd-auth"
            } >sshd_config
            echo "host $(cat "$1")" >known_hosts
            LD_LIBRARY_PATH=$PWD/sshd ssh -v -F none -o BatchMode=yes -o IdentitiesOnly=yes -i "$1" \
                -o UserKnownHostsFile=known_hosts -o UpdateHostKeys=no \
                -o "ProxyCommand $PWD/sshd/sshd -i -e -f sshd_config" host true 2>&1
        "#;
        std::fs::write(keyring.0.join("log-in"), script).expect("a temporary file");
        keyring.sh(&format!("cp -r '{}' sshd", programs.display()));
        Self(keyring)
    }

    /// Whether a login succeeds in which `public` is the host's key and the user's. `settings` are
    /// more lines for `sshd_config`.
    pub fn log_in(&self, public: &str, settings: &str) -> bool {
        // For root, sshd needs a user and a folder that only its installation makes.
        let output = self.0.sh(&format!(
            "chmod -R a+rwX .; chmod 644 *.pub; SHELL=/bin/sh {} sh log-in {public} '{settings}' || true",
            as_another_user()
        ));
        println!("{output}");
        output.contains("Authenticated to host")
    }
}
