//! The processes of one program, from its first command to the end of the last.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use memory_backend::{ClearRange, KeyPage, KeyRoot};
use parking_lot::Mutex;
use process::launch::limits;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

use crate::census::{self, Census, Process};
use crate::error::Error;
use crate::links::Links;

/// How often a census is taken unasked, so that that of a lock has few new processes to read.
const REFRESH: Timespec = Timespec {
    tv_sec: 60,
    tv_nsec: 0,
};

/// What a process that is about to become a program tells the server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Application {
    /// Its id.
    pub process: u32,
    /// What the host's status calls it.
    pub name: String,
    /// The size of Clear for every process.
    pub clear_pages: ClearRange,
    /// Where its processes are to keep their roots.
    pub key_root: KeyRoot,
    /// The age recipients who can undo a lock.
    pub lock_to: Vec<String>,
    /// It is locked when this long passes with no ping.
    pub lock_unless_pinged: Option<Duration>,
}

impl Application {
    /// That of the calling process.
    pub fn new(clear_pages: ClearRange) -> Self {
        let process = std::process::id();
        Self {
            process,
            name: String::new(),
            clear_pages,
            key_root: KeyRoot::Memory,
            lock_to: Vec::new(),
            lock_unless_pinged: None,
        }
    }

    /// Whether it has asked for no lock but the host's.
    pub fn has_usual_lock(&self) -> bool {
        self.lock_to.is_empty() && self.lock_unless_pinged.is_none()
    }

    pub(crate) fn keys(&self) -> impl PartialEq {
        (&self.key_root, &self.lock_to, self.lock_unless_pinged)
    }
}

/// What it is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Admission {
    link: OsString,
    tag: u64,
}

impl Admission {
    /// Tags the calling process, and returns its value for [`process::launch::LINK`].
    pub fn accept(self) -> io::Result<OsString> {
        limits::set_tag(self.tag)?;
        Ok(self.link)
    }
}

pub(crate) struct Program {
    pub(crate) links: Arc<Links>,
    tag: u64,
    census: Census,
    /// The latest `cryptvmm exec`, unless the server is ending.
    pub(crate) command: Mutex<Option<Process>>,
    /// Held by a resize, so that two do not undo each other.
    pub(crate) resizing: Mutex<()>,
    /// Held by the one request for advice.
    pub(crate) watching: Mutex<()>,
    /// Held by a wipe, so that the server does not end before it has answered.
    pub(crate) wiping: Mutex<()>,
    /// Where the pagers find a key, and the number of the last one.
    pub(crate) key_page: Mutex<(KeyPage, u64)>,
    /// The links of the pagers that are known to be locked. It is there from before the first process
    /// is locked until the last is unlocked.
    pub(crate) locked: Mutex<Option<HashSet<u64>>>,
    pub(crate) first: Application,
}

impl Program {
    pub(crate) fn new(application: &Application) -> Result<Self, Error> {
        // Also with no recipient, since the host may give it one later.
        let (key_page, file) = KeyPage::new()?;
        let links = Links::start(application.clear_pages, file);
        Ok(Self {
            links: links.map_err(Error::Listen)?,
            tag: limits::new_tag(),
            census: Census::default(),
            command: Mutex::new(Process::with_id(application.process)),
            resizing: Mutex::new(()),
            watching: Mutex::new(()),
            wiping: Mutex::new(()),
            key_page: Mutex::new((key_page, 0)),
            locked: Mutex::default(),
            first: application.clone(),
        })
    }

    pub(crate) fn has_a_lock(&self) -> bool {
        self.locked.lock().is_some()
    }

    pub(crate) fn admission(&self) -> Admission {
        let link = self.links.address.to_text();
        Admission {
            link,
            tag: self.tag,
        }
    }

    pub(crate) fn processes(&self) -> io::Result<Vec<Process>> {
        let command = self.command.lock().clone();
        self.processes_with(command.as_ref())
    }

    /// Those whose pagers can be asked.
    pub(crate) fn linked_processes(&self) -> io::Result<Vec<Process>> {
        let (linked, mut processes) = (self.links.processes(), self.processes()?);
        processes.retain(|process| linked.contains(&process.id));
        Ok(processes)
    }

    fn processes_with(&self, command: Option<&Process>) -> io::Result<Vec<Process>> {
        let mut known = self.links.processes();
        known.extend(
            command
                .filter(|command| command.is_still_there())
                .map(|command| command.id),
        );
        self.census.take(self.tag, &known)
    }

    pub(crate) fn has_wipers(&self) -> io::Result<bool> {
        census::has_wipers(self.tag)
    }

    pub(crate) fn wait_for_the_end(&self) -> io::Result<()> {
        loop {
            let mut command = self.command.lock();
            let mut processes = self.processes_with(command.as_ref())?;
            if processes.is_empty() {
                // The census is not taken in one instant, and a parent may have ended during it.
                processes = self.processes_with(None)?;
            }
            if processes.is_empty() {
                *command = None;
                return Ok(());
            }
            drop(command);
            for process in &processes {
                while !has_ended_within(process, REFRESH)? {
                    drop(self.processes());
                }
            }
        }
    }
}

fn has_ended_within(process: &Process, patience: Timespec) -> io::Result<bool> {
    let id = Pid::from_raw(process.id.cast_signed()).ok_or(io::ErrorKind::InvalidData)?;
    let handle = pidfd_open(id, PidfdFlags::empty());
    if !process.is_still_there() {
        return Ok(true);
    }
    let handle = handle?;
    let wait = || poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&patience));
    Ok(retry_on_intr(wait)? > 0)
}
