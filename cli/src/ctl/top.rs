//! `cryptvmm ctl top`: a line each second, until it is interrupted or the VM ends.

use std::io::{self, Write};
use std::num::NonZero;
use std::time::{Duration, Instant};

use anyhow::Result;
use control::{ClearStatus, Client, Report};

const PERIOD: Duration = Duration::from_secs(1);
const LINES_PER_HEADING: usize = 20;
const HEADING: &str = "    Clear  Resident      Crypt  Faults/s  Prefetched/s  Prefetch hits/s  Latency, µs     Public";

pub fn run(client: &Client, lines: Option<NonZero<usize>>) -> Result<()> {
    let (mut before, mut since) = (client.status()?, Instant::now());
    for line in 0..lines.map_or(usize::MAX, NonZero::get) {
        std::thread::sleep(PERIOD);
        let Report { mut clear, program } = client.report()?;
        clear.resident = program.map_or(clear.resident, |all| all.resident_total);
        let now = clear;
        let mut text = row(&before, &now, since.elapsed());
        (before, since) = (now, Instant::now());
        if line % LINES_PER_HEADING == 0 {
            text = format!("{HEADING}\n{text}");
        }
        match writeln!(io::stdout(), "{text}") {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            result => result?,
        }
    }
    Ok(())
}

fn row(before: &ClearStatus, now: &ClearStatus, elapsed: Duration) -> String {
    // Another VM may have taken over the socket.
    let change =
        |counter: fn(&ClearStatus) -> u64| counter(now).saturating_sub(counter(before)) as f64;
    let rate = |counter| change(counter) / elapsed.as_secs_f64();
    let latency = match change(|s| s.faults) {
        _ if now.locked => "locked".into(),
        0.0 => "-".into(),
        faults => format!("{:.1}", change(|s| s.fault_nanoseconds) / faults / 1e3),
    };
    format!(
        "{:>9} {:>9} {:>10} {:>9.0} {:>13.0} {:>16.0} {latency:>12} {:>10}",
        now.pages,
        now.resident,
        now.crypt,
        rate(|s| s.faults),
        rate(|s| s.prefetched),
        rate(|s| s.prefetch_hits),
        now.public,
    )
}
