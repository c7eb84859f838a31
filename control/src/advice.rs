//! The bodies of `PUT /clear/advice`.

use std::time::Duration;

use memory_backend::Forecast;
use serde::{Deserialize, Serialize};

use crate::body::BodyError;

/// The request.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Watch {
    pub(crate) milliseconds: u64,
}

impl Watch {
    const LONGEST: u64 = 600_000;

    pub(crate) fn period(&self) -> Result<Duration, BodyError> {
        match self.milliseconds {
            10..=Self::LONGEST => Ok(Duration::from_millis(self.milliseconds)),
            _ => Err(BodyError::Period),
        }
    }
}

/// What other sizes of Clear would cost the workload that was watched.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    /// The size that Clear had.
    pub pages: usize,
    /// The smallest of the sizes that is nearly as fast as any.
    pub recommended: usize,
    /// The different pages that were used.
    pub pages_seen: usize,
    /// Whether it was still using new pages, so that a longer watch may find that it needs more.
    pub still_growing: bool,
    /// For how long the workload was watched.
    pub milliseconds: u64,
    /// In rising order.
    pub sizes: Vec<Forecast>,
}

impl Advice {
    /// How long to watch next, after a watch of `period`, unless this advice will do.
    pub(crate) fn next_watch(&self, period: Duration, longest: Duration) -> Option<Duration> {
        // In far too small a Clear, work can stay in one phase for a whole watch, and seem settled.
        let thrashes = |size: &Forecast| size.pages == self.pages && size.time_lost > 0.5;
        match self.pages < self.pages_seen / 4 * 3 && self.sizes.iter().any(thrashes) {
            _ if period >= longest => None,
            true => Some(longest),
            false => self.still_growing.then(|| 4 * period),
        }
    }
}

impl From<memory_backend::Advice> for Advice {
    fn from(advice: memory_backend::Advice) -> Self {
        Self {
            pages: advice.pages,
            recommended: advice.recommended,
            pages_seen: advice.pages_seen,
            still_growing: !advice.is_settled,
            milliseconds: advice.watched.as_millis().try_into().unwrap_or(u64::MAX),
            sizes: advice.sizes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_watch_goes_on_for_work_that_grows_or_thrashes() {
        let next = |still_growing, pages_seen, time_lost, seconds| {
            let size = |pages, time_lost| Forecast::new(pages, 1.0, time_lost);
            let advice = Advice {
                pages: 512,
                recommended: 1024,
                pages_seen,
                still_growing,
                milliseconds: 0,
                sizes: vec![size(128, 0.99), size(512, time_lost), size(1024, 0.0)],
            };
            let [period, longest] = [seconds, 160].map(Duration::from_secs);
            advice.next_watch(period, longest).map(|it| it.as_secs())
        };
        assert_eq!(next(false, 900, 0.1, 10), None);
        assert_eq!(next(true, 900, 0.1, 10), Some(40));
        assert_eq!(next(false, 900, 0.9, 10), Some(160));
        assert_eq!(next(false, 550, 0.9, 10), None);
        assert_eq!(next(true, 900, 0.9, 160), None);
    }
}
