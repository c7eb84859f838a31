//! Repeated measurements of one thing.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Prints as the median, and the range in brackets. In JSON it is all the values, in rising order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Samples(Vec<f64>);

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut samples = Self::default();
        values.into_iter().for_each(|value| samples.push(value));
        samples
    }
}

impl Samples {
    /// Each `round` measures a baseline and then its rival. Returns both, and their ratio.
    pub fn paired(rounds: usize, mut round: impl FnMut() -> (f64, f64)) -> [Self; 3] {
        let pairs: Vec<_> = (0..rounds).map(|_| round()).collect();
        let each = |part: fn((f64, f64)) -> f64| pairs.iter().copied().map(part).collect();
        [each(|p| p.0), each(|p| p.1), each(|p| p.1 / p.0)]
    }

    /// Each measurement, changed by `change`.
    pub fn map(&self, change: impl Fn(f64) -> f64) -> Self {
        self.0.iter().map(|&value| change(value)).collect()
    }

    /// Adds one measurement.
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
        self.0.sort_by(f64::total_cmp);
    }

    /// The middle measurement.
    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (median, low, high) = (self.median(), self.0[0], self.0[self.0.len() - 1]);
        let digits = formatter.precision().unwrap_or(2);
        if self.0.len() == 1 {
            return write!(formatter, "{median:.digits$}");
        }
        write!(
            formatter,
            "{median:.digits$} ({low:.digits$}-{high:.digits$})"
        )
    }
}
