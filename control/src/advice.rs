//! The bodies of `PUT /clear/advice`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::BodyError;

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
#[non_exhaustive]
pub struct Advice {
    /// The size that Clear had.
    pub pages: usize,
    /// The smallest of the sizes that is nearly as fast as any.
    pub recommended: usize,
    /// The different pages that were used.
    pub pages_seen: usize,
    /// Whether it was still using new pages, so that a longer watch may find that it needs more.
    #[serde(default)]
    pub still_growing: bool,
    /// For how long the workload was watched.
    pub milliseconds: u64,
    /// In rising order.
    pub sizes: Vec<Forecast>,
}

/// What one size of Clear would cost.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Forecast {
    /// The size.
    pub pages: usize,
    /// The rate of faults.
    pub faults_per_second: f64,
    /// The share of the time, from 0 to 1, that paging would take.
    pub time_lost: f64,
}

impl From<memory_backend::Advice> for Advice {
    fn from(advice: memory_backend::Advice) -> Self {
        let forecast = |size: &memory_backend::Forecast| Forecast {
            pages: size.pages,
            faults_per_second: size.faults_per_second,
            time_lost: size.time_lost,
        };
        Self {
            pages: advice.pages,
            recommended: advice.recommended,
            pages_seen: advice.pages_seen,
            still_growing: !advice.is_settled,
            milliseconds: advice.watched.as_millis().try_into().unwrap_or(u64::MAX),
            sizes: advice.sizes.iter().map(forecast).collect(),
        }
    }
}
