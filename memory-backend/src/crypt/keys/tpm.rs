//! The few TPM 2.0 commands that a root needs (TPM 2.0 Library, part 3), with no TPM library.
//!
//! The memory's key is in the TPM twice, as primary objects of the null hierarchy, which a reset
//! destroys. One is an HMAC key, which derives the sections' keys. The other is sealed data, from which a
//! lock gets the key back. Only one is loaded at a time, since a TPM has room for few. Commands and
//! replies lie on the caller's stack, which must be scrubbed.

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::{forget, replace};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use arrayvec::ArrayVec;
use ring::hmac;

use crate::crypt::key::{KEY_BYTES, Key};

const NO_SESSIONS: u16 = 0x8001;
const SESSIONS: u16 = 0x8002;
const CREATE_PRIMARY: u32 = 0x131;
const STARTUP: u32 = 0x144;
const HMAC: u32 = 0x155;
const UNSEAL: u32 = 0x15E;
const CONTEXT_LOAD: u32 = 0x161;
const CONTEXT_SAVE: u32 = 0x162;
const FLUSH_CONTEXT: u32 = 0x165;
const NULL_HIERARCHY: u32 = 0x4000_0007;
const PASSWORD_SESSION: u32 = 0x4000_0009;
const ALG_HMAC: u16 = 0x05;
const ALG_KEYED_HASH: u16 = 0x08;
const ALG_SHA256: u16 = 0x0B;
const ALG_NULL: u16 = 0x10;
/// A saved copy of the key, such as `/dev/tpmrm0` keeps in RAM, does not load after a TPM *Restart*.
/// That is what a cold boot of a sleeping host is, and it keeps the null hierarchy's seed.
const ST_CLEAR: u32 = 1 << 2;
/// Besides that: fixedTPM, fixedParent, userWithAuth and noDA.
const SEALED_DATA: u32 = ST_CLEAR | 1 << 1 | 1 << 4 | 1 << 6 | 1 << 10;
const SIGN: u32 = 1 << 18;
const HMAC_KEY: u32 = SEALED_DATA | SIGN;
const NOT_STARTED: u32 = 0x100;
const NO_ROOM: u32 = 0x902;
/// Yielded, testing, and retry.
const BUSY: [u32; 3] = [0x908, 0x90A, 0x922];

/// A tag, a size, and a command or response code.
const HEADER: usize = 10;
const MAX_COMMAND: usize = 160;
const MAX_REPLY: usize = 512;
/// The size of the driver's buffer.
const MAX_SAVED: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Tpm {
    pub(super) path: PathBuf,
    link: File,
    is_device: bool,
    /// The handle of the object that is loaded.
    loaded: Option<u32>,
    /// The two objects, encrypted by the TPM for itself. They are of no use after a reset, or without
    /// the authorisation secret.
    saved_key: Vec<u8>,
    saved_data: Vec<u8>,
    #[cfg(feature = "test-hooks")]
    pub(super) masked_key: Vec<u8>,
}

impl Tpm {
    pub(super) fn with_key(path: &Path, auth: &Key<'_>, key: &Key<'_>) -> io::Result<Self> {
        let mut tpm = Self::connect(path)?;
        tpm.store(auth, key).map(|()| tpm)
    }

    fn store(&mut self, auth: &Key<'_>, key: &Key<'_>) -> io::Result<()> {
        #[cfg(feature = "test-hooks")]
        crate::crypt::masked::mask(key.expose()).clone_into(&mut self.masked_key);
        self.create(SEALED_DATA, auth, key)?;
        self.saved_data = self.save()?;
        self.create(HMAC_KEY, auth, key)?;
        self.saved_key = self.save()?;
        // Not every chip has this command, and the first seal is too late to learn that.
        let trial = self.hmac(auth, &[b"trial"]).map_err(|error| {
            io::Error::other(format!("TPM2_HMAC, which derives the keys, fails: {error}"))
        })?;
        // Nor may it be the first unlock that finds other keys.
        let ours = hmac::Key::new(hmac::HMAC_SHA256, key.expose());
        hmac::verify(&ours, b"trial", &trial)
            .map_err(|_| io::Error::other("it does not use the HMAC key that it was given"))
    }

