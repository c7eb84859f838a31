//! Folders and files of the host as one read-only disk, with nothing copied.
//!
//! One walk gives the metadata of an EROFS file system, whose data blocks stand for the host's
//! files. The guest can only ask for blocks, so it never names a path on the host.

mod erofs;
mod walk;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{fmt, thread};

use parking_lot::Mutex;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{During, Result};
use erofs::{Extent, Layout};
use walk::{Content, HostFile};

/// A read-only disk that holds an EROFS file system.
pub struct ServedDisk {
    layout: Layout,
    opener: Mutex<Opener>,
}

/// The device's thread may not open files, so another does.
struct Opener {
    requests: Sender<Arc<HostFile>>,
    replies: Receiver<io::Result<File>>,
    latest: Option<(Arc<HostFile>, File)>,
}

impl ServedDisk {
    /// A disk whose top folder has each of these names, for the file or folder at that path.
    /// `pinned` are those whose files the host may replace meanwhile; some hundreds stay readable.
    /// Only the files of the `entries` are public.
    pub fn new(entries: &[(&str, &Path)], pinned: &[(&str, &Path)]) -> Result<Self> {
        // A kept layer remembers the image's inodes by this and by their numbers, which may have changed.
        let mut uuid = [0; 16];
        getrandom(&mut uuid, GetRandomFlags::empty()).during("name the image")?;
        let layout =
            erofs::lay_out(walk::walk(entries, pinned)?, uuid).during("lay out the image")?;
        let ((requests, asked), (answer, replies)) = (channel::<Arc<HostFile>>(), channel());
        let open_each = move || asked.iter().try_for_each(|file| answer.send(file.open()));
        let thread = thread::Builder::new().name("opener".into());
        thread.spawn(open_each).during("start a thread")?;
        let latest = None;
        let opener = Mutex::new(Opener {
            requests,
            replies,
            latest,
        });
        Ok(Self { layout, opener })
    }

    fn extents_in(&self, bytes: Range<u64>) -> impl Iterator<Item = &Extent> {
        let extents = &self.layout.extents;
        let first = extents.partition_point(|extent| extent.end() <= bytes.start);
        extents[first..]
            .iter()
            .take_while(move |it| it.start < bytes.end)
    }

    fn read_content(&self, content: &Content, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match content {
            Content::Bytes(bytes) => {
                let start = usize::try_from(offset).map_err(io::Error::other)?;
                buffer.copy_from_slice(&bytes[start..][..buffer.len()]);
                Ok(())
            }
            Content::File(file) => self.opener.lock().open(file)?.read_exact_at(buffer, offset),
        }
    }
}

impl Opener {
    fn open(&mut self, wanted: &Arc<HostFile>) -> io::Result<&File> {
        let latest = match self.latest.take() {
            Some(latest) if Arc::ptr_eq(&latest.0, wanted) => latest,
            _ => {
                self.requests
                    .send(Arc::clone(wanted))
                    .map_err(io::Error::other)?;
                let file = self.replies.recv().map_err(io::Error::other)??;
                (Arc::clone(wanted), file)
            }
        };
        Ok(&self.latest.insert(latest).1)
    }
}

impl vmm::DiskSource for ServedDisk {
    fn size(&self) -> u64 {
        self.layout.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset.checked_add(buffer.len() as u64);
        let end = end
            .filter(|&end| end <= self.size())
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        let in_buffer = |at: u64| usize::try_from(at - offset).map_err(io::Error::other);
        buffer.fill(0);
        for extent in self.extents_in(offset..end) {
            let (from, to) = (extent.start.max(offset), extent.end().min(end));
            let part = &mut buffer[in_buffer(from)?..in_buffer(to)?];
            self.read_content(&extent.content, part, from - extent.start)?;
        }
        Ok(())
    }

    fn is_public(&self, bytes: Range<u64>) -> bool {
        let is_public = |it: &Extent| matches!(&it.content, Content::File(file) if file.is_public);
        self.extents_in(bytes).all(is_public)
    }
}

impl fmt::Debug for ServedDisk {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ServedDisk({} bytes)", self.layout.size)
    }
}
