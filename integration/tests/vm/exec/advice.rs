//! `cryptvmm advise`, the warning of thrashing, and the range that cures it.

use std::time::Duration;

use integration::exec::compile;
use integration::{eventually, stdout_of};

use super::hoard::Hoard;
use super::{SMALLEST, on_a_fit_host};

#[test]
fn a_program_that_thrashes_is_told_so_and_the_advised_size_ends_it() {
    on_a_fit_host(|folder| {
        compile(folder, "touch", &[]);
        let script = "./touch loop 2000 & echo ready; read line; kill $!";
        let mut hoard = Hoard::start(folder, SMALLEST, script);
        hoard.program.messages.until("it is thrashing");
        hoard.program.messages.until("With --clear-pages 128..");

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
fn in_a_range_a_child_grows_until_its_work_fits_and_falls_back_after_it() {
    on_a_fit_host(|folder| {
        compile(folder, "touch", &[]);
        let script = "./touch loop 2000 & echo ready; read line; kill -USR1 $!; read line; kill $!";
        let mut hoard = Hoard::start(folder, &["--clear-pages=1MiB..3000"], script);
        let status = || hoard.api.status().unwrap();
        assert_eq!((status().least_pages, status().most_pages), (256, 3000));
        eventually("passes with no fault", || {
            let (before, goal) = (status().faults, hoard.said.text().len() + 3);
            eventually("passes", || (hoard.said.text().len() >= goal).then_some(()));
            (status().faults == before).then_some(())
        });
        hoard.tell("rest\n");
        let least = eventually("the least", || {
            hoard.api.status().ok().filter(|it| it.pages == 256)
        });
        assert!((2000..=3000).contains(&least.peak), "{least:?}");
        assert!(least.resident <= 256 && least.crypt > 1700, "{least:?}");

        stdout_of(&mut hoard.ctl(&["resize", "512..16MiB"]));
        let said = stdout_of(&mut hoard.ctl(&["status"]));
        assert!(said.contains("from 512 up to the bound on plaintext of 4096"));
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
