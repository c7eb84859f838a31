//! Copies between a process's streams and the host's connections.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use container_protocol::Size;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{Winsize, tcsetwinsize};

/// The most that a pipe can hold. What follows it, once a process has ended, is another's.
const LEFT_IN_A_PIPE: usize = 1 << 20;

pub fn resize(terminal: impl AsFd, size: Size) {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let _ = tcsetwinsize(terminal, size);
}

pub fn copy_input(mut host: UnixStream, mut input: File) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    loop {
        match host.read(&mut buffer)? {
            0 => return Ok(()),
            len => input.write_all(&buffer[..len])?,
        }
    }
}

/// Copies until `output` ends, or until `process` has ended and what it wrote has been sent.
pub fn copy_output(mut output: File, process: &OwnedFd, mut to: impl Write) -> io::Result<()> {
    let (mut buffer, mut left) = ([0; 16 << 10], LEFT_IN_A_PIPE);
    while left > 0 {
        let mut events =
            [output.as_fd(), process.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut events, None))?;
        let has_ended = !events[1].revents().is_empty();
        // Asked again, since the process may have written and ended between the two looks.
        if has_ended && poll(&mut events[..1], Some(&Timespec::default()))? == 0 {
            break;
        }
        match output.read(&mut buffer) {
            Ok(0) => break,
            Ok(len) => {
                to.write_all(&buffer[..len])?;
                left = left.saturating_sub(if has_ended { len } else { 0 });
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
