//! The keyring's process: its two sockets, and the dead man's lock of the host.
//!
//! | Socket | Request | Does |
//! |---|---|---|
//! | Both | `GET /keyring` | Gives the status |
//! | Both | `POST /keyring/unwrap` | Gives the key of a disk or a snapshot |
//! | Root's | `POST /keyring/recipient`, then `PUT /keyring/keys` | Unlocks |
//! | Root's | `DELETE /keyring/keys` | Locks |
//! | Root's | `POST /keyring/keys` | Gives the identities back, for a change of recipients |
//! | Root's | `PUT /keyring/ping`, `PUT /keyring/settings` | Puts off the dead man's lock, or reads its period again |

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use control::host::{Keyring, KeyringError, KeyringStatus, Unwrap, Unwrapped};
use control::{Deadline, Failure, Lifecycle, Reply, Routes, Server, Signals, Socket, read_body};
use memory_backend::host::HostFile;
use parking_lot::Mutex;
use serde_json::json;

use crate::error::{Error, at};
use crate::files::{make_folder, share_with_group};
use crate::handle::{SOCKET, Text};
use crate::store::Store;

/// A timeout does not count the host's sleep, so the deadline is checked this often.
const CHECK: Duration = Duration::from_millis(250);
/// The time between tries at a dead man's lock that has missed something, and that each may take.
const RETRY: Duration = Duration::from_secs(10);
/// An age file's header may be half of this.
const LONGEST_BODY: usize = 1 << 20;

#[derive(Default)]
struct Daemon {
    store: Store,
    dead_man: Mutex<Option<DeadMan>>,
}

struct DeadMan {
    period: Duration,
    deadline: Deadline,
    /// Whether it has locked everything since the deadline.
    has_locked: bool,
}

impl DeadMan {
    fn new(period: Duration) -> Self {
        let (deadline, has_locked) = (Deadline::after(period), false);
        Self {
            period,
            deadline,
            has_locked,
        }
    }
}

struct Api {
    daemon: Arc<Daemon>,
    is_roots: bool,
}

/// Runs the keyring until a signal ends it. It starts locked. Call it before any thread starts.
pub fn serve() -> Result<(), Error> {
    let (signals, daemon) = (Signals::block()?, Arc::<Daemon>::default());
    memory_backend::host::reach_every_thread();
    daemon.read_settings()?;
    make_folder(Path::new(SOCKET))?;
    let listen = |path: &str, is_roots| {
        let (socket, daemon) = (
            Socket::bind_for("the keyring's", path.as_ref())?,
            daemon.clone(),
        );
        let server = Server::serve(&socket, Arc::new(Api { daemon, is_roots }))?;
        Ok::<_, Error>((server, socket))
    };
    // Root's comes last, as the sign that it is ready.
    let _for_disks = listen(Keyring::SOCKET, false)?;
    share_with_group(Keyring::SOCKET.as_ref())
        .and_then(|()| fs::set_permissions(Keyring::SOCKET, PermissionsExt::from_mode(0o660)))
        .map_err(at(Keyring::SOCKET))?;
    let _for_root = listen(SOCKET, true)?;
    let (end, ended) = channel();
    let to_lock = daemon.clone();
    let lock = move || {
        drop(
            to_lock
                .store
                .lock()
                .inspect_err(|it| tracing::error!("SIGUSR1 did not lock: {it}")),
        )
    };
    signals.obey_by(lock, move |_| _ = end.send(()))?;

    let mut wait = CHECK;
    while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
        wait = if daemon.lock_if_overdue() {
            CHECK
        } else {
            RETRY
        };
    }
    daemon.store.lock()
}

impl Daemon {
    fn read_settings(&self) -> Result<(), Error> {
        let parse = |text: String| {
            let period = humantime::parse_duration(text.trim()).ok();
            period.filter(|it| !it.is_zero()).ok_or(Error::Period(text))
        };
        let period = HostFile::read()?
            .lock_unless_pinged
            .map(parse)
            .transpose()?;
        let mut dead_man = self.dead_man.lock();
        if dead_man.as_ref().map(|it| it.period) != period {
            *dead_man = period.map(DeadMan::new);
        }
        Ok(())
    }

    /// Returns false if that has missed something.
    fn lock_if_overdue(&self) -> bool {
        let is_overdue = |it: &&mut DeadMan| it.deadline.left().is_none() && !it.has_locked;
        if self.dead_man.lock().as_mut().filter(is_overdue).is_none() {
            return true;
        }
        let mut is_whole = true;
        crate::everything::lock(RETRY, false, |outcome| match outcome.result {
            Ok(what) => tracing::info!("no ping came. {}: {what}", outcome.name),
            Err(error) => {
                is_whole = false;
                tracing::error!("no ping came, but {} is not locked: {error}", outcome.name);
            }
        });
        // An unlock may have come meanwhile.
        if let Some(dead_man) = self.dead_man.lock().as_mut().filter(is_overdue) {
            dead_man.has_locked = is_whole;
        }
        is_whole
    }

    fn status(&self) -> KeyringStatus {
        let left = |it: &DeadMan| it.deadline.left().unwrap_or_default().as_secs();
        let locks_in_seconds = self.dead_man.lock().as_ref().map(left);
        let memory = self.store.status();
        KeyringStatus {
            memory,
            locks_in_seconds,
        }
    }

    fn unlock(&self, file: &str) -> Result<(), Error> {
        self.store.unlock(file)?;
        (self.dead_man.lock().iter_mut()).for_each(|it| *it = DeadMan::new(it.period));
        Ok(())
    }

    fn ping(&self) -> Result<(), Error> {
        let mut dead_man = self.dead_man.lock();
        let dead_man = dead_man.as_mut().ok_or(Error::NoDeadline)?;
        dead_man.deadline.ping().ok_or(Error::LatePing)?;
        Ok(self.store.status().map(drop).ok_or(KeyringError::Locked)?)
    }
}

impl Routes for Api {
    fn target(&self) -> Result<Lifecycle, Failure> {
        Err("this is the keyring. Use `cryptvmm status`, `lock` and `unlock`.".into())
    }

    fn answer(&self, method: &str, path: &str, body: &[u8]) -> Result<Reply, Failure> {
        let (daemon, given) = (&self.daemon, || read_body(body).map(|it: Text| it.text));
        let (reply, done) = (|text| Reply::Json(json!(Text { text })), |()| Reply::Done);
        Ok(match (method, path, self.is_roots) {
            ("GET", "/keyring", _) => Reply::Json(json!(daemon.status())),
            ("POST", "/keyring/unwrap", _) => {
                let Unwrap { wrapped, recipient } = read_body(body)?;
                let wrapped = daemon.store.unwrap(&wrapped, recipient)?;
                Reply::Json(json!(Unwrapped { wrapped }))
            }
            ("POST", "/keyring/recipient", true) => reply(daemon.store.expect()),
            ("PUT", "/keyring/keys", true) => daemon.unlock(&given()?).map(done)?,
            ("DELETE", "/keyring/keys", true) => daemon.store.lock().map(done)?,
            ("POST", "/keyring/keys", true) => reply(daemon.store.export(given()?)?),
            ("PUT", "/keyring/ping", true) => daemon.ping().map(done)?,
            ("PUT", "/keyring/settings", true) => daemon.read_settings().map(done)?,
            _ => return Err(format!("this socket of the keyring has no {method} {path}").into()),
        })
    }

    fn max_body(&self) -> usize {
        LONGEST_BODY
    }
}
