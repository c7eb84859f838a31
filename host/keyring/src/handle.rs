//! Root's side of the keyring: starts it, and gives it orders.

use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use control::host::{KeyringError, is_set_up};
use control::{Client, Identity, Recipients};
use memory_backend::host::KEY_ROOT_VARIABLE;
use rustix::process::{Signal, kill_process};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::error::Error;
use crate::members::server_of;

pub(crate) const SOCKET: &str = "/run/cryptvmm-keyring/control";
const UNIT: &str = "cryptvmm-keyring.service";
const PATIENCE: Duration = Duration::from_secs(60);
const GLANCE: Duration = Duration::from_millis(10);

/// A recipient for one delivery, or the age file of that delivery.
#[derive(Serialize, Deserialize)]
pub(crate) struct Text {
    pub(crate) text: String,
}

fn call(method: &str, path: &str, text: &str, patience: Duration) -> Result<String, KeyringError> {
    let body = serde_json::json!(Text { text: text.into() }).to_string();
    let reply = Client::new(SOCKET).call_within(method, path, &body, Some(patience))?;
    Ok(serde_json::from_str(&reply).map_or_else(|_| String::new(), |reply: Text| reply.text))
}

/// A keyring that is not running has no key.
pub(crate) fn lock(patience: Duration) -> Result<(), Error> {
    match call("DELETE", "/keyring/keys", "", patience) {
        Ok(_) | Err(KeyringError::Locked) => Ok(()),
        Err(other) => Err(other.into()),
    }
}

/// Gives the keyring the identities for storage, and first starts it if nothing has.
pub(crate) fn unlock(identities: &str) -> Result<(), Error> {
    start()?;
    let recipient = call("POST", "/keyring/recipient", "", PATIENCE)?;
    let file = Recipients::of_a_peer(&recipient)?.encrypt(identities.as_bytes())?;
    Ok(call("PUT", "/keyring/keys", &file, PATIENCE).map(drop)?)
}

/// Gets them back.
pub(crate) fn export() -> Result<Zeroizing<String>, Error> {
    let (identity, recipient) = Identity::generate();
    let text = identity.open(&call("POST", "/keyring/keys", &recipient, PATIENCE)?)?;
    Ok(String::from_utf8_lossy(&text).into_owned().into())
}

/// Puts off the dead man's lock of the host. It fails on a host that is locked.
pub fn ping() -> Result<(), Error> {
    is_set_up().then_some(()).ok_or(Error::NotSetUp)?;
    Ok(call("PUT", "/keyring/ping", "", PATIENCE).map(drop)?)
}

/// Has the keyring read the host's file again, and first starts it if nothing has.
pub fn reload() -> Result<(), Error> {
    start()?;
    Ok(call("PUT", "/keyring/settings", "", PATIENCE).map(drop)?)
}

/// Locks the keyring, and ends its process.
pub(crate) fn stop() -> Result<(), Error> {
    lock(PATIENCE)?;
    if has_a_unit() {
        systemctl("stop")?;
    }
    if let Ok(keyring) = server_of(SOCKET.as_ref()) {
        kill_process(keyring.pid, Signal::TERM).map_err(std::io::Error::from)?;
    }
    let start = Instant::now();
    while is_running() && start.elapsed() < PATIENCE {
        thread::sleep(GLANCE);
    }
    Ok(())
}

fn is_running() -> bool {
    server_of(SOCKET.as_ref()).is_ok()
}

fn has_a_unit() -> bool {
    let folders = ["/etc/systemd/system", "/lib/systemd/system"];
    Path::new("/run/systemd/system").exists()
        && folders
            .iter()
            .any(|folder| Path::new(folder).join(UNIT).exists())
}

fn systemctl(verb: &str) -> Result<(), Error> {
    let output = Command::new("systemctl").args([verb, UNIT]).output()?;
    let said = || Error::NotStarted(String::from_utf8_lossy(&output.stderr).trim().into());
    output.status.success().then_some(()).ok_or_else(said)
}

fn start() -> Result<(), Error> {
    if is_running() {
        return Ok(());
    }
    let mut child = match has_a_unit() {
        true => systemctl("start").map(|()| None)?,
        false => {
            let mut keyring = Command::new(std::env::current_exe()?);
            keyring.arg("keyring").env_clear().current_dir("/");
            let chooses_the_root = |name: &str| [KEY_ROOT_VARIABLE, "CRYPTVMM_TPM"].contains(&name);
            keyring
                .envs(std::env::vars_os().filter(|it| it.0.to_str().is_some_and(chooses_the_root)));
            keyring
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::piped());
            Some(keyring.spawn()?)
        }
    };
    let start = Instant::now();
    while !is_running() {
        let ended = child.as_mut();
        if let Some(mut errors) =
            ended.and_then(|it| it.try_wait().ok()?.and_then(|_| it.stderr.take()))
        {
            let mut said = String::new();
            errors.read_to_string(&mut said)?;
            // Another command may have started one first.
            let said = Error::NotStarted(said.trim_start_matches("error: ").trim().into());
            return is_running().then_some(()).ok_or(said);
        } else if start.elapsed() > PATIENCE {
            return Err(Error::NotStarted(format!("see `journalctl -u {UNIT}`")));
        }
        thread::sleep(GLANCE);
    }
    Ok(())
}
