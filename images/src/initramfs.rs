//! Builds an initramfs in memory. It is not compressed: unpacking is slow under emulation.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use cpio::newc;

use crate::error::At;
use crate::{Error, tool};

const FOLDER: u32 = 0o040_000;
const FILE: u32 = 0o100_000;
const LINK: u32 = 0o120_000;
const IN_MEMORY: &str = "writing to memory cannot fail";

/// An archive that is being built.
#[derive(Default)]
pub struct Initramfs {
    archive: Vec<u8>,
    folders: BTreeSet<String>,
}

impl Initramfs {
    /// Adds an empty folder.
    pub fn folder(&mut self, path: &str, permissions: u32) {
        if self.folders.insert(path.into()) {
            self.add(path, FOLDER | permissions, &[]);
        }
    }

    /// Adds a file, and the folders that lead to it.
    pub fn file(&mut self, path: &str, contents: impl AsRef<[u8]>) {
        self.add(path, FILE | 0o644, contents.as_ref());
    }

    /// The same for one that can be run.
    pub fn program(&mut self, path: &str, contents: impl AsRef<[u8]>) {
        self.add(path, FILE | 0o755, contents.as_ref());
    }

    /// The same, with the contents of the file `from`.
    pub fn copy_program(&mut self, path: &str, from: &Path) -> Result<(), Error> {
        fs::read(from)
            .at(from)
            .map(|bytes| self.program(path, bytes))
    }

    /// Adds `busybox` with a link for each of its programs, and the folders to mount on.
    pub fn add_busybox(&mut self, busybox: &Path) -> Result<(), Error> {
        for folder in ["dev", "proc", "sys"] {
            self.folder(folder, 0o755);
        }
        self.copy_program("bin/busybox", busybox)?;
        let applets = tool::text(Command::new(busybox).arg("--list"))?;
        for applet in applets.lines().filter(|applet| *applet != "busybox") {
            self.link(&format!("bin/{applet}"), "busybox");
        }
        Ok(())
    }

    fn link(&mut self, path: &str, target: &str) {
        self.add(path, LINK | 0o777, target.as_bytes());
    }

    fn add(&mut self, path: &str, mode: u32, contents: &[u8]) {
        if let Some((parent, _)) = path.rsplit_once('/') {
            self.folder(parent, 0o755);
        }
        let len = u32::try_from(contents.len()).expect("no file of an image nears 4 GiB");
        let mut entry = newc::Builder::new(path)
            .mode(mode)
            .write(&mut self.archive, len);
        entry.write_all(contents).expect(IN_MEMORY);
        entry.finish().expect(IN_MEMORY);
    }

    /// The archive.
    pub fn finish(self) -> Vec<u8> {
        newc::trailer(self.archive).expect(IN_MEMORY)
    }
}
