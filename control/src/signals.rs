//! Turns SIGUSR1 into a lock, and the signals that would end the process into a wipe or a stop.

use std::{io, thread};

use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

use crate::input::stop_waiting_for_input;
use crate::lifecycle::Lifecycle;
use crate::sys::is_ignored;

/// The signals that are acted on, blocked. One that comes early waits.
pub struct Signals(SigSet);

/// What a signal other than SIGUSR1 asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// SIGUSR2: a wipe that waits for nothing.
    Wipe,
    /// Any other: the subject may first write out what it would lose.
    Stop,
}

impl Signals {
    /// Call it before any thread starts, so that all inherit the mask.
    pub fn block() -> io::Result<Self> {
        let mut all = SIGINT | SIGTERM | SIGQUIT | SIGUSR1 | SIGUSR2;
        if !is_ignored(SIGHUP) {
            all.add(SIGHUP);
        }
        // Blocked, these become errors of the call that caused them: a disk past the file size
        // limit, or a read of the terminal from the background.
        (all | Signal::SIGXFSZ | Signal::SIGTTIN | Signal::SIGTTOU).thread_block()?;
        Ok(Self(all))
    }

    /// The same for SIGUSR1 and SIGUSR2 alone. It is for a process whose subject is in others, which
    /// get their own signals to stop.
    pub fn block_lock_and_wipe() -> io::Result<Self> {
        (SIGUSR1 | SIGUSR2).thread_block()?;
        Ok(Self(SIGUSR1 | SIGUSR2))
    }

    /// Has a thread lock `life` at each SIGUSR1, and wipe it at any other signal.
    pub fn obey(self, life: &Lifecycle) -> io::Result<()> {
        let (to_lock, to_wipe) = (life.clone(), life.clone());
        // The subject reports how its wipe has come out.
        self.obey_with(move || Some(to_lock.clone()), move |_| drop(to_wipe.wipe()))
    }

    /// The same where there may be nothing to `find` yet, or more to do at the `end`.
    pub fn obey_with(
        self,
        find: impl Fn() -> Option<Lifecycle> + Clone + Send + 'static,
        end: impl Fn(End) + Send + 'static,
    ) -> io::Result<()> {
        let lock = move || {
            let Some(life) = find() else {
                return tracing::error!("SIGUSR1 found nothing to lock");
            };
            if let Err(error) = life.lock() {
                let line = format!("SIGUSR1 did not lock: {error}");
                life.subject().complain(line);
            }
        };
        self.obey_by(lock, end)
    }

    /// The same for what has no life cycle. Each `lock` has a thread of its own, so that a wipe never
    /// waits behind it.
    pub fn obey_by(
        self,
        lock: impl Fn() + Clone + Send + 'static,
        end: impl Fn(End) + Send + 'static,
    ) -> io::Result<()> {
        let obey = move || {
            while let Ok(signal) = self.0.wait() {
                if signal == SIGUSR1 {
                    if let Err(error) = thread::Builder::new()
                        .name("lock".into())
                        .spawn(lock.clone())
                    {
                        tracing::error!("SIGUSR1 did not lock: {error}");
                    }
                    continue;
                }
                // A subject that is being built may be waiting for its identity.
                stop_waiting_for_input();
                end(if signal == SIGUSR2 {
                    End::Wipe
                } else {
                    End::Stop
                });
            }
        };
        let thread = thread::Builder::new().name("signals".into());
        thread.spawn(obey).map(drop)
    }
}
