//! HyperCrypt's Tables I and II, measured with cryptvmm and printed beside the paper's.
//!
//! Each round is added to a CSV file as it ends, and a later run does only the rounds that the file
//! lacks. The argument `full` takes the paper's counts, which need days in the lab.

use std::io::{Read, Write, stderr};
use std::process::Stdio;
use std::time::Duration;

use anyhow::anyhow;
use benches::guest::{self, Ram, Trial, Work};
use benches::hypercrypt::{TABLE_1, TABLE_2};
use benches::journal::{Entry, Journal};
use benches::result_path;
use images::PatternGuest;
use integration::{cryptvmm, lab_for, role};

const NGINX: &str = "I";
const PATTERN: &str = "II";

struct Mode {
    file: &'static str,
    /// At least this many at each size, in at least three rounds.
    requests: usize,
    runs: usize,
    guest_mib: usize,
}

const QUICK: Mode = Mode {
    file: "reproduce.csv",
    requests: 0,
    runs: 3,
    guest_mib: 64,
};
const FULL: Mode = Mode {
    file: "reproduce-full.csv",
    requests: 10_000,
    runs: 10,
    guest_mib: 3072,
};

fn main() -> anyhow::Result<()> {
    guest::serve_if_relaunched();
    if let Some(flags) = role() {
        return fill_and_image(&flags).map_err(|error| anyhow!("{error}"));
    }
    let words: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    let mode = match words.concat().as_str() {
        "" => QUICK,
        "full" => FULL,
        other => anyhow::bail!("{other} is no mode: the only one is `full`"),
    };
    let path = result_path(mode.file);
    let mut journal = Journal::open(&path).map_err(|e| anyhow!("{}: {e}", path.display()))?;
    eprintln!(
        "Rounds are kept in {}. Delete it to start again.",
        path.display()
    );
    measure_nginx(&mode, &mut journal);
    measure_patterns(&mode, &mut journal);
    print_tables(&mode, &journal);
    Ok(())
}

fn measure_nginx(mode: &Mode, journal: &mut Journal) {
    let missing = |window: Option<usize>| {
        let trial = Trial::new(Work::Http, window.map_or(Ram::Plain, Ram::Adaptive));
        let rounds = mode.requests.div_ceil(trial.amount).max(3);
        vec![trial; rounds.saturating_sub(journal.of(NGINX, window).count())]
    };
    // From the largest to the smallest, so that the working set is known before it is squeezed.
    let trials: Vec<_> = TABLE_1
        .iter()
        .rev()
        .flat_map(|row| missing(row.0))
        .collect();
    guest::run(&trials, |trial, outcome| {
        journal.add(Entry {
            table: NGINX.into(),
            clear_pages: trial.ram.pages(),
            count: trial.amount,
            seconds: outcome.seconds,
        });
    });
}

/// Always in the lab: only there can all of the host's RAM be imaged.
fn measure_patterns(mode: &Mode, journal: &mut Journal) {
    for (window, _) in TABLE_2 {
        // A lab and a pattern for each run, so that none finds what another left.
        while journal.of(PATTERN, window).count() < mode.runs {
            let guest = PatternGuest::new(mode.guest_mib << 20).expect("a pattern");
            let folder = tempfile::tempdir().expect("a temporary folder");
            let disk = vec![0; PatternGuest::DISK_BYTES];
            for (name, bytes) in [("kernel", guest.kernel()), ("disk", disk)] {
                std::fs::write(folder.path().join(name), bytes).expect("a temporary file");
            }
            let setting =
                window.map_or("--encryption=off".into(), |n| format!("--clear-pages={n}"));
            let program = std::env::current_exe().expect("own path");
            let mut lab = lab_for(
                vec![program.into()],
                &format!("--memory={} {setting}", mode.guest_mib),
            );
            lab.folder = folder.path().into();
            lab.memory_mib = 512 + mode.guest_mib as u64 * 9 / 8;
            lab.timeout = Duration::from_secs(4 * 3600);
            let mut matches = None;
            let status = lab.run_observed(&mut stderr(), &mut stderr(), &mut |_, ram| {
                let ram = std::fs::read(ram).expect("the lab's RAM");
                matches = Some(memchr::memmem::find_iter(&ram, &guest.pattern()).count());
            });
            assert!(matches!(status, Ok(0)), "in the lab: {status:?}");
            let count = matches.expect("an image");
            match window {
                Some(pages) => assert!(count <= pages * 256, "{count} matches in {pages} pages"),
                None => assert!(
                    count >= guest.pages() * 250,
                    "the control found only {count}"
                ),
            }
            journal.add(Entry {
                table: PATTERN.into(),
                clear_pages: window,
                count,
                seconds: 0.0,
            });
        }
    }
}

fn fill_and_image(flags: &str) -> std::io::Result<()> {
    let mut run = cryptvmm(&["run", "--kernel=kernel", "--disk=disk"]);
    run.args(flags.split(' ')).stdin(Stdio::piped());
    let mut vm = run.stdout(Stdio::piped()).spawn()?;
    // It first speaks when its RAM is full.
    vm.stdout.as_mut().expect("a pipe").read_exact(&mut [0])?;
    lab::request_image("filled")?;
    vm.stdin.as_mut().expect("a pipe").write_all(b"p")?;
    assert!(vm.wait()?.success());
    Ok(())
}

fn print_tables(mode: &Mode, journal: &Journal) {
    let name = |window: Option<usize>| window.map_or("off".into(), |pages| pages.to_string());
    let totals = |window| {
        let add = |(count, seconds), e: &Entry| (count + e.count as f64, seconds + e.seconds);
        journal.of(NGINX, window).fold((0.0, 0.0), add)
    };
    println!(
        "Table I: nginx, {}. The paper's figure is in brackets.\n\n\
         | Clear | Requests | Seconds for 10,000 | Replies/s | Connection, ms | Slowdown |\n|{}",
        guest::place(),
        "---|".repeat(6)
    );
    for (window, [seconds, rate, ms]) in TABLE_1 {
        let [(requests, spent), plain] = [window, None].map(totals);
        let each = spent / requests;
        println!(
            "| {} | {requests} (10000) | {:.1} ({seconds}) | {:.1} ({rate}) | {:.2} ({ms}) | {:.2} ({:.2}) |",
            name(window),
            each * 1e4,
            1.0 / each,
            each * 1e3,
            each / (plain.1 / plain.0),
            seconds / TABLE_1[0].1[0],
        );
    }
    println!(
        "\nTable II: matches of a 16-byte pattern in all of the host's RAM, in the lab. {} runs (10), \
         in which the guest fills {} MiB (4096).\n\n| Clear | Minimum | Maximum | Average | Bound |\n|{}",
        mode.runs,
        mode.guest_mib,
        "---|".repeat(5)
    );
    for (window, [least, most, mean]) in TABLE_2 {
        let mut counts: Vec<_> = journal
            .of(PATTERN, window)
            .map(|entry| entry.count)
            .collect();
        counts.sort_unstable();
        println!(
            "| {} | {} ({least}) | {} ({most}) | {} ({mean}) | {} |",
            name(window),
            counts[0],
            counts[counts.len() - 1],
            counts.iter().sum::<usize>() / counts.len(),
            window.map_or(String::new(), |pages| (pages * 256).to_string()),
        );
    }
    println!(
        "\nThe paper's SPECint2006 results are not reproduced: that suite is not free.\n\
         The paper ran Debian 7 on a Core i7-2600, with its client across a real network. Emulated \
         ratios come from\nanother kind of machine, where every instruction takes the same time, so \
         they are no like-for-like comparison."
    );
}
