//! The server behind the socket of `cryptvmm exec`. It answers for all the processes of a program,
//! and ends after the last.
//!
//! It trusts no process to announce itself. The kernel says which processes there are (`census`)
//! and what they hold (`accounts`), and their pagers are asked over `links`. So a process that has
//! no pager, or whose pager does not answer, is still counted and named.
#![forbid(unsafe_code)]

mod accounts;
mod actions;
mod advice;
mod api;
mod census;
mod error;
mod links;
mod locking;
mod program;
mod smaps;
mod status;
mod wipe;

use std::io;
use std::path::Path;
use std::sync::Arc;

pub use actions::check_size;
use api::{Api, JOIN};
use control::host::{Kind, enrol};
use control::{Client, Lifecycle, LockSettings, Recipients, Server, Signals, Socket};
pub use error::Error;
use program::Program;
pub use program::{Admission, Application};

/// Serves the host's socket, and any `api_sock`, for the process that made the `application` and for all that it starts. Once
/// it listens, it calls `admit`. Call it before any thread starts, since it takes SIGUSR1 and SIGUSR2.
pub fn serve(
    api_sock: Option<&Path>,
    application: &Application,
    admit: impl FnOnce(&Admission) -> io::Result<()>,
) -> Result<(), Error> {
    let signals = Signals::block_lock_and_wipe()?;
    let named = api_sock.map(Socket::bind).transpose()?;
    let sockets = Vec::from_iter(
        named
            .into_iter()
            .chain(enrol(Kind::Program, &application.name)),
    );
    let settings = LockSettings {
        recipients: Recipients::parse_any(&application.lock_to)?,
        ping_period: application.lock_unless_pinged,
        on_lock: None,
    };
    let program = Arc::new(Program::new(application)?);
    let life = Lifecycle::new(program.clone(), settings);
    life.follow_host()?;
    let api = Api {
        program: program.clone(),
        life: life.clone(),
    };
    let _server = Server::serve_all(&sockets, Arc::new(api))?;
    admit(&program.admission())?;
    let _dead_man = life.watch_for_pings()?;
    signals.obey(&life)?;
    let result = program.wait_for_the_end();
    drop(program.wiping.lock());
    sockets.iter().for_each(Socket::unlink);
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