    /// Leaves nothing of the key in the TPM, unless it fails.
    pub(super) fn take_key(&mut self, auth: &Key<'_>) -> io::Result<[u8; KEY_BYTES]> {
        let key = self.load(&self.saved_data.clone()).and_then(|data| {
            let body = Wire::authorised(data, auth.expose());
            key_in(&self.call(SESSIONS, UNSEAL, &body)?)
        });
        if key.is_ok() {
            self.unload();
            self.saved_key.fill(0);
            self.saved_data.fill(0);
        } else {
            self.load(&self.saved_key.clone())?;
        }
        key
    }

    /// Undoes [`Self::take_key`]. The TPM may have been reset since, and a simulator restarted.
    pub(super) fn give_key(&mut self, auth: &Key<'_>, key: &Key<'_>) -> io::Result<()> {
        self.store(auth, key).or_else(|_| {
            self.unload();
            (self.link, self.is_device) = open(&self.path)?;
            self.store(auth, key)
        })
    }

    fn create(&mut self, attributes: u32, auth: &Key<'_>, key: &Key<'_>) -> io::Result<()> {
        self.unload();
        let sensitive = Wire::default().sized(auth.expose()).sized(key.expose());
        let public = Wire::default().short(ALG_KEYED_HASH).short(ALG_SHA256);
        let public = public.long(attributes).sized(&[]);
        let public = match attributes & SIGN {
            0 => public.short(ALG_NULL),
            _ => public.short(ALG_HMAC).short(ALG_SHA256),
        };
        let body = Wire::authorised(NULL_HIERARCHY, &[]).sized(&sensitive.0);
        // No unique value, no outside information, and no PCRs.
        let body = body.sized(&public.sized(&[]).0).sized(&[]).long(0);
        let reply = self.call(SESSIONS, CREATE_PRIMARY, &body)?;
        self.loaded = Some(u32::from_be_bytes(field(&reply, HEADER)?));
        Ok(())
    }

    fn connect(path: &Path) -> io::Result<Self> {
        let (link, is_device) = open(path)?;
        Ok(Self {
            path: path.into(),
            link,
            is_device,
            loaded: None,
            saved_key: Vec::new(),
            saved_data: Vec::new(),
            #[cfg(feature = "test-hooks")]
            masked_key: Vec::new(),
        })
    }

    /// HMAC-SHA256 of `parts`, under the memory's key.
    pub(super) fn hmac(&mut self, auth: &Key<'_>, parts: &[&[u8]]) -> io::Result<[u8; KEY_BYTES]> {
        let key = self.loaded.ok_or(io::ErrorKind::NotConnected)?;
        let message = parts.iter().fold(Wire::default(), |all, p| all.bytes(p));
        let body = Wire::authorised(key, auth.expose()).sized(&message.0);
        key_in(&self.call(SESSIONS, HMAC, &body.short(ALG_SHA256))?)
    }

    fn save(&mut self) -> io::Result<Vec<u8>> {
        let loaded = self.loaded.ok_or(io::ErrorKind::NotConnected)?;
        self.call_at_length(CONTEXT_SAVE, &loaded.to_be_bytes())
    }

    fn load(&mut self, saved: &[u8]) -> io::Result<u32> {
        self.unload();
        let reply = self.call_at_length(CONTEXT_LOAD, saved)?;
        Ok(*self.loaded.insert(u32::from_be_bytes(field(&reply, 0)?)))
    }

    /// A child needs a connection of its own. The parent's descriptor is not here to be closed.
    pub(super) fn connect_after_fork(&mut self) -> io::Result<()> {
        forget(replace(&mut self.link, open(&self.path)?.0));
        self.loaded = None;
        self.load(&self.saved_key.clone()).map(drop)
    }

    /// For long messages that hold no secret. Returns the reply's body.
    fn call_at_length(&mut self, code: u32, body: &[u8]) -> io::Result<Vec<u8>> {
        let size = u32::try_from(HEADER + body.len()).map_err(io::Error::other)?;
        let header = Wire::default().short(NO_SESSIONS).long(size).long(code);
        self.link.write_all(&[&header.0, body].concat())?;
        let reply = read_up_to::<MAX_SAVED>(&mut self.link)?;
        match u32::from_be_bytes(field(&reply, 6)?) {
            0 => Ok(reply[HEADER..].into()),
            status => Err(io::Error::other(format!(
                "it refused command {code:#x} with code {status:#x}"
            ))),
        }
    }

    pub(super) fn unload(&mut self) {
        if let Some(handle) = self.loaded.take() {
            // Closing the kernel's resource manager does the same.
            let _ = self.call(NO_SESSIONS, FLUSH_CONTEXT, &Wire::default().long(handle));
        }
    }

