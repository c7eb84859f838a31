//! What the benchmarks share.

pub mod ab;
pub mod bare;
pub mod block;
pub mod chart;
pub mod guest;
mod host;
pub mod hypercrypt;
pub mod ideal;
pub mod journal;
mod report;
mod samples;

pub use host::relaunch_on_kvm;
use memory_backend::{Memory, PAGE_SIZE};
pub use report::{Cell, Table, result_path};
pub use samples::Samples;

/// Writes to a page through the mapping, as a vCPU does.
pub fn touch(memory: &impl Memory, page: usize) {
    assert!(page < memory.size() / PAGE_SIZE);
    #[allow(unsafe_code)]
    // SAFETY: the page lies in the memory, which lends out no references to its bytes.
    unsafe {
        memory.as_ptr().add(page * PAGE_SIZE).write_volatile(1);
    }
}

/// Reads the file of `--trace`. An error names the line.
pub fn parse_trace(text: &str) -> anyhow::Result<Vec<u32>> {
    /// The pages of the largest guest.
    const PAGES: u32 = 1 << 30;
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    let page = |(number, line): (usize, &str)| {
        let page = line.parse().ok().filter(|&page| page < PAGES);
        page.ok_or_else(|| anyhow::anyhow!("line {number} is not a page number"))
    };
    lines
        .filter(|(_, line)| !line.is_empty())
        .map(page)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_is_read_whatever_its_line_ends_and_a_bad_line_is_named() {
        assert_eq!(parse_trace("\u{feff}1\r\n\n22\n3").unwrap(), [1, 22, 3]);
        for bad in ["1\nx\n", "1\n-1\n", "1\n4000000000\n"] {
            assert_eq!(
                parse_trace(bad).unwrap_err().to_string(),
                "line 2 is not a page number"
            );
        }
    }
}
