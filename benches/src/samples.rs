//! Repeated measurements of one thing.

use std::fmt;

/// Prints as the median, and the range in brackets.
#[derive(Clone, Debug, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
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
        write!(
            formatter,
            "{median:.digits$} ({low:.digits$}-{high:.digits$})"
        )
    }
}
