//! The server behind `cryptvmm exec --api-sock`. It answers for all the processes of a program,
//! and ends after the last.
//!
//! It trusts no process to announce itself. The kernel says which processes there are (`census`)
//! and what they hold (`accounts`), and their pagers are asked over `links`. So a process that has
//! no pager, or whose pager does not answer, is still counted and named.
#![forbid(unsafe_code)]

mod accounts;
mod actions;
mod advice;
mod census;
mod links;
mod locking;
mod metrics;
mod program;
mod smaps;
mod status;
mod wipe;

use std::io;
use std::path::Path;
use std::sync::Arc;

use control::{Client, Server, Socket, SocketError};
pub use program::{Admission, Application};
use program::{JOIN, Program};

/// Why there is no server.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The API's socket cannot be made.
    #[error(transparent)]
    Socket(#[from] SocketError),
    /// The socket for pagers cannot be made.
    #[error("cannot listen for the program's processes in {}: {cause}", std::env::temp_dir().display())]
    Listen {
        /// The kernel's answer.
        cause: io::Error,
    },
    /// A lock would have nobody to wrap its key to.
    #[error("--lock-to: {0}")]
    Recipients(#[from] control::WrapError),
    /// The server that has the socket would not do as this command asks.
    #[error("the server on this socket has other settings for the root or the lock")]
    OtherSettings,
    /// Some other system call failed.
    #[error("cannot serve the API: {0}")]
    System(#[from] io::Error),
}

/// Serves `api_sock` for the process that made the `application` and for all that it starts. Once
/// it listens, it calls `admit`.
pub fn serve(
    api_sock: &Path,
    application: &Application,
    admit: impl FnOnce(&Admission) -> io::Result<()>,
) -> Result<(), Error> {
    let socket = Socket::bind(api_sock)?;
    let program = Arc::new(Program::new(application)?);
    let _server = Server::serve(&socket, Arc::new(program::Api(program.clone())))?;
    admit(&program.admission())?;
    let watched = program.clone();
    std::thread::Builder::new()
        .name("pings".into())
        .spawn(move || watched.watch_for_pings())?;
    let result = program.wait_for_the_end();
    drop(program.wiping.lock());
    socket.unlink();
    program.links.remove_socket();
    Ok(result?)
}

/// Asks the server at `api_sock` to take one more command, such as one that restarts its daemon. A
/// server agrees only if the commands that it had have ended.
pub fn join(api_sock: &Path, application: &Application) -> Option<Result<Admission, Error>> {
    let body = serde_json::to_string(application).ok()?;
    let reply = Client::new(api_sock).call_within("PUT", JOIN, &body, Some(links::PATIENCE));
    let admission: Option<_> = serde_json::from_str(&reply.ok()?).ok()?;
    Some(admission.ok_or(Error::OtherSettings))
}
