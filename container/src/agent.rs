//! Reaches the agent in a container's guest.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use container_protocol::{Answer, PORT, Request, receive, send};

use crate::error::{During, Error, Result, printable};

/// The agent, as far as one container goes.
#[derive(Clone)]
pub(crate) struct Agent {
    /// The VM's socket.
    pub(crate) vsock: PathBuf,
    pub(crate) id: String,
}

impl Agent {
    /// Connects, and sends `request`.
    pub(crate) fn ask(&self, request: &Request) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(&self.vsock)?;
        stream.write_all(format!("CONNECT {PORT}\n").as_bytes())?;
        // The device answers with one line, and closes if the guest refuses.
        let mut byte = [0];
        while byte != *b"\n" {
            stream.read_exact(&mut byte)?;
        }
        send(&stream, &(&self.id, request)).map(|()| stream)
    }

    /// The same for one that has only an [`Answer`], which it waits for.
    pub(crate) fn call(&self, request: &Request) -> Result<()> {
        outcome(self.ask(request).and_then(receive))
    }
}

pub(crate) fn outcome(answer: io::Result<Answer<()>>) -> Result<()> {
    let answer = answer.during("reach the agent")?;
    answer.map_err(|reason| Error::Failed(printable(reason)))
}
