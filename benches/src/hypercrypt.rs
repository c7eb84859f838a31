//! The figures of "HyperCrypt: Hypervisor-based Encryption of Kernel and User Space", measured on a
//! Core i7-2600. Its sliding window is our Clear; `None` stands for no encryption.

/// Table I, for 10,000 requests: the window, seconds, replies per second and ms per connection.
pub const TABLE_1: [(Option<usize>, [f64; 3]); 5] = [
    (None, [81.0, 123.4, 8.1]),
    (Some(384), [1641.3, 6.1, 164.1]),
    (Some(512), [1120.8, 8.9, 112.1]),
    (Some(768), [513.5, 19.5, 51.3]),
    (Some(1024), [110.8, 90.2, 11.1]),
];

/// Table II, for 10 runs: the window, and the fewest, most and mean matches of a 16-byte pattern.
pub const TABLE_2: [(Option<usize>, [f64; 3]); 5] = [
    (None, [249_023_439.0; 3]),
    (Some(256), [4465.0, 35_575.0, 14_767.0]),
    (Some(512), [6505.0, 88_615.0, 62_605.0]),
    (Some(768), [87_595.0, 142_675.0, 132_959.5]),
    (Some(1024), [179_140.0, 207_190.0, 200_713.0]),
];

/// nginx's slowdown at each window.
pub fn slowdowns() -> Vec<(usize, f64)> {
    let slowdown =
        |(window, row): (Option<usize>, [f64; 3])| Some((window?, row[0] / TABLE_1[0].1[0]));
    TABLE_1.into_iter().filter_map(slowdown).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_table_gives_the_slowdowns_that_the_papers_text_states() {
        let stated = [20.26, 13.83, 6.34, 1.37];
        for ((_, slowdown), stated) in super::slowdowns().into_iter().zip(stated) {
            assert!((slowdown - stated).abs() < 0.01, "{slowdown}");
        }
    }
}
