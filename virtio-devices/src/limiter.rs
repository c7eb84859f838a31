//! Token buckets for bytes and for requests.
//!
//! A request starts when both buckets have a token, and pays when it is done. That may leave a
//! debt, which delays the next. So a request larger than its bucket still passes, and so does a
//! frame whose size nobody knows before it is read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A device that is held back looks again this often, and so notices new limits.
const RECHECK: Duration = Duration::from_millis(100);

/// A rate of `size` tokens in each `refill_time`. If either is zero there is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bucket {
    /// The most tokens that can be saved up. It starts full.
    pub size: u64,
    /// Further tokens, which are spent first and never come back.
    pub one_time_burst: u64,
    /// The time from empty to full.
    pub refill_time: Duration,
}

/// A handle on the limits of one device, or of one direction. By default there are none.
#[derive(Clone, Debug, Default)]
pub struct RateLimiter(Arc<Mutex<Accounts>>);

#[derive(Debug, Default)]
struct Accounts {
    bytes: Option<Account>,
    ops: Option<Account>,
}

impl RateLimiter {
    /// Replaces the bucket whose tokens are bytes.
    pub fn set_bandwidth(&self, bucket: Bucket) {
        self.0.lock().bytes = Account::open(bucket, Instant::now());
    }

    /// Replaces the bucket whose tokens are requests or frames.
    pub fn set_ops(&self, bucket: Bucket) {
        self.0.lock().ops = Account::open(bucket, Instant::now());
    }
}

/// A worker's side of a [`RateLimiter`].
pub(crate) struct Throttle {
    limiter: RateLimiter,
    /// When to ask again, if the last answer was no.
    pub(crate) timeout: Option<Duration>,
}

impl Throttle {
    pub(crate) fn new(limiter: RateLimiter) -> Self {
        Self {
            limiter,
            timeout: None,
        }
    }

    /// Whether the next request may start.
    pub(crate) fn admits(&mut self) -> bool {
        let Accounts { bytes, ops } = &mut *self.limiter.0.lock();
        let accounts = [bytes, ops].into_iter().flatten();
        self.timeout = accounts.filter_map(|a| a.delay(Instant::now())).max();
        self.timeout.is_none()
    }

    pub(crate) fn has_limits(&self) -> bool {
        let accounts = self.limiter.0.lock();
        accounts.bytes.is_some() || accounts.ops.is_some()
    }

    /// Pays for one request.
    pub(crate) fn charge(&self, len: usize) {
        let Accounts { bytes, ops } = &mut *self.limiter.0.lock();
        bytes.iter_mut().for_each(|bytes| bytes.charge(len as u64));
        ops.iter_mut().for_each(|ops| ops.charge(1));
    }
}

#[derive(Debug)]
struct Account {
    size: f64,
    per_second: f64,
    burst: u64,
    balance: f64,
    updated: Instant,
}

impl Account {
    fn open(bucket: Bucket, now: Instant) -> Option<Self> {
        let size = bucket.size as f64;
        (bucket.size > 0 && !bucket.refill_time.is_zero()).then(|| Self {
            size,
            per_second: size / bucket.refill_time.as_secs_f64(),
            burst: bucket.one_time_burst,
            balance: size,
            updated: now,
        })
    }

    /// How long to wait for a token, if there is none.
    fn delay(&mut self, now: Instant) -> Option<Duration> {
        let earned = (now - self.updated).as_secs_f64() * self.per_second;
        (self.balance, self.updated) = (self.size.min(self.balance + earned), now);
        let seconds = (1.0 - self.balance) / self.per_second;
        (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(RECHECK.as_secs_f64())))
    }

    fn charge(&mut self, tokens: u64) {
        let free = tokens.min(self.burst);
        self.burst -= free;
        self.balance -= (tokens - free) as f64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_user_gets_the_burst_the_bucket_and_the_rate_to_within_a_request() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let bucket = Bucket {
                size: rng.u64(2..5000),
                one_time_burst: rng.u64(..20_000),
                refill_time: Duration::from_millis(rng.u64(100..3000)),
            };
            let (largest, start) = (rng.u64(100..10_000), Instant::now());
            let mut account = Account::open(bucket, start).unwrap();
            // Idling saves up no more than a bucketful.
            let start = start + Duration::from_secs(rng.u64(..100));
            let (mut now, mut spent) = (start, 0);
            while now - start < 20 * bucket.refill_time {
                if let Some(delay) = account.delay(now) {
                    now += delay + Duration::from_nanos(1);
                } else {
                    let tokens = rng.u64(1..=largest);
                    account.charge(tokens);
                    spent += tokens;
                }
            }
            let due = bucket.one_time_burst + 21 * bucket.size;
            assert!((due - 1..=due + largest).contains(&spent), "{bucket:?}");
        }
    }

    #[test]
    fn zeros_mean_no_limit_and_extremes_are_harmless() {
        let now = Instant::now();
        let open = |size, refill_time| {
            let bucket = Bucket {
                size,
                one_time_burst: 0,
                refill_time,
            };
            Account::open(bucket, now)
        };
        assert!(open(0, RECHECK).is_none() && open(1, Duration::ZERO).is_none());
        let mut slowest = open(1, Duration::MAX).unwrap();
        slowest.charge(u64::MAX);
        assert_eq!(slowest.delay(now + RECHECK), Some(RECHECK));
        let mut fastest = open(u64::MAX, Duration::from_nanos(1)).unwrap();
        fastest.charge(u64::MAX);
        assert_eq!(fastest.delay(now + RECHECK), None);
    }
}
