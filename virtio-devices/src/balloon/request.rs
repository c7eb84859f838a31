//! One list of pages, of free ranges or of statistics (5.5.6).

use memory_backend::PAGE_SIZE;

use super::Discard;
use super::backend::Report;
use crate::GuestRam;
use crate::chain::Chain;
use crate::fault::Fault;

/// A tag of two bytes and a value of eight.
const STATISTIC: usize = 10;

/// Discards the pages whose numbers the chain holds. Numbers that are not RAM are skipped.
pub(super) fn inflate(
    ram: &GuestRam,
    memory: &dyn Discard,
    chain: &mut Chain,
) -> Result<(), Fault> {
    while let len @ 4.. = chain.readable.len().min(PAGE_SIZE) {
        let mut numbers = ram.memory().buffer(len)?;
        chain.readable.load(&mut numbers, 0..len)?;
        let mut pages: Vec<usize> = (numbers.as_chunks().0.iter())
            .map(|&number| u64::from(u32::from_le_bytes(number)) * PAGE_SIZE as u64)
            .filter_map(|address| Some(ram.offset(address, PAGE_SIZE)? / PAGE_SIZE))
            .collect();
        // A wiped buffer would name page 0.
        numbers.check()?;
        drop(numbers);
        pages.sort_unstable();
        for run in pages.chunk_by(|page, next| page + 1 == *next) {
            memory.discard(run[0]..run[0] + run.len())?;
        }
    }
    Ok(())
}

/// Discards the whole pages that the chain covers, and returns how many.
pub(super) fn report_free(memory: &dyn Discard, chain: &Chain) -> Result<usize, Fault> {
    let mut count = 0;
    for bytes in chain.readable.ranges().chain(chain.writable.ranges()) {
        let pages = bytes.start.div_ceil(PAGE_SIZE)..bytes.end / PAGE_SIZE;
        if !pages.is_empty() {
            count += pages.len();
            memory.discard(pages)?;
        }
    }
    Ok(count)
}

/// Tags that are not known are skipped.
pub(super) fn statistics(ram: &GuestRam, chain: &mut Chain) -> Result<Report, Fault> {
    let len = chain.readable.len().min(PAGE_SIZE);
    let mut entries = ram.memory().buffer(len)?;
    chain.readable.load(&mut entries, 0..len)?;
    let mut report = Report::default();
    for &[low, high, value @ ..] in entries.as_chunks::<STATISTIC>().0 {
        if let Some(slot) = report.get_mut(usize::from(u16::from_le_bytes([low, high]))) {
            *slot = Some(u64::from_le_bytes(value));
        }
    }
    entries.check()?;
    Ok(report)
}
