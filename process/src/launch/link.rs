//! The messages between a pager and the server behind `--api-sock`, on a `SOCK_SEQPACKET` socket.
//!
//! The pager first sends a [`Greeting`](super::tasks::Greeting), by which the server also learns its process.
//! Then it answers each [`Request`] with a [`Reply`].

use memory_backend::{ResizeError, Stats};

/// Each message is this long.
pub const BYTES: usize = 8 * WORDS;
const WORDS: usize = 15;

/// What a pager is to do before it reports its counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Nothing.
    Status,
    /// Change Clear to so many pages.
    Resize(usize),
    /// Empty Clear.
    Seal,
}

/// From the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// Tells the reply from a late one.
    pub serial: u64,
    /// The order.
    pub order: Order,
}

/// From a pager.
#[derive(Debug, PartialEq, Eq)]
pub struct Reply {
    /// The request's.
    pub serial: u64,
    /// The server checks sizes, so only [`ResizeError::Pinned`] can happen.
    pub result: Result<Stats, ResizeError>,
}

pub(super) fn encode(words: &[u64]) -> [u8; BYTES] {
    std::array::from_fn(|at| {
        words
            .get(at / 8)
            .map_or(0, |word| word.to_ne_bytes()[at % 8])
    })
}

pub(super) fn decode(bytes: &[u8; BYTES]) -> [u64; WORDS] {
    std::array::from_fn(|word| u64::from_ne_bytes(std::array::from_fn(|at| bytes[8 * word + at])))
}

pub(super) fn size(word: u64) -> usize {
    word.try_into().unwrap_or(usize::MAX)
}

impl Request {
    /// As it is sent.
    pub fn to_bytes(self) -> [u8; BYTES] {
        match self.order {
            Order::Status => encode(&[self.serial, 0]),
            Order::Resize(pages) => encode(&[self.serial, 1, pages as u64]),
            Order::Seal => encode(&[self.serial, 2]),
        }
    }

    /// As it was sent.
    pub fn from_bytes(bytes: &[u8; BYTES]) -> Self {
        let [serial, kind, pages, ..] = decode(bytes);
        let order = match kind {
            1 => Order::Resize(size(pages)),
            2 => Order::Seal,
            _ => Order::Status,
        };
        Self { serial, order }
    }
}

fn sizes(stats: &mut Stats) -> [&mut usize; 8] {
    [
        &mut stats.pages,
        &mut stats.resident,
        &mut stats.peak,
        &mut stats.frames,
        &mut stats.crypt,
        &mut stats.warm_keys,
        &mut stats.exposed,
        &mut stats.metadata_bytes,
    ]
}

fn counts(stats: &mut Stats) -> [&mut u64; 5] {
    [
        &mut stats.faults,
        &mut stats.prefetched,
        &mut stats.fault_nanoseconds,
        &mut stats.evictions,
        &mut stats.rekeys,
    ]
}

/// The counters of several processes. Those that Clear bounds are the highest, and the rest sums.
pub fn combine(all: impl IntoIterator<Item = Stats>) -> Stats {
    const BOUNDED: usize = 4;
    let mut total = Stats::default();
    for mut one in all {
        for (nth, (total, one)) in sizes(&mut total)
            .into_iter()
            .zip(sizes(&mut one))
            .enumerate()
        {
            *total = if nth < BOUNDED {
                *one.max(total)
            } else {
                total.saturating_add(*one)
            };
        }
        for (total, one) in counts(&mut total).into_iter().zip(counts(&mut one)) {
            *total = total.saturating_add(*one);
        }
    }
    total
}

impl Reply {
    /// As it is sent.
    pub fn to_bytes(&self) -> [u8; BYTES] {
        let Ok(mut stats) = self.result else {
            return encode(&[self.serial, 0]);
        };
        let sizes = sizes(&mut stats).map(|size| *size as u64);
        let counts = counts(&mut stats).map(|count| *count);
        encode(&[&[self.serial, 1][..], &sizes, &counts].concat())
    }

    /// As it was sent.
    pub fn from_bytes(bytes: &[u8; BYTES]) -> Self {
        let [serial, is_ok, words @ ..] = decode(bytes);
        let (mut stats, mut words) = (Stats::default(), words.into_iter());
        (sizes(&mut stats).into_iter().zip(&mut words)).for_each(|(to, word)| *to = size(word));
        (counts(&mut stats).into_iter().zip(words)).for_each(|(to, word)| *to = word);
        let result = (is_ok == 1).then_some(stats).ok_or(ResizeError::Pinned);
        Self { serial, result }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_the_trip_and_processes_add_up() {
        let mut rng = fastrand::Rng::with_seed(62);
        let mut random = || {
            let mut stats = Stats::default();
            (sizes(&mut stats).into_iter()).for_each(|size| *size = rng.usize(..1 << 40));
            (counts(&mut stats).into_iter()).for_each(|count| *count = rng.u64(..1 << 40));
            stats
        };
        for serial in 0..100 {
            let (one, other) = (random(), random());
            for order in [Order::Status, Order::Resize(one.pages), Order::Seal] {
                let request = Request { serial, order };
                assert_eq!(Request::from_bytes(&request.to_bytes()), request);
            }
            for result in [Ok(one), Err(ResizeError::Pinned)] {
                let reply = Reply { serial, result };
                assert_eq!(Reply::from_bytes(&reply.to_bytes()), reply);
            }
            let total = combine([one, other]);
            assert_eq!(total.peak, one.peak.max(other.peak));
            assert_eq!(total.crypt, one.crypt + other.crypt);
            assert_eq!(total.faults, one.faults + other.faults);
        }
    }
}
