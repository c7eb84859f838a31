//! What images of the lab's physical RAM hold of a program.

use std::path::Path;

use aho_corasick::AhoCorasick;
use control::{Client, Identity};
use integration::exec::compile;
use integration::{eventually, observe_in_lab, role, sh};
use lab::request_image;
use nix::sys::signal::Signal;

use super::hoard::Hoard;
use super::pattern::Pattern;

const CLEAR: usize = 256;
/// The pages that `pattern.c` fills.
const FILLED: usize = 6000;

/// The pages with three periods of the pattern of `letter`.
fn pages_with(letter: u8, ram: &Path) -> usize {
    let pattern: Vec<_> = (0..48).map(|at| letter + at % 16 * 7).collect();
    let search = AhoCorasick::new([&pattern]).unwrap();
    let ram = std::fs::read(ram).unwrap();
    ram.chunks(4096)
        .filter(|page| search.is_match(page))
        .count()
}

#[test]
#[ignore = "test-lab"]
fn a_dump_has_no_more_than_clear_and_nothing_once_the_program_is_gone() {
    if role().is_none() {
        let mut found = Vec::new();
        let prepare = |lab: &mut lab::Lab| {
            Pattern::compile(&lab.folder);
            compile(&lab.folder, "hoard", &[]);
            lab.memory_mib = 512;
        };
        observe_in_lab(prepare, |label, ram, _| {
            found.push((label.to_owned(), pages_with(label.as_bytes()[0], ram)));
        });
        println!("{found:?}");
        for (label, expected) in [
            ("a running", CLEAR / 4..=CLEAR),
            ("a forked", CLEAR / 4..=2 * CLEAR),
            ("a ended", 0..=0),
            ("b terminated", 0..=0),
            ("c killed", 0..=0),
            ("d replaced", 0..=0),
            ("f locked", 0..=0),
            ("f wiped", 0..=0),
            ("p pinned and unmapped", 50..=50),
            ("p unpinned", 0..=0),
            ("e running plain", FILLED..=2 * FILLED),
            ("e killed plain", FILLED / 2..=2 * FILLED),
        ] {
            let pages = found.iter().rfind(|row| row.0 == label).unwrap().1;
            assert!(expected.contains(&pages), "{label}: {pages}");
        }
        return;
    }
    let start = |flags: &[&str], letter| Pattern::start(flags, Path::new("."), letter);
    let image_after_the_end = |mut pattern: Pattern, label| {
        pattern.program.child.wait().unwrap();
        let wipers = || sh("cat /proc/[0-9]*/stat 2>/dev/null | grep -c 'wiper) [^Z]' || true");
        eventually("the wipers", || (wipers() == "0\n").then_some(()));
        request_image(label).unwrap();
    };
    let clear = format!("--clear-pages={CLEAR}");
    let mut pattern = start(&[&clear], "a");
    request_image("a running").unwrap();
    pattern.order("f");
    request_image("a forked").unwrap();
    pattern.tell("q");
    image_after_the_end(pattern, "a ended");

    for (signal, label) in [
        (Signal::SIGTERM, "b terminated"),
        (Signal::SIGKILL, "c killed"),
    ] {
        let mut pattern = start(&[&clear], &label[..1]);
        pattern.program.signal(signal);
        image_after_the_end(pattern, label);
    }
    let mut replaced = start(&[&clear], "d");
    replaced.order("e");
    request_image("d replaced").unwrap();
    drop(replaced);

    let lock_to = format!("--lock-to={}", Identity::generate().1);
    let mut locked = start(&[&clear, "--api-sock=/run/locked", &lock_to], "f");
    locked.order("f");
    let api = Client::new("/run/locked");
    api.lock().unwrap();
    request_image("f locked").unwrap();
    api.wipe().unwrap();
    let mut wiped = start(&[&clear, "--api-sock=/run/wiped"], "f");
    wiped.order("f");
    Client::new("/run/wiped").wipe().unwrap();
    request_image("f wiped").unwrap();

    let mut pinned = Hoard::start(
        Path::new("/run"),
        &[],
        &format!("exec {}/hoard pinned", sh("pwd").trim()),
    );
    assert!(
        pinned
            .api
            .seal()
            .unwrap_err()
            .to_string()
            .contains("pinned")
    );
    assert!(pinned.status().resident_total >= 50);
    request_image("p pinned and unmapped").unwrap();
    pinned.tell("u");
    pinned.said.until("ready\n");
    eventually("the end of the pin", || pinned.api.seal().ok());
    request_image("p unpinned").unwrap();
    pinned.end();

    let mut control = start(&[], "e");
    request_image("e running plain").unwrap();
    control.program.signal(Signal::SIGKILL);
    image_after_the_end(control, "e killed plain");
}
