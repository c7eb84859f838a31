//! A TPM that can be made to stop answering.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, channel};

/// Passes commands from `socket` on to `tpm`. Once it `is_deaf`, it hands over the connection on
/// which the next one came.
pub fn relay_to_tpm(
    socket: &Path,
    tpm: &lab::Swtpm,
    is_deaf: Arc<AtomicBool>,
) -> Receiver<UnixStream> {
    let listener = UnixListener::bind(socket).expect("a socket");
    let mut tpm = UnixStream::connect(tpm.socket()).expect("the simulator");
    let (sender, unanswered) = channel();
    std::thread::spawn(move || -> std::io::Result<()> {
        let (mut client, mut bytes) = (listener.accept()?.0, [0; 4096]);
        loop {
            let len = client.read(&mut bytes)?;
            if len == 0 || is_deaf.load(SeqCst) {
                return sender.send(client).map_err(std::io::Error::other);
            }
            tpm.write_all(&bytes[..len])?;
            let len = tpm.read(&mut bytes)?;
            client.write_all(&bytes[..len])?;
        }
    });
    unanswered
}
