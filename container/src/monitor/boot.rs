//! What the VM boots, and what it says until the agent answers.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use cpio::newc;
use images::Image;
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::error::printable;

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/container-agent"));
const KEPT: usize = 900;

/// The guest's initrd with the agent added, in memory, and a path to it while it is open.
pub(super) fn initrd(image: &Image) -> io::Result<(File, PathBuf)> {
    let mut file = File::from(memfd_create("initrd", MemfdFlags::CLOEXEC)?);
    let len = io::copy(&mut File::open(image.initrd())?, &mut file)?;
    // An archive starts at a multiple of four.
    (len..len.next_multiple_of(4)).try_for_each(|_| file.write_all(&[0]))?;
    let len = u32::try_from(AGENT.len()).map_err(io::Error::other)?;
    let mut entry = newc::Builder::new("init")
        .mode(libc::S_IFREG | 0o755)
        .write(file, len);
    entry.write_all(AGENT)?;
    let file = newc::trailer(entry.finish()?)?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok((file, path.into()))
}

/// The start of the guest's console. It is closed before the guest gets anything of the container's.
#[derive(Clone)]
pub(super) struct BootConsole(Arc<Mutex<Option<Vec<u8>>>>);

impl BootConsole {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(Vec::new()))))
    }

    /// Returns what it had.
    pub(super) fn close(&self) -> String {
        let said = self.0.lock().take().unwrap_or_default();
        let said = String::from_utf8_lossy(&said);
        printable(said.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}

impl Write for BootConsole {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(kept) = self.0.lock().as_mut() {
            kept.extend(bytes.iter().take(KEPT - kept.len()));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
