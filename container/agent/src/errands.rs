//! Reads and writes the container's files for the operator. The image needs no tool for it.

use std::fs::File;
use std::io::{self, BufReader, BufWriter};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use container_protocol::{Container, Errand, Pieces, send};
use rustix::thread::move_into_link_name_space;

use crate::covered::Covered;
use crate::error::During;
use crate::places::{self, Places};
use crate::{archive, changes, sys};

const PIECE: usize = 64 << 10;

/// It takes the calling thread into the container, for good. `first` is the container's own process.
pub fn run(errand: &Errand, container: &Container, first: Option<i32>, host: &UnixStream) {
    let mut output = BufWriter::with_capacity(PIECE, Pieces(host));
    // A container that runs has its mounts in place.
    let absent = if first.is_some() {
        Covered::default()
    } else {
        Covered::from_layer(&Places::of(&container.id))
    };
    let done = match errand {
        Errand::Export(path) => enter(container, first)
            .and_then(|()| archive::pack(&Path::new("/").join(path), &absent, &mut output))
            .during("export"),
        Errand::Import(path) => {
            let is_new = first.is_none() && container.volumes.iter().any(|it| it.filling.is_some());
            let (input, folder) = (
                BufReader::with_capacity(PIECE, host),
                Path::new("/").join(path),
            );
            enter(container, first)
                .and_then(|()| archive::unpack(input, (&folder, is_new), &absent))
                .during("import")
        }
        Errand::Diff => {
            let covered = if first.is_some() {
                Covered::by(container)
            } else {
                absent
            };
            changes::list(container, &covered, &mut output).during("list the changes")
        }
    };
    let (pieces, _) = output.into_parts();
    // The host may have stopped listening. If not, it may still be sending what follows an archive.
    let _ = pieces
        .end()
        .and_then(|()| send(host, &done))
        .and_then(|()| io::copy(&mut &*host, &mut io::sink()));
}

/// A VM with no process was started for its one volume, or else for its root.
pub fn enter(container: &Container, first: Option<i32>) -> io::Result<()> {
    sys::unshare(libc::CLONE_FS)?;
    if let Some(first) = first {
        let namespace = File::open(format!("/proc/{first}/ns/mnt"))?;
        return Ok(move_into_link_name_space(namespace.as_fd(), None)?);
    }
    let volume = container
        .volumes
        .first()
        .map(|it| places::volume(container.devices.kept[it.disk]));
    rustix::process::chroot(volume.unwrap_or_else(|| Places::of(&container.id).root()))?;
    Ok(rustix::process::chdir("/")?)
}
