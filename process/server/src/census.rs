//! Finds a program's processes in `/proc`.
//!
//! A daemon leaves its parent, and any process can drop its environment. So the first process gets a
//! *tag* that all inherit: a random value of `RLIMIT_LOCKS`, which Linux has not enforced since 2.4.
//! A process that resets its limits is still found through its parent.

use std::collections::{HashMap, HashSet};
use std::fmt::{self, Display};
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use control::text::OneLine;
use parking_lot::Mutex;
use process::launch::{PAGER_NAME, WIPER_NAME};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// A process, or one of its threads.
#[derive(Clone, Debug)]
pub(crate) struct Process {
    pub(crate) id: u32,
    pub(crate) command: String,
    state: char,
    parent: u32,
    threads: u64,
    /// Tells it from a later one with the same id.
    started: u64,
    /// The bytes of its address space.
    size: u64,
}

impl Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "process {} ({})",
            self.id,
            OneLine(&self.command)
        )
    }
}

/// Names and paths in `/proc` are any bytes.
pub(crate) fn read(path: impl AsRef<Path>) -> io::Result<String> {
    fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

fn numbered(folder: impl AsRef<Path>) -> io::Result<impl Iterator<Item = PathBuf>> {
    let entries = fs::read_dir(folder)?.flatten();
    let is_a_number = |name: &[u8]| name.iter().all(u8::is_ascii_digit);
    Ok(entries
        .filter(move |e| is_a_number(e.file_name().as_encoded_bytes()))
        .map(|e| e.path()))
}

impl Process {
    pub(crate) fn with_id(id: u32) -> Option<Self> {
        Self::at(format!("/proc/{id}").as_ref()).filter(Self::lives)
    }

    fn at(folder: &Path) -> Option<Self> {
        Self::parse(&read(folder.join("stat")).ok()?)
    }

    fn parse(stat: &str) -> Option<Self> {
        let (id, rest) = stat.split_once(" (")?;
        let (command, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        Some(Self {
            id: id.parse().ok()?,
            command: command.into(),
            state: fields.first()?.chars().next()?,
            parent: fields.get(1)?.parse().ok()?,
            threads: fields.get(17)?.parse().ok()?,
            started: fields.get(19)?.parse().ok()?,
            size: fields.get(20)?.parse().ok()?,
        })
    }

    /// Its first thread may have ended before the others.
    fn lives(&self) -> bool {
        !self.has_ended() || self.threads > 1
    }

    fn has_ended(&self) -> bool {
        matches!(self.state, 'Z' | 'X')
    }

    pub(crate) fn is_still_there(&self) -> bool {
        Self::with_id(self.id).is_some_and(|now| now.started == self.started)
    }

    /// Whether it runs in the memory of a parent that has a pager, as after `vfork` and during
    /// `posix_spawn`. What is done to that parent is then done to it.
    ///
    /// The two have one size, which anybody may read. A child of `fork` is smaller from the start,
    /// since it inherits neither the frames nor the keys.
    pub(crate) fn borrows_memory(&self) -> bool {
        let alone = Self::with_id(self.id).filter(|now| now.threads == 1 && now.size > 0);
        alone.is_some_and(|now| {
            Self::with_id(now.parent).is_some_and(|parent| {
                let lends = |thread: &Self| thread.is_a_pager() && thread.size == now.size;
                parent.threads().iter().any(lends)
                    || (parent.size == now.size && parent.borrows_memory())
            })
        })
    }

    /// Returns whether it was there to be killed.
    pub(crate) fn kill(&self) -> bool {
        let handle =
            Pid::from_raw(self.id.cast_signed()).map(|id| pidfd_open(id, PidfdFlags::empty()));
        let handle = handle
            .and_then(Result::ok)
            .filter(|_| self.is_still_there());
        handle
            .map(|handle| pidfd_send_signal(handle, Signal::KILL))
            .is_some()
    }

    /// By a signal or by a debugger.
    pub(crate) fn is_stopped(&self) -> bool {
        matches!(self.state, 'T' | 't')
    }

    pub(crate) fn is_busy(&self) -> bool {
        matches!(self.state, 'R' | 'D')
    }

    pub(crate) fn is_a_pager(&self) -> bool {
        self.command.as_bytes() == PAGER_NAME.to_bytes()
    }

    pub(crate) fn threads(&self) -> Vec<Self> {
        let folders = numbered(format!("/proc/{}/task", self.id))
            .into_iter()
            .flatten();
        folders
            .filter_map(|folder| Self::at(&folder))
            .filter(|thread| !thread.has_ended())
            .collect()
    }

    /// The folder in `/proc` of a thread of the program's that still has its memory.
    pub(crate) fn folder(&self) -> PathBuf {
        let others = if self.has_ended() {
            self.threads()
        } else {
            Vec::new()
        };
        let thread = others.iter().find(|thread| !thread.is_a_pager());
        format!("/proc/{}", thread.unwrap_or(self).id).into()
    }

    /// A wiper shares its program's memory. It has the name of a pager until it takes its own.
    fn is_ours(&self) -> bool {
        self.id == std::process::id()
            || self.is_a_pager()
            || self.command.as_bytes() == WIPER_NAME.to_bytes()
    }

    fn has_tag(&self, tag: u64) -> bool {
        let limits = read(format!("/proc/{}/limits", self.id)).unwrap_or_default();
        let soft = limits
            .lines()
            .find_map(|line| line.strip_prefix("Max file locks"));
        soft.and_then(|rest| rest.split_whitespace().next()?.parse().ok()) == Some(tag)
    }
}

/// Whether any wiper with the `tag` has not finished.
pub(crate) fn has_wipers(tag: u64) -> io::Result<bool> {
    let mut all = numbered("/proc")?.filter_map(|folder| Process::at(&folder));
    Ok(all.any(|process| process.lives() && process.is_ours() && process.has_tag(tag)))
}

/// Takes the census of one program. Most processes of a host are not the program's, and never will
/// be, so each of those is read only once.
#[derive(Default)]
pub(crate) struct Census {
    /// By id, and by the inode of its folder, which a later process with that id does not share.
    outsiders: Mutex<HashSet<(u32, u64)>>,
}

impl Census {
    /// The processes that have the `tag` or are `known`, and their descendants, by rising id.
    pub(crate) fn take(&self, tag: u64, known: &HashSet<u32>) -> io::Result<Vec<Process>> {
        let earlier = self.outsiders.lock().clone();
        let (mut outsiders, mut members) = (HashSet::with_capacity(earlier.len()), Vec::new());
        let mut children = HashMap::<_, Vec<_>>::new();
        for entry in fs::read_dir("/proc")?.flatten() {
            let Some(id) = entry.file_name().to_str().and_then(|it| it.parse().ok()) else {
                continue;
            };
            if earlier.contains(&(id, entry.ino())) && !known.contains(&id) {
                outsiders.insert((id, entry.ino()));
                continue;
            }
            match Process::with_id(id) {
                // A wiper may have a pager's name for a moment, but keeps its own.
                Some(process)
                    if process.command.as_bytes() == WIPER_NAME.to_bytes()
                        && process.threads == 1 =>
                {
                    outsiders.insert((id, entry.ino()));
                }
                Some(process) if process.is_ours() => {}
                Some(process) if known.contains(&id) || process.has_tag(tag) => {
                    members.push(process)
                }
                Some(process) => children
                    .entry(process.parent)
                    .or_default()
                    .push((process, entry.ino())),
                None => {}
            }
        }
        let mut next = 0;
        while let Some(parent) = members.get(next) {
            let below = children.remove(&parent.id).into_iter().flatten();
            members.extend(below.map(|(process, _)| process));
            next += 1;
        }
        outsiders.extend(
            children
                .into_values()
                .flatten()
                .map(|(it, inode)| (it.id, inode)),
        );
        *self.outsiders.lock() = outsiders;
        members.sort_by_key(|process| process.id);
        Ok(members)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_look_like_the_fields_after_it_and_stays_text() {
        let own = read("/proc/self/stat").unwrap();
        let (_, fields) = own.rsplit_once(") ").unwrap();
        let process = Process::parse(&format!("7 (a) Z 1 (\n\x1b) {fields}")).unwrap();
        assert_eq!(process.parent, std::os::unix::process::parent_id());
        assert_eq!(process.to_string(), r"process 7 (a) Z 1 (\n\u001b)");
    }
}
