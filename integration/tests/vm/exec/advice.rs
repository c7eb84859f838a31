//! `cryptvmm advise`, and the warning of thrashing.

use std::time::Duration;

use integration::eventually;
use integration::exec::compile;

use super::hoard::Hoard;
use super::{SMALLEST, on_a_fit_host};

#[test]
fn a_program_that_thrashes_is_told_so_and_the_advised_size_ends_it() {
    on_a_fit_host(|folder| {
        compile(folder, "touch", &[]);
        let script = "./touch loop 2000 & echo ready; read line; kill $!";
        let mut hoard = Hoard::start(folder, SMALLEST, script);
        hoard.program.messages.until("it is thrashing");
        hoard.program.messages.until("cryptvmm advise");

        let faults = || hoard.api.status().unwrap().faults;
        let passes = || hoard.said.text().len();
        let faults_in_passes = |count| {
            let (before, goal) = (faults(), passes() + count);
            eventually("passes", || (passes() >= goal).then_some(()));
            faults() - before
        };
        for pages in [128, 8192] {
            hoard.api.resize(pages).unwrap();
            let advice = hoard.api.advise_until_settled(Duration::from_secs(1), drop);
            let advice = advice.unwrap();
            assert!((2000..=2560).contains(&advice.recommended), "{advice:?}");
            assert_eq!(
                (advice.pages, hoard.api.status().unwrap().pages),
                (pages, pages)
            );
            for (size, has_faults) in [(advice.recommended * 3 / 4, true), (2560, false)] {
                hoard.api.resize(size).unwrap();
                faults_in_passes(5);
                assert_eq!(faults_in_passes(3) > 100, has_faults, "{size}");
            }
        }
        assert_eq!(hoard.program.messages.text().lines().count(), 1);
        hoard.end();
    });
}

#[test]
fn an_idle_program_gets_no_advice() {
    on_a_fit_host(|folder| {
        let hoard = Hoard::start(folder, &[], "echo ready; read line");
        let refusal = eventually("the shell to wait", || {
            hoard.api.advise(Duration::from_millis(10)).err()
        });
        assert!(
            refusal.to_string().contains("no page was used"),
            "{refusal}"
        );
        hoard.end();
    });
}
