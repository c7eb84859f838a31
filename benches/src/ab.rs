//! Reads the report of Apache's `ab`.

/// The seconds for each of `count` requests, all of which must have succeeded.
pub fn seconds_each(report: &str, count: usize) -> f64 {
    let number = |label: &str| -> Option<f64> {
        let rest = report.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next()?.parse().ok()
    };
    let counts = [
        "Complete requests:",
        "Failed requests:",
        "Non-2xx responses:",
    ]
    .map(number);
    assert_eq!(counts, [Some(count as f64), Some(0.0), None], "{report}");
    1.0 / number("Requests per second:").expect("a rate")
}
