//! A folder with the module in it, and a signer in this process that serves there.

use std::os::unix::net::UnixListener;
use std::process::Command;
use std::sync::Arc;

use integration::signer::Keyring;
use integration::{stdout_of, this_test};
use memory_backend::Protection;
use signer::{Error, PrivateKey, Signer};
use tempfile::TempDir;

pub const TOOL: &str = "pkcs11-tool --module ./module.so";
/// Set in a test's child.
pub const CHILD: &str = "SIGNER_TEST_CHILD";

pub fn folder() -> (Keyring, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    signer::install_module(&folder.path().join("module.so")).unwrap();
    (Keyring(folder.path().into()), folder)
}

pub fn read(keyring: &Keyring, name: &str) -> Vec<u8> {
    std::fs::read(keyring.0.join(name)).unwrap()
}

/// The key in what `script` prints. Its passphrase, if it has one, is `é pass`.
pub fn parse(keyring: &Keyring, script: &str) -> Result<PrivateKey, Error> {
    keyring.sh(&format!("({script}) >parsed"));
    PrivateKey::parse(&read(keyring, "parsed"), &|| Ok("é pass".into()))
}

/// Serves on `sock`, with a new key for each name and options of `openssl genpkey`.
pub fn serve(keyring: &Keyring, keys: &[(&str, &str)]) -> Arc<Signer> {
    let signer = Arc::new(Signer::new(&[], Protection::default()).unwrap());
    for (name, options) in keys {
        signer.add(name, new_key(keyring, name, options)).unwrap();
    }
    let listener = UnixListener::bind(keyring.0.join("sock")).unwrap();
    let served = Arc::clone(&signer);
    std::thread::spawn(move || signer::serve(&served, &listener));
    signer
}

/// Also leaves `NAME.pem` and `NAME.pub`.
pub fn new_key(keyring: &Keyring, name: &str, options: &str) -> PrivateKey {
    keyring.make_key(name, options);
    parse(keyring, &format!("cat {name}.pem")).unwrap()
}

/// Runs `body` in a process of its own, in a new [`folder`] whose `sock` the module is told of.
pub fn in_a_child(body: impl FnOnce(Keyring)) {
    if std::env::var_os(CHILD).is_some() {
        return body(Keyring(std::env::current_dir().unwrap()));
    }
    let ((keyring, _folder), test) = (folder(), this_test());
    let mut command = Command::new(&test[0]);
    keyring.enter(&mut command).args(&test[1..]).env(CHILD, "");
    assert!(stdout_of(&mut command).contains("1 passed"));
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T, impl ToString>, words: &str) {
    let message = outcome.err().expect(words).to_string();
    assert!(message.contains(words), "{message}");
}
