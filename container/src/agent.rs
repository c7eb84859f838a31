//! Reaches the agent in a container's guest.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use container_protocol::{Answer, LAST_WORDS, PORT, Request, Seen, Usage, receive, send};

use crate::error::{During, Error, Result, printable};

/// For what an engine only wants to show. A guest that is locked never answers.
const PATIENCE: Duration = Duration::from_secs(5);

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
        self.ask_within(request, None)
    }

    fn ask_within(&self, request: &Request, time: Option<Duration>) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(&self.vsock)?;
        stream.set_read_timeout(time)?;
        stream.write_all(format!("CONNECT {PORT}\n").as_bytes())?;
        // The device answers with one line, and closes if the guest refuses.
        let mut byte = [0];
        while byte != *b"\n" {
            stream.read_exact(&mut byte)?;
        }
        send(&stream, &(&self.id, request)).map(|()| stream)
    }

    pub(crate) fn usage(&self) -> Result<Usage> {
        let asked = self.ask_within(&Request::Usage, Some(PATIENCE));
        asked.and_then(receive).during("reach the agent")
    }

    pub(crate) fn look(&self, path: String) -> io::Result<Seen> {
        let asked = self.ask_within(&Request::Look(path), Some(PATIENCE));
        let answer: Result<Seen, i32> = asked.and_then(receive).unwrap_or(Err(libc::EHOSTDOWN));
        answer.map_err(io::Error::from_raw_os_error)
    }

    pub(crate) fn last_words(&self, name: &str) -> io::Result<Vec<u8>> {
        let asked = self.ask_within(&Request::LastWords(name.into()), Some(PATIENCE));
        let mut words: Vec<u8> = asked.and_then(receive)?;
        words.truncate(LAST_WORDS);
        Ok(words)
    }

    /// Sends a `request` that has only an [`Answer`], and waits for that.
    pub(crate) fn call(&self, request: &Request) -> Result<()> {
        outcome(self.ask(request).and_then(receive))
    }
}

pub(crate) fn outcome(answer: io::Result<Answer<()>>) -> Result<()> {
    let answer = answer.during("reach the agent")?;
    answer.map_err(|reason| Error::Failed(printable(reason)))
}
