//! The guest's bytes that a socket has no room for yet.
//!
//! They cannot stay in the ring, where they would hold up all other connections, nor in the heap,
//! which is outside Clear's budget. And a socket's room cannot be promised in bytes, for each small
//! write takes up much more than its size. So they wait in pipes, beside the socket's own buffer.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result, write};
use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, splice};

#[derive(Default)]
pub(super) struct Backlog(VecDeque<Pipe>);

struct Pipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
    len: usize,
}

impl Backlog {
    pub(super) fn len(&self) -> usize {
        self.0.iter().map(|pipe| pipe.len).sum()
    }

    pub(super) fn push(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if let Some(pipe) = self.0.back_mut() {
                match write(&pipe.inlet, bytes) {
                    Err(Errno::AGAIN) if pipe.len > 0 => {}
                    written => {
                        pipe.len += written?;
                        bytes = &bytes[written?..];
                        continue;
                    }
                }
            }
            let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
            let len = 0;
            self.0.push_back(Pipe { outlet, inlet, len });
        }
        Ok(())
    }

    /// Moves bytes to `socket` until it fails, as with `AGAIN`, or none are left.
    pub(super) fn drain(&mut self, socket: &OwnedFd) -> Result<()> {
        while let Some(pipe) = self.0.front_mut() {
            let flags = SpliceFlags::NONBLOCK;
            pipe.len -= splice(&pipe.outlet, None, socket, None, pipe.len, flags)?;
            if pipe.len == 0 {
                self.0.pop_front();
            }
        }
        Ok(())
    }
}
