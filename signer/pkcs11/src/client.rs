//! Talks to the signer, over a Unix socket or vsock.

use std::ffi::OsString;
use std::io::{self, BufReader, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use crate::{sys, wire};

const VARIABLE: &str = "CRYPTVMM_SIGNER";
const FILE: &str = "/etc/cryptvmm-signer";
const TIMEOUT_SECONDS: u16 = 30;

/// Kept from the first look, since nginx's workers have no environment.
static ADDRESS: OnceLock<Option<OsString>> = OnceLock::new();
/// Connections that no thread is using, each with the process that made it.
static IDLE: Mutex<Vec<(u32, UnixStream)>> = Mutex::new(Vec::new());

/// One request, and its reply. Nothing that is asked changes the signer, so it can be asked again.
pub fn ask(kind: u8, body: &[u8]) -> Option<(u8, Vec<u8>)> {
    let (process, idle) = (std::process::id(), || {
        IDLE.lock().unwrap_or_else(PoisonError::into_inner)
    });
    let exchange = |stream: UnixStream| {
        wire::send(&stream, kind, body)?;
        sys::wait_for_input(&stream, TIMEOUT_SECONDS)?;
        let reply = wire::receive_up_to(BufReader::new(&stream), wire::LONGEST_REPLY)?;
        idle().push((process, stream));
        io::Result::Ok(reply)
    };
    let old = {
        let mut idle = idle();
        // A child of `fork` may have closed its parent's descriptors, and used their numbers again.
        let inherited = idle.extract_if(.., |(owner, _)| *owner != process);
        inherited.for_each(std::mem::forget);
        idle.pop()
    };
    let reply = match old.map(|(_, stream)| exchange(stream)) {
        Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => Err(error),
        Some(Ok(reply)) => Ok(reply),
        _ => open().and_then(exchange),
    };
    reply
        .inspect_err(|error| report(&format!("no answer from the signer: {error}")))
        .ok()
}

pub fn close_all() {
    let mut idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner);
    idle.retain(|(owner, _)| *owner != std::process::id());
}

/// PKCS#11 has only numbers for errors, so the cause goes to stderr.
pub fn report(problem: &str) {
    let _ = writeln!(
        io::stderr(),
        "cryptvmm-pkcs11: {}",
        crate::text::OneLine(problem)
    );
}

fn open() -> io::Result<UnixStream> {
    let address = ADDRESS.get_or_init(|| {
        let given = std::env::var_os(VARIABLE).filter(|_| !sys::is_privileged());
        given.or_else(|| {
            Some(OsString::from_vec(
                std::fs::read(FILE).ok()?.trim_ascii().into(),
            ))
        })
    });
    let unset = || {
        io::Error::other(format!(
            "put its socket's path, or vsock:PORT, in {VARIABLE} or {FILE}"
        ))
    };
    let address = address.as_ref().ok_or_else(unset)?;
    let stream = match address.as_bytes().strip_prefix(b"vsock:") {
        Some(port) => String::from_utf8_lossy(port)
            .parse()
            .map_err(io::Error::other)
            .and_then(sys::connect_vsock),
        None => UnixStream::connect(address),
    };
    let stream =
        stream.map_err(|error| io::Error::other(format!("{}: {error}", address.display())))?;
    let timeout = Some(Duration::from_secs(TIMEOUT_SECONDS.into()));
    stream.set_read_timeout(timeout)?;
    stream.set_write_timeout(timeout)?;
    Ok(stream)
}
