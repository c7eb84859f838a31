//! Passes ttrpc's messages between containerd and its shim, and replaces the answers to `Stats`.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

use parking_lot::Mutex;

use super::figures;
use crate::store;

/// ttrpc's own limit.
const LONGEST: u32 = 4 << 20;
const REQUEST: u8 = 1;

struct Message {
    stream: [u8; 4],
    kind_and_flags: [u8; 2],
    body: Vec<u8>,
}

impl Message {
    fn read(mut from: &UnixStream) -> io::Result<Self> {
        let (mut len, mut stream, mut kind_and_flags) = ([0; 4], [0; 4], [0; 2]);
        for field in [&mut len[..], &mut stream, &mut kind_and_flags] {
            from.read_exact(field)?;
        }
        let len = Some(u32::from_be_bytes(len)).filter(|&len| len <= LONGEST);
        let mut body = vec![0; len.ok_or(ErrorKind::InvalidData)? as usize];
        from.read_exact(&mut body)?;
        Ok(Self {
            stream,
            kind_and_flags,
            body,
        })
    }

    fn write(&self, mut to: &UnixStream) -> io::Result<()> {
        let len = u32::try_from(self.body.len()).map_err(io::Error::other)?;
        let len = len.to_be_bytes();
        to.write_all(&[&len[..], &self.stream, &self.kind_and_flags, &self.body].concat())
    }
}

pub(super) fn serve(listener: &UnixListener, shim: &Path) {
    thread::scope(|scope| {
        for containerd in listener.incoming().flatten() {
            let pass = move || pass(&containerd, &UnixStream::connect(shim)?);
            let _ = thread::Builder::new().spawn_scoped(scope, pass);
        }
    });
}

/// The shim sees every request, since their numbers must rise. Its answer stands if the guest has none.
fn pass(containerd: &UnixStream, shim: &UnixStream) -> io::Result<()> {
    let (asked, back) = (Mutex::new(HashMap::new()), Mutex::new(containerd));
    let requests = || {
        while let Ok(message) = Message::read(containerd) {
            let id = figures::asked_for(&message.body);
            if let Some(id) = id.filter(|_| message.kind_and_flags[0] == REQUEST) {
                asked.lock().insert(message.stream, id);
            }
            let _ = message.write(shim);
        }
        shim.shutdown(Shutdown::Both)
    };
    let replace = |id: String, mut message: Message| {
        let folder = store::find_running(&id).ok().flatten();
        let folder = folder.filter(|it| it.id == id && !it.is_paused());
        if let Some(usage) = folder.and_then(|it| it.agent().usage().ok()) {
            message.body = figures::answer(&usage);
        }
        message.write(&back.lock())
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, requests)?;
        while let Ok(message) = Message::read(shim) {
            let id = asked.lock().remove(&message.stream);
            let _ = match id {
                None => message.write(&back.lock()),
                Some(id) => thread::Builder::new()
                    .spawn_scoped(scope, || replace(id, message))
                    .map(drop),
            };
        }
        containerd.shutdown(Shutdown::Both)
    })
}