    fn call(&mut self, tag: u16, code: u32, body: &Wire) -> io::Result<ArrayVec<u8, MAX_REPLY>> {
        let size = u32::try_from(HEADER + body.0.len()).map_err(io::Error::other)?;
        let command = (Wire::default().short(tag).long(size).long(code)).bytes(&body.0);
        let mut status = 0;
        for attempt in 0..12 {
            let reply = self.exchange(&command.0)?;
            status = u32::from_be_bytes(field(&reply, 6)?);
            match status {
                0 => return Ok(reply),
                // Firmware starts a real TPM, but nothing starts a simulator.
                NOT_STARTED if code == CREATE_PRIMARY => {
                    self.call(NO_SESSIONS, STARTUP, &Wire::default().short(0))?;
                }
                _ if BUSY.contains(&status) => {
                    std::thread::sleep(Duration::from_millis(1 << attempt));
                }
                _ => break,
            }
        }
        Err(io::Error::other(match status {
            NO_ROOM => "it has no room for another key: restart it, or use /dev/tpmrm0".into(),
            _ => format!("it refused command {code:#x} with code {status:#x}"),
        }))
    }

    fn exchange(&mut self, command: &[u8]) -> io::Result<ArrayVec<u8, MAX_REPLY>> {
        self.link.write_all(command)?;
        let reply = read_reply(&mut self.link);
        if self.is_device {
            // The driver clears only as much of its buffer as the reply took, which leaves the end
            // of the command. It copies this over that, and then refuses it for its absurd size.
            let _ = self.link.write(&[0xFF; MAX_COMMAND]);
        }
        reply
    }
}

impl Drop for Tpm {
    fn drop(&mut self) {
        self.unload();
    }
}

/// Also returns whether it is a device.
fn open(path: &Path) -> io::Result<(File, bool)> {
    if let Some(address) = loopback_address(path)? {
        let socket = TcpStream::connect(address)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        return Ok((OwnedFd::from(socket).into(), false));
    }
    let kind = path.metadata()?.file_type();
    if kind.is_socket() {
        let socket = UnixStream::connect(path)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok((OwnedFd::from(socket).into(), false))
    } else if kind.is_char_device() {
        Ok((File::options().read(true).write(true).open(path)?, true))
    } else {
        Err(io::Error::other("it is neither a device nor a socket"))
    }
}

/// The address that `path` spells, if it is one.
fn loopback_address(path: &Path) -> io::Result<Option<SocketAddr>> {
    let text = path
        .to_string_lossy()
        .replacen("localhost:", "127.0.0.1:", 1);
    match text.parse::<SocketAddr>() {
        Ok(address) if !address.ip().is_loopback() => Err(io::Error::other(
            "keys would cross the network in the clear",
        )),
        address => Ok(address.ok()),
    }
}

fn read_reply(link: &mut impl Read) -> io::Result<ArrayVec<u8, MAX_REPLY>> {
    read_up_to(link)
}

/// A device gives the whole reply to one read, and a socket may give it in parts.
fn read_up_to<const MOST: usize>(link: &mut impl Read) -> io::Result<ArrayVec<u8, MOST>> {
    let (mut reply, mut len) = (ArrayVec::from([0; MOST]), 0);
    loop {
        match link.read(&mut reply[len..]) {
            Ok(0) => return Err(garbled()),
            Ok(count) => len += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(io::Error::other("it does not answer"));
            }
            Err(error) => return Err(error),
        }
        if len >= HEADER {
            let size = u32::from_be_bytes(field(&reply, 2)?) as usize;
            let tag = u16::from_be_bytes(field(&reply, 0)?);
            if ![NO_SESSIONS, SESSIONS].contains(&tag) || !(len..=MOST).contains(&size) {
                return Err(garbled());
            } else if len == size {
                reply.truncate(len);
                return Ok(reply);
            }
        }
    }
}

fn field<const N: usize>(reply: &[u8], offset: usize) -> io::Result<[u8; N]> {
    let bytes = reply.get(offset..).and_then(<[u8]>::first_chunk);
    bytes.copied().ok_or_else(garbled)
}

/// In a reply whose one parameter is a key. That has its size, after the size of all parameters.
fn key_in(reply: &[u8]) -> io::Result<[u8; KEY_BYTES]> {
    match field(reply, HEADER + 4)? {
        [0, 32] => field(reply, HEADER + 6),
        _ => Err(garbled()),
    }
}

fn garbled() -> io::Error {
    io::Error::other("its reply is cut short, or is not that of a TPM 2.0")
}

