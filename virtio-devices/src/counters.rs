//! What a device has done, for metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A handle on one device's totals. They have the names of Firecracker's metrics where it has any.
#[derive(Clone, Debug)]
pub struct Counters(Arc<[(&'static str, AtomicU64)]>);

impl Counters {
    pub(crate) fn new(names: &[&'static str]) -> Self {
        Self(names.iter().map(|&name| (name, 0.into())).collect())
    }

    /// Each name, with its total since the device was made.
    pub fn read(&self) -> Vec<(&'static str, u64)> {
        (self.0.iter().map(|(name, n)| (*name, n.load(Relaxed)))).collect()
    }

    pub(crate) fn add(&self, name: &str, amount: usize) {
        let counter = self.0.iter().find(|(known, _)| *known == name);
        let (_, total) = counter.expect("a device names all of its counters");
        total.fetch_add(amount as u64, Relaxed);
    }
}
