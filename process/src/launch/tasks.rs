//! All that passes over a [`link`](super::link): its orders, and what is not about Clear's size.

use std::time::Duration;

use memory_backend::{Forecast, Seen};

use super::link::{self, BYTES, Order, Reply, Request, decode, encode, size};

/// The most bytes that a pager sends at once.
pub const MAX_NEWS: usize = 1024;
/// How a [`News::Complaint`] starts. No serial number gets so high.
pub const COMPLAINT: &str = "cryptvmm exec: ";

/// An answer to [`Task::FinishLock`]: the process has no plaintext and no key.
pub const IS_LOCKED: usize = 1;
/// The other: it waits for a [`Task::Lock`].
pub const NEEDS_A_KEY: usize = 0;

/// What the server wants of a pager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// It is answered with [`News::Reply`].
    Order(Order),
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
    /// Seal what a lock had to leave. The answer is [`IS_LOCKED`] or [`NEEDS_A_KEY`].
    FinishLock,
    /// Do not let the program start before an unlock. It comes with the key page, or not at all.
    Hold,
    /// Unlock in the same way as [`Self::Lock`]. It is done if there is no lock.
    Unlock(u64),
    /// Wipe, and end the process.
    Wipe,
    /// Record the pages in use, for at most this long.
    Watch(Duration),
    /// End that. The answer is for [`seen_of`].
    StopWatching,
    /// Replay the record in a Clear of this size. The answer is for [`forecast_of`].
    Forecast(usize),
    /// Free the record.
    ForgetWatch,
}

/// The answer to [`Task::StopWatching`].
pub fn count_of_seen(seen: Seen) -> usize {
    seen.pages << 1 | usize::from(seen.is_settled)
}

/// Undoes that.
pub fn seen_of(count: usize) -> Seen {
    let (pages, is_settled) = (count >> 1, count & 1 == 1);
    Seen { pages, is_settled }
}

/// The answer to [`Task::Forecast`]: faults a second above, and millionths of the time below.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
pub fn count_of_forecast(forecast: Forecast) -> usize {
    (forecast.faults_per_second.round() as usize) << 32 | (forecast.time_lost * 1e6) as usize
}

/// The faults a second, and the share of the time that is lost.
pub fn forecast_of(count: usize) -> [f64; 2] {
    [(count >> 32) as f64, (count & 0xFFFF_FFFF) as f64 / 1e6]
}

/// What a pager says first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// The [`LinkAddress`](super::LinkAddress)'s.
    pub password: u64,
    /// Whether it waits for the key page. That comes first, as a descriptor.
    pub wants_key_page: bool,
}

impl Greeting {
    /// As it is sent.
    pub fn to_bytes(self) -> [u8; BYTES] {
        encode(&[self.password, self.wants_key_page.into()])
    }

    /// As it was sent.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let [password, wants_key_page, ..] = decode(bytes.try_into().ok()?);
        Some(Self {
            password,
            wants_key_page: wants_key_page == 1,
        })
    }
}

impl Task {
    /// As it is sent.
    pub fn to_bytes(self, serial: u64) -> [u8; BYTES] {
        match self {
            Self::Order(order) => Request { serial, order }.to_bytes(),
            Self::CountPresent { address, len } => encode(&[serial, 3, address as u64, len as u64]),
            Self::Rekey => encode(&[serial, 4]),
            Self::Lock(offer) => encode(&[serial, 5, offer]),
            Self::Unlock(offer) => encode(&[serial, 6, offer]),
            Self::Wipe => encode(&[serial, 7]),
            Self::Watch(time) => encode(&[serial, 8, time.as_secs(), time.subsec_nanos().into()]),
            Self::StopWatching => encode(&[serial, 9]),
            Self::Forecast(pages) => encode(&[serial, 10, pages as u64]),
            Self::ForgetWatch => encode(&[serial, 11]),
            Self::FinishLock => encode(&[serial, 12]),
            Self::Hold => encode(&[serial, 13]),
        }
    }

    /// As it was sent, with its serial number.
    pub fn from_bytes(bytes: &[u8; BYTES]) -> (u64, Self) {
        let [serial, kind, first, second, ..] = decode(bytes);
        let task = match kind {
            3 => Self::CountPresent {
                address: size(first),
                len: size(second),
            },
            4 => Self::Rekey,
            5 => Self::Lock(first),
            6 => Self::Unlock(first),
            7 => Self::Wipe,
            8 => {
                Self::Watch(Duration::from_secs(first).saturating_add(Duration::from_nanos(second)))
            }
            9 => Self::StopWatching,
            10 => Self::Forecast(size(first)),
            11 => Self::ForgetWatch,
            12 => Self::FinishLock,
            13 => Self::Hold,
            _ => Self::Order(Request::from_bytes(bytes).order),
        };
        (serial, task)
    }
}

/// From a pager.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum News {
    /// The answer to an order.
    Reply(Reply),
    /// The answer to any other task.
    Outcome {
        /// The task's.
        serial: u64,
        /// A count, or why the task was not done.
        result: Result<usize, String>,
    },
    /// An error that the user should see. It is sent as it is, unasked.
    Complaint(String),
}

impl News {
    /// As it is sent.
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Reply(reply) => reply.to_bytes().into(),
            Self::Outcome { serial, result } => match result {
                Ok(count) => encode(&[*serial, 2, *count as u64]).into(),
                Err(cause) => [&encode(&[*serial, 3]), cause.as_bytes()].concat(),
            },
            Self::Complaint(line) => line.as_bytes().into(),
        }
    }

    /// As it was sent.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        if bytes.starts_with(COMPLAINT.as_bytes()) {
            return Some(Self::Complaint(text(bytes)));
        }
        let (words, rest) = bytes.split_first_chunk()?;
        let [serial, kind, count, ..] = decode(words);
        let result = match kind {
            2 => Ok(size(count)),
            3 => Err(text(rest)),
            _ => return Some(Self::Reply(link::Reply::from_bytes(words))),
        };
        Some(Self::Outcome { serial, result })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_and_news_survive_the_trip() {
        let (address, len, serial) = (1 << 46, 4096, 9);
        for task in [
            Task::Order(Order::Resize(200)),
            Task::CountPresent { address, len },
            Task::Rekey,
            Task::Lock(3),
            Task::Unlock(4),
            Task::Wipe,
            Task::Watch(Duration::from_millis(1500)),
            Task::StopWatching,
            Task::Forecast(1280),
            Task::ForgetWatch,
            Task::FinishLock,
            Task::Hold,
        ] {
            assert_eq!(Task::from_bytes(&task.to_bytes(serial)), (serial, task));
        }
        assert_eq!(count_of_seen(seen_of(77)), 77);
        let forecast = count_of_forecast(Forecast::new(128, 5e4, 0.25));
        assert_eq!(forecast_of(forecast), [5e4, 0.25]);
        let outcome = |result| News::Outcome { serial, result };
        let result = Ok(Default::default());
        for news in [
            News::Reply(Reply { serial, result }),
            outcome(Ok(5)),
            outcome(Err("it is not mapped".into())),
            News::Complaint(format!("{COMPLAINT}error")),
        ] {
            assert_eq!(News::from_bytes(&news.to_bytes()), Some(news));
        }
        assert_eq!(News::from_bytes(b"short"), None);
    }
}
