//! The root in a TPM: Debian's swtpm.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use lab::Swtpm;
use memory_backend::{ActionError, EncryptedMemory, KeyRoot, SetupError};

use crate::{assert_filled, config, eventually, fill, lock, rerun};

fn rooted_in(tpm: &Path) -> Result<EncryptedMemory, SetupError> {
    EncryptedMemory::new(config((128 * 80, 128, 1), |p| {
        p.key_root = KeyRoot::Tpm(tpm.into());
        p.drop_keys_after = Duration::from_millis(500);
    }))
}

#[test]
fn cold_keys_come_from_the_tpm_also_after_a_lock_and_a_rekey() {
    let tpm = Swtpm::start().unwrap();
    // More often than a TPM has room for, unless each root is unloaded.
    for _ in 0..4 {
        let memory = rooted_in(&tpm.socket()).unwrap();
        fill(&memory);
        let stats = memory.stats();
        assert!((1..=64).contains(&stats.warm_keys) && stats.exposed < stats.crypt);
        memory.unlock(&lock(&memory, &[])).unwrap();
        memory.rekey().unwrap();
        assert_filled(&memory);
    }
}

#[test]
fn a_simulator_may_be_on_a_port() {
    let (tpm, port) = (
        Swtpm::start().unwrap(),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let address = format!("localhost:{}", port.local_addr().unwrap().port());
    let mut to_tpm = UnixStream::connect(tpm.socket()).unwrap();
    std::thread::spawn(move || {
        let mut client = port.accept().unwrap().0;
        let (mut from_tpm, mut back) = (to_tpm.try_clone().unwrap(), client.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut from_tpm, &mut back));
        std::io::copy(&mut client, &mut to_tpm)
    });
    let memory = rooted_in(address.as_ref()).unwrap();
    fill(&memory);
    assert_filled(&memory);
}

#[test]
fn a_lock_needs_no_answer_from_the_tpm() {
    let tpm = Swtpm::start().unwrap();
    let memory = rooted_in(&tpm.socket()).unwrap();
    fill(&memory);
    eventually(|| memory.stats().warm_keys == 0);
    drop(tpm);
    lock(&memory, &[]);
    assert_eq!(memory.stats().resident, 0);
}

#[test]
fn a_locked_memory_outlives_a_reset_and_waits_for_a_tpm_that_is_gone() {
    let (first, folder) = (Swtpm::start().unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("tpm");
    std::os::unix::fs::symlink(first.socket(), &path).unwrap();
    let memory = rooted_in(&path).unwrap();
    fill(&memory);
    let key = lock(&memory, &[]);
    first.reset().unwrap();
    memory.unlock(&key).unwrap();
    assert_filled(&memory);

    let key = lock(&memory, &[]);
    drop(first);
    assert_eq!(memory.unlock(&key).err(), Some(ActionError::NoTpm));
    assert!(memory.stats().is_locked);
    let second = Swtpm::start().unwrap();
    std::fs::remove_file(&path).unwrap();
    std::os::unix::fs::symlink(second.socket(), &path).unwrap();
    memory.unlock(&key).unwrap();
    assert_filled(&memory);
}

/// The attacker of a cold boot has all that is in RAM, as this process has, and a TPM that was reset.
#[test]
fn after_a_reset_of_the_tpm_no_cold_section_opens() {
    if let Ok(role) = std::env::var("CHILD") {
        let tpm = Swtpm::start().unwrap();
        let memory = rooted_in(&tpm.socket()).unwrap();
        fill(&memory);
        if role == "reset" {
            tpm.reset().unwrap();
        }
        return assert_filled(&memory);
    }
    assert!(rerun("control").status.success());
    let output = rerun("reset");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    assert!(stderr.contains("error: the TPM no longer gives keys"));
}

#[test]
fn a_tpm_that_cannot_derive_keys_is_refused_at_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tpm");
    let socket = std::os::unix::net::UnixListener::bind(&path).unwrap();
    std::thread::spawn(move || {
        let (mut client, mut command) = (socket.accept().unwrap().0, [0; 512]);
        while client.read(&mut command).unwrap() > 0 {
            let reply: &[u8] = match command[8..10] {
                // TPM2_HMAC gets TPM_RC_COMMAND_CODE, and the others a handle.
                [0x01, 0x55] => &[0x80, 1, 0, 0, 0, 10, 0, 0, 0x01, 0x43],
                _ => &[0x80, 2, 0, 0, 0, 14, 0, 0, 0, 0, 0x80, 0, 0, 0],
            };
            client.write_all(reply).unwrap();
        }
    });
    let message = rooted_in(&path).err().unwrap().to_string();
    assert!(message.contains("TPM2_HMAC"), "{message}");
}

#[test]
fn what_is_not_a_tpm_is_named_and_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (path, problem) in [
        (file.path(), "neither a device nor a socket"),
        ("/no/such/tpm".as_ref(), "No such file"),
        ("/dev/null".as_ref(), "not that of a TPM 2.0"),
        ("/dev/zero".as_ref(), "not that of a TPM 2.0"),
    ] {
        let message = rooted_in(path).err().unwrap().to_string();
        assert!(message.contains(problem), "{message}");
    }
    assert_eq!(file.path().metadata().unwrap().len(), 0);
}
