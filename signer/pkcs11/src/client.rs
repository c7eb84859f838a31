//! Talks to the signer, over a Unix socket or vsock.

use std::ffi::OsString;
use std::io::{self, BufReader, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use crate::wire;

const VARIABLE: &str = "CRYPTVMM_SIGNER";
const FILE: &str = "/etc/cryptvmm-signer";
const TIMEOUT: Duration = Duration::from_secs(30);

/// Kept from the first look, since nginx's workers have no environment.
static ADDRESS: OnceLock<Option<OsString>> = OnceLock::new();
/// Connections that no thread is using, each with the process that made it.
static IDLE: Mutex<Vec<(u32, UnixStream)>> = Mutex::new(Vec::new());

#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn socket(family: i32, kind: i32, protocol: i32) -> i32;
    safe fn getauxval(kind: usize) -> usize;
    fn connect(socket: i32, address: *const [u32; 4], len: u32) -> i32;
}

/// One request, and its reply. Nothing that is asked changes the signer, so it can be asked again.
pub fn ask(kind: u8, body: &[u8]) -> Option<(u8, Vec<u8>)> {
    let (process, idle) = (std::process::id(), || {
        IDLE.lock().unwrap_or_else(PoisonError::into_inner)
    });
    let exchange = |stream: UnixStream| {
        wire::send(&stream, kind, body)?;
        let reply = wire::receive(BufReader::new(&stream))?;
        idle().push((process, stream));
        io::Result::Ok(reply)
    };
    let old = {
        let mut idle = idle();
        // A child of `fork` may have closed its parent's descriptors, and used their numbers again.
        (idle.extract_if(.., |(owner, _)| *owner != process)).for_each(std::mem::forget);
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
    let _ = writeln!(io::stderr(), "cryptvmm-pkcs11: {problem}");
}

fn open() -> io::Result<UnixStream> {
    const AT_SECURE: usize = 23;
    let address = ADDRESS.get_or_init(|| {
        let given = std::env::var_os(VARIABLE).filter(|_| getauxval(AT_SECURE) == 0);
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
            .and_then(vsock),
        None => UnixStream::connect(address),
    };
    let stream =
        stream.map_err(|error| io::Error::other(format!("{}: {error}", address.display())))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

/// To the host. For reads and writes, any stream socket will pass for a Unix one.
#[allow(unsafe_code)]
fn vsock(port: u32) -> io::Result<UnixStream> {
    const AF_VSOCK: u16 = 40;
    const STREAM_AND_CLOEXEC: i32 = 0x8_0001;
    const HOST: u32 = 2;
    let descriptor = socket(AF_VSOCK.into(), STREAM_AND_CLOEXEC, 0);
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and the address is a `sockaddr_vm` of 16 bytes.
    unsafe {
        let stream = UnixStream::from_raw_fd(descriptor);
        match connect(stream.as_raw_fd(), &[AF_VSOCK.into(), port, HOST, 0], 16) {
            0 => Ok(stream),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