/// Bytes in the TPM's big-endian encoding.
#[derive(Default)]
struct Wire(ArrayVec<u8, MAX_COMMAND>);

impl Wire {
    /// A handle, and the password that authorises its use.
    fn authorised(handle: u32, password: &[u8]) -> Self {
        let session = Self::default().long(PASSWORD_SESSION).sized(&[]);
        let session = session.bytes(&[0]).sized(password);
        // The area's size has four bytes.
        Self::default().long(handle).short(0).sized(&session.0)
    }

    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes.iter().copied());
        self
    }

    fn short(self, value: u16) -> Self {
        self.bytes(&value.to_be_bytes())
    }

    fn long(self, value: u32) -> Self {
        self.bytes(&value.to_be_bytes())
    }

    fn sized(self, bytes: &[u8]) -> Self {
        let len = u16::try_from(bytes.len()).expect("a command is short");
        self.short(len).bytes(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::scrub::scrubbed;

    /// Sends a command of any length, and returns the response code and the rest of the reply.
    fn send(tpm: &mut Tpm, code: u32, body: &[u8]) -> (u32, Vec<u8>) {
        let size = u32::try_from(HEADER + body.len()).unwrap();
        let header = Wire::default().short(NO_SESSIONS).long(size).long(code);
        tpm.link.write_all(&[&header.0, body].concat()).unwrap();
        let mut header = [0; HEADER];
        tpm.link.read_exact(&mut header).unwrap();
        let [size, status] = [2, 6].map(|at| u32::from_be_bytes(field(&header, at).unwrap()));
        let mut rest = vec![0; size as usize - HEADER];
        tpm.link.read_exact(&mut rest).unwrap();
        (status, rest)
    }

    /// Saves a root as the kernel does, suspends, cuts the TPM's power, and starts it again.
    fn saved_root_loads(attributes: u32, startup: u16) -> bool {
        const SHUTDOWN: u32 = 0x145;
        let simulator = lab::Swtpm::start().unwrap();
        let mut tpm = Tpm::connect(&simulator.socket()).unwrap();
        scrubbed(|stack| tpm.create(attributes, &Key::zeros(stack), &Key::zeros(stack))).unwrap();
        let root = tpm.loaded.take().unwrap();
        let (status, saved) = send(&mut tpm, CONTEXT_SAVE, &root.to_be_bytes());
        assert_eq!(status, 0);
        assert_eq!(send(&mut tpm, SHUTDOWN, &STATE.to_be_bytes()).0, 0);

        simulator.reset().unwrap();
        assert_eq!(send(&mut tpm, STARTUP, &startup.to_be_bytes()).0, 0);
        send(&mut tpm, CONTEXT_LOAD, &saved).0 == 0
    }

    const CLEAR: u16 = 0;
    const STATE: u16 = 1;

    #[test]
    fn the_root_outlives_a_sleep_but_not_a_cold_boot_from_one() {
        assert!(saved_root_loads(HMAC_KEY, STATE));
        assert!(!saved_root_loads(HMAC_KEY, CLEAR));
        let without = HMAC_KEY & !ST_CLEAR;
        assert!(saved_root_loads(without, CLEAR), "the control");
    }

    #[test]
    fn only_a_loopback_address_is_taken() {
        let port = |text: &str| loopback_address(text.as_ref()).map(|a| a.map(|a| a.port()));
        for text in ["localhost:2321", "127.0.0.1:2321", "[::1]:2321"] {
            assert_eq!(port(text).unwrap(), Some(2321));
        }
        assert!(port("192.0.2.1:2321").is_err() && port("/dev/tpm0").unwrap().is_none());
    }

    #[test]
    fn a_reply_is_taken_in_any_pieces_but_only_whole() {
        let mut rng = fastrand::Rng::with_seed(20);
        for _ in 0..5000 {
            let len = rng.u16(10..600);
            let mut sent = [[0x80, 2], [0, 0], len.to_be_bytes()].concat();
            sent.resize_with(len.into(), || rng.u8(..));
            let end = sent.len() - rng.usize(..2) * rng.usize(..sent.len());
            let (front, back) = sent[..end].split_at(rng.usize(..=end));
            match read_reply(&mut front.chain(back)) {
                Ok(reply) => assert_eq!(reply[..], sent),
                Err(_) => assert!(end < sent.len() || sent.len() > MAX_REPLY),
            }
        }
        assert!(read_reply(&mut &b"HTTP/1.1 400 Bad Request\r\n"[..]).is_err());
    }
}
