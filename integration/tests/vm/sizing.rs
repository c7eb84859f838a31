//! The ways to size Clear and to watch it, and the baseline policies.

use integration::{Guest, cryptvmm, eventually, in_lab, stdout_of, tiny};

fn ctl(guest: &Guest, arguments: &[&str]) -> String {
    stdout_of(
        cryptvmm(&["ctl", "--api-sock"])
            .arg(guest.socket())
            .args(arguments),
    )
}

#[test]
#[ignore = "test-lab"]
fn clear_can_be_a_size_a_share_or_larger_for_the_boot() {
    in_lab(|| {
        let until_clear = |guest: &Guest, pages: std::ops::Range<usize>| {
            eventually("the size", || {
                pages.contains(&guest.status().pages).then_some(())
            });
        };
        let mut guest = Guest::tiny(&["--clear-pages=10%"]).start();
        guest.console.until(">");
        eventually("the sizer", || {
            let mut threads = guest.threads().into_iter();
            threads.find(|it| it.field("Name") == "sizer")
        });
        assert_eq!(guest.status().pages, 128, "the floor");
        guest.order('w');
        until_clear(&guest, tiny::DATA.len() / 10..tiny::DATA.len() / 9);
        ctl(&guest, &["resize", "2MiB"]);
        guest.order('c');
        // It naps between its turns, and waits for another thread once it has given up.
        eventually("the sizer to stop", || {
            let mut threads = guest.threads().into_iter();
            let Some(sizer) = threads.find(|it| it.field("Name") == "sizer") else {
                return Some(());
            };
            let wait = std::fs::read_to_string(guest.proc(&format!("task/{}/wchan", sizer.id)));
            wait.ok()?.contains("futex").then_some(())
        });
        assert_eq!(guest.status().pages, 512, "a resize ends the share");

        let boot = |time| {
            let flags = [
                "--clear-pages=1MiB",
                "--boot-clear-pages=4096",
                "--boot-clear-for",
                time,
            ];
            let mut guest = Guest::tiny(&flags).start();
            guest.order('w');
            guest
        };
        let (patient, hasty) = (boot("1h"), boot("1s"));
        until_clear(&hasty, 256..257);
        assert!(hasty.status().peak <= 256);
        assert!(patient.status().pages == 4096 && patient.status().resident > 2048);
    });
}

#[test]
#[ignore = "test-lab"]
fn in_a_range_clear_grows_with_the_work_and_by_default_an_idle_guest_is_sealed() {
    in_lab(|| {
        let mut idle = Guest::tiny(&["--clear-pages=4096"]).start();
        let mut kept = Guest::tiny(&["--clear-pages=4096", "--seal-idle-after=off"]).start();
        kept.order('w');
        idle.order('w');

        let mut guest = Guest::tiny(&["--clear-pages=256..1500"]).start().serving();
        assert_eq!(guest.status().pages, 256);
        eventually("the most", || {
            guest.order('w');
            (guest.status().pages == 1500).then_some(())
        });
        eventually("the least", || (guest.status().pages == 256).then_some(()));
        assert!(guest.status().resident <= 256 && guest.status().peak <= 1500);
        guest.order('c');

        eventually("the seal", || (idle.status().resident < 20).then_some(()));
        assert!(kept.status().resident > tiny::DATA.len());
        idle.order('c');
        assert!(!guest.console.text().contains('!') && !idle.console.text().contains('!'));
    });
}

#[test]
#[ignore = "test-lab"]
fn a_baseline_prefetches_nothing_and_the_trace_has_each_of_its_faults() {
    in_lab(|| {
        for policy in ["fifo", "second-chance", "lru"] {
            let flags = [
                "--policy",
                policy,
                "--clear-pages=256",
                "--trace=/run/trace",
            ];
            let mut guest = Guest::tiny(&flags).start();
            "wc".chars().for_each(|command| guest.order(command));
            let status = guest.status();
            guest.send("p");
            assert_eq!(
                (guest.wait(), guest.console.text()),
                (Some(0), ">wc".into())
            );

            let trace = std::fs::read_to_string("/run/trace").unwrap();
            let pages: Vec<usize> = trace.lines().map(|line| line.parse().unwrap()).collect();
            assert!(status.prefetched == 0 && (pages.len() as u64).abs_diff(status.faults) < 8);
            let data = pages.into_iter().filter(|page| tiny::DATA.contains(page));
            assert!(data.eq(tiny::DATA.chain(tiny::DATA)), "{policy}");
        }
    });
}

#[test]
#[ignore = "test-lab"]
fn top_shows_the_rates_of_a_busy_guest_and_none_for_an_idle_one() {
    in_lab(|| {
        let mut guest = Guest::tiny(&["--clear-pages=256"]).start();
        guest.order('w');
        let top = |guest: &Guest| -> Vec<String> {
            let shown = ctl(guest, &["top", "--lines=1"]);
            assert!(
                shown.contains("Faults/s") && shown.lines().count() == 2,
                "{shown}"
            );
            let row = shown.lines().last().unwrap().split_whitespace();
            row.map(String::from).collect()
        };
        assert_eq!(top(&guest)[3..], ["0", "0", "0", "-", "0"]);
        guest.send("c".repeat(10_000));
        eventually("every column but Public to move", || {
            let is_positive = |cell: &String| cell.parse().is_ok_and(|n: f64| n > 0.0);
            top(&guest)[..7].iter().all(is_positive).then_some(())
        });
    });
}

#[test]
#[ignore = "test-lab"]
fn the_size_that_advise_recommends_ends_the_faults_and_a_smaller_one_does_not() {
    in_lab(|| {
        let mut guest = Guest::tiny(&["--clear-pages=1024"]).start();
        guest.order('w');
        let advise = |guest: &Guest, arguments: &[&str]| {
            let mut advise = cryptvmm(&["advise", "--api-sock"]);
            stdout_of(advise.arg(guest.socket()).args(arguments))
        };
        guest.send("c".repeat(60_000));
        // Each pass is slow in this Clear, and the watch must cover several.
        let passes = |guest: &Guest| guest.console.text().len();
        let wait_for_passes = |guest: &Guest, count| {
            let (goal, start) = (passes(guest) + count, std::time::Instant::now());
            eventually("passes", || (passes(guest) >= goal).then_some(()));
            start.elapsed()
        };
        let watch = format!("--watch={}ms", wait_for_passes(&guest, 4).as_millis() * 4);
        let advice = advise(&guest, &[&watch, "--json"]);
        let advice: control::Advice = serde_json::from_str(&advice).unwrap();
        let at = |pages| advice.sizes.iter().find(|s| s.pages == pages).unwrap();
        let enough = advice.recommended;
        assert!((2049..=2560).contains(&enough), "{advice:?}");
        assert!(at(1024).faults_per_second > 10.0 * at(enough).faults_per_second);
        assert_eq!((advice.pages, guest.status().pages), (1024, 1024));

        let faults_at = |pages| {
            guest.api().resize(pages).unwrap();
            wait_for_passes(&guest, 3);
            let before = guest.status().faults;
            wait_for_passes(&guest, 2);
            guest.status().faults - before
        };
        assert!(faults_at(enough * 3 / 4) > 0);
        assert_eq!(faults_at(enough), 0);
        let table = advise(&guest, &["--watch=1s"]);
        assert!(
            table.contains("  now") && table.contains("Use --clear-pages"),
            "{table}"
        );
    });
}
