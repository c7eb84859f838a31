//! The soak: writers and device I/O race the evictor, with resizes, seals, rekeys and locks. Some
//! rounds are on a `Space`, whose mappings also change.
//!
//! `soak TOTALS LABEL [SECONDS]` runs rounds until the targets are reached or the time is up. Each
//! round adds a line to the file TOTALS, so the soak can be run in pieces.

mod round;
mod space;
mod totals;

use std::error::Error;
use std::sync::mpsc::{RecvTimeoutError::Timeout, channel};
use std::time::{Duration, Instant};

use fastrand::Rng;
use memory_backend::Paging;

use round::{Order, Round};
use totals::{Totals, TotalsFile};

const ROUND: Duration = Duration::from_secs(30);
/// A round that overruns by this much has hung.
const HUNG: Duration = Duration::from_secs(300);
const MOVE_EVICTIONS: u64 = 1_000_000_000;
const MEMFD_EVICTIONS: u64 = 100_000_000;
const SPACE_EVICTIONS: u64 = 100_000_000;
const LONE_FAULTS: u64 = 10_000_000;

/// The kind of round whose target is furthest off, unless all are reached.
fn next_kind(totals: &Totals) -> Option<(Option<Paging>, Order)> {
    let [moving, memfd] = [Paging::Move, Paging::Memfd].map(Some);
    let lone_paging = fastrand::choice([moving, memfd])?;
    let space_order = fastrand::choice([Order::Rising, Order::Random])?;
    let permille = |done: u64, target: u64| done / (target / 1000);
    let kinds = [
        (permille(totals.space, SPACE_EVICTIONS), None, space_order),
        (
            permille(totals.moved, MOVE_EVICTIONS),
            moving,
            Order::Rising,
        ),
        (
            permille(totals.memfd, MEMFD_EVICTIONS),
            memfd,
            Order::Rising,
        ),
        (
            permille(totals.lone_faults, LONE_FAULTS),
            lone_paging,
            Order::Random,
        ),
    ];
    let (done, paging, order) = kinds.into_iter().min_by_key(|(done, ..)| *done)?;
    (done < 1000).then_some((paging, order))
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (path, label, time) = match &arguments[..] {
        [path, label] => (path, label, Duration::MAX),
        [path, label, seconds] => (path, label, Duration::from_secs(seconds.parse()?)),
        _ => return Err("usage: soak TOTALS LABEL [SECONDS]".into()),
    };
    let file = TotalsFile::new(path, label);
    file.end_on_panic();
    let start = Instant::now();
    loop {
        let totals = file.read()?;
        println!(
            "evictions: {} of {MOVE_EVICTIONS} with move, {} of {MEMFD_EVICTIONS} with memfd, \
             {} of {SPACE_EVICTIONS} in a space; lone faults: {} of {LONE_FAULTS}",
            totals.moved, totals.memfd, totals.space, totals.lone_faults
        );
        let left = time.saturating_sub(start.elapsed());
        let Some((paging, order)) = next_kind(&totals).filter(|_| !left.is_zero()) else {
            return Ok(());
        };
        let round = Round {
            paging,
            order,
            seed: fastrand::u64(..),
        };
        let (time, (_alive, ended)) = (ROUND.min(left), channel::<()>());
        std::thread::spawn(move || {
            assert!(ended.recv_timeout(time + HUNG) != Err(Timeout), "it hangs")
        });
        let outcome = match paging {
            Some(_) => round.run(time)?,
            None => space::run(order, Rng::with_seed(round.seed), time).expect("no fatal error"),
        };
        file.add(&round, &outcome)?;
    }
}
