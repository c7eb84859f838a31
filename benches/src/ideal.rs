//! The textbook policies, which see every hit and evict one page at a time. Each returns the faults
//! of a trace in a number of frames.

use std::collections::{BTreeSet, HashMap};

/// Evicts the page that came in first.
pub fn fifo(trace: &[u32], frames: usize) -> usize {
    faults(trace, frames, |now, rank| rank.unwrap_or(now))
}

/// Evicts the page that was used longest ago.
pub fn lru(trace: &[u32], frames: usize) -> usize {
    faults(trace, frames, |now, _| now)
}

/// Evicts the page whose next use is furthest off. No policy does better without prefetching.
pub fn belady(trace: &[u32], frames: usize) -> usize {
    let (mut seen, mut next_use) = (HashMap::new(), vec![0; trace.len()]);
    for (now, page) in trace.iter().enumerate().rev() {
        next_use[now] = seen.insert(page, now).unwrap_or(usize::MAX);
    }
    faults(trace, frames, |now, _| usize::MAX - next_use[now])
}

/// Evicts the page of the lowest rank. `rank` gets the time, and the page's rank if it is resident.
fn faults(trace: &[u32], frames: usize, rank: impl Fn(usize, Option<usize>) -> usize) -> usize {
    let (mut ranks, mut order, mut faults) = (HashMap::new(), BTreeSet::new(), 0);
    for (now, &page) in trace.iter().enumerate() {
        let old = ranks.remove(&page);
        if let Some(old) = old {
            order.remove(&(old, page));
        } else {
            faults += 1;
            if let Some((_, victim)) = (order.len() >= frames).then(|| order.pop_first()).flatten()
            {
                ranks.remove(&victim);
            }
        }
        ranks.insert(page, rank(now, old));
        order.insert((rank(now, old), page));
    }
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beladys_anomaly_comes_out_as_it_is_known() {
        let trace = [1, 2, 3, 4, 1, 2, 5, 1, 2, 3, 4, 5];
        assert_eq!([fifo, lru, belady].map(|f| f(&trace, 3)), [9, 10, 7]);
        assert_eq!([fifo, lru, belady].map(|f| f(&trace, 4)), [10, 8, 6]);
    }
}
