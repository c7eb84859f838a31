//! The terminal on the host. It is raw: the one in the guest does the editing and the signals.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use container_protocol::Size;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::pty::{self, OpenptFlags};
use rustix::stdio::{self, stdin};
use rustix::termios::{self, OptionalActions, Termios, Winsize};

/// Sends a new terminal's master to the engine's `socket`, and returns its other end.
pub(crate) fn hand_over(socket: &Path, size: Size) -> io::Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    make_raw(&slave)?;
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    termios::tcsetwinsize(&slave, size)?;

    let (name, masters) = (pty::ptsname(&master, Vec::new())?, [master.as_fd()]);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&masters));
    let name = [IoSlice::new(name.as_bytes())];
    sendmsg(
        UnixStream::connect(socket)?,
        &name,
        &mut attached,
        SendFlags::empty(),
    )?;
    Ok(slave)
}

/// Starts a session, with `terminal` as its own and as the three streams.
pub(crate) fn start_session(terminal: Option<OwnedFd>) -> io::Result<()> {
    rustix::process::setsid()?;
    if let Some(terminal) = terminal {
        rustix::process::ioctl_tiocsctty(&terminal)?;
        stdio::dup2_stdin(&terminal)?;
        stdio::dup2_stdout(&terminal)?;
        stdio::dup2_stderr(&terminal)?;
    }
    Ok(())
}

/// Returns the earlier settings.
fn make_raw(terminal: impl AsFd) -> io::Result<Termios> {
    let earlier = termios::tcgetattr(&terminal)?;
    let mut raw = earlier.clone();
    raw.make_raw();
    termios::tcsetattr(terminal, OptionalActions::Now, &raw)?;
    Ok(earlier)
}

pub(super) fn size() -> Option<Size> {
    let size = termios::tcgetwinsize(stdin()).ok()?;
    Some(Size {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// Keeps the user's own terminal raw until it is dropped.
pub(crate) struct Raw(Termios);

impl Raw {
    pub(crate) fn if_a_terminal() -> Option<Self> {
        make_raw(stdin()).ok().map(Self)
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
