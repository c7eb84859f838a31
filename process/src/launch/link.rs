//! The messages between a pager and the server behind `--api-sock`, on a `SOCK_SEQPACKET` socket.
//!
//! No key is among them, for the kernel does not wipe a socket's buffers. A key is offered in the
//! key page, and a task has only the number of the offer.

use std::fmt::Display;
use std::time::Duration;

use memory_backend::{ClearRange, Forecast, Seen, Stats};
use serde::{Deserialize, Serialize};

/// No message is longer.
pub const MAX_BYTES: usize = 1024;

/// One packet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message<'text> {
    /// What a pager says first. By it the server also learns the pager's process.
    Greeting {
        /// The [`LinkAddress`](super::LinkAddress)'s.
        password: u64,
        /// Whether it waits for the key page. That comes first, as a descriptor.
        wants_key_page: bool,
    },
    /// From the server, with a serial number that tells its answer from a late one.
    Task(u64, Task),
    /// From a pager, with the serial number of the task.
    Answer(u64, Result<Answer, Failure>),
    /// From a pager, unasked: an error that the user should see.
    Complaint(&'text str),
}

/// What the server wants of a pager.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    /// Report the counters.
    Status,
    /// Change Clear to these sizes, and report the counters.
    Resize(ClearRange),
    /// Empty Clear, and report the counters.
    Seal,
    /// Count the pages of a shared mapping that are in RAM, whoever has touched them.
    CountPresent {
        /// Its start.
        address: usize,
        /// Its bytes.
        len: usize,
    },
    /// Replace every section key.
    Rekey,
    /// Lock, with the key that is offered in the key page under this number.
    Lock(u64),
    /// Seal what a lock had to leave. The answer is [`Answer::IsLocked`] or [`Answer::NeedsAKey`].
    FinishLock,
    /// Do not let the program start before an unlock. It comes with the key page, or not at all.
    Hold,
    /// Unlock in the same way as [`Self::Lock`]. It is done if there is no lock. The key module's
    /// device may come with it.
    Unlock(u64),
    /// Wipe, and end the process.
    Wipe,
    /// Record the pages in use, for at most this long.
    Watch(Duration),
    /// End that, and say what was seen.
    StopWatching,
    /// Replay the record in a Clear of this size.
    Forecast(usize),
    /// Free the record.
    ForgetWatch,
}

/// What has come of a [`Task`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// There is nothing more to say.
    Done,
    /// The counters.
    Stats(Stats),
    /// So many pages are in RAM.
    Present(usize),
    /// The process has no plaintext and no key.
    IsLocked,
    /// It waits for a [`Task::Lock`].
    NeedsAKey,
    /// What a watch has seen.
    Seen(Seen),
    /// What the size would cost.
    Forecast(Forecast),
}

/// Why a pager has not done its [`Task`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// Clear cannot be made so small.
    #[error("the kernel has pinned some of its pages")]
    Pinned,
    /// It cannot take part in a lock.
    #[error("it got no page for the key when it started")]
    NoKeyPage,
    /// The offer has been withdrawn.
    #[error("it came too late for the key")]
    TooLate,
    /// Any other cause, in words for the user.
    #[error("{0}")]
    Other(String),
}

impl Failure {
    /// The `cause`, cut short if it would not fit in a message.
    pub fn other(cause: impl Display) -> Self {
        const MAX_LETTERS: usize = MAX_BYTES / 5;
        Self::Other(cause.to_string().chars().take(MAX_LETTERS).collect())
    }
}

impl<'text> Message<'text> {
    /// As it is sent, unless it is too long. It allocates nothing.
    pub fn encode<'room>(&self, room: &'room mut [u8; MAX_BYTES]) -> Option<&'room [u8]> {
        Some(postcard::to_slice(self, room).ok()?)
    }

    /// As it was sent.
    pub fn decode(bytes: &'text [u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

/// The counters of several processes. Those that Clear bounds are the highest, and the rest sums.
pub fn combine(all: impl IntoIterator<Item = Stats>) -> Stats {
    let mut total = Stats::default();
    macro_rules! fold {
        ($one:ident, $how:ident: $($field:ident),*) => {
            $(total.$field = total.$field.$how($one.$field);)*
        };
    }
    for one in all {
        fold!(one, max: pages, most_pages, resident, peak, frames);
        fold!(one, saturating_add: crypt, warm_keys, exposed, metadata_bytes);
        fold!(one, saturating_add: faults, prefetched, fault_nanoseconds, evictions, rekeys);
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_the_trip_and_a_part_of_one_is_refused() {
        let (address, len) = (1 << 46, 4096);
        let forecast = Answer::Forecast(Forecast::new(128, 5e4, 0.25));
        for message in [
            Message::Task(9, Task::CountPresent { address, len }),
            Message::Task(0, Task::Watch(Duration::from_millis(1500))),
            Message::Answer(9, Ok(Answer::Stats(Stats::default()))),
            Message::Answer(9, Ok(forecast)),
            Message::Answer(u64::MAX, Err(Failure::other("🔑".repeat(MAX_BYTES)))),
            Message::Complaint("an error"),
        ] {
            let mut room = [0; MAX_BYTES];
            let bytes = message.encode(&mut room).unwrap();
            assert!((0..bytes.len()).all(|len| Message::decode(&bytes[..len]).is_none()));
            assert_eq!(Message::decode(bytes), Some(message));
        }
    }

    #[test]
    fn processes_add_up() {
        let total = combine([3, 5].map(|count| {
            let mut stats = Stats::default();
            (stats.peak, stats.crypt, stats.faults) = (count, count, u64::MAX);
            stats
        }));
        assert_eq!((total.peak, total.crypt, total.faults), (5, 8, u64::MAX));
    }
}
