//! What images of the lab's physical RAM hold of a program.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use aho_corasick::AhoCorasick;
use integration::exec::{compile, under};
use integration::signer::Daemon;
use integration::{Stream, eventually, observe_in_lab, role, sh};
use lab::request_image;
use nix::sys::signal::Signal;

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
fn a_dump_has_no_more_than_clear_and_nothing_once_the_program_is_gone() {
    if role().is_none() {
        let mut found = Vec::new();
        let prepare = |lab: &mut lab::Lab| {
            compile(&lab.folder, "plugin", &["-shared", "-fPIC"]);
            compile(&lab.folder, "pattern", &[]);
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
            ("e running plain", FILLED..=2 * FILLED),
            ("e killed plain", FILLED / 2..=2 * FILLED),
        ] {
            let pages = found.iter().rfind(|row| row.0 == label).unwrap().1;
            assert!(expected.contains(&pages), "{label}: {pages}");
        }
        return;
    }
    let start = |flags: &[&str], letter, orders: &str| {
        let mut command = under(flags, "./pattern");
        let mut program = Daemon::start(
            command
                .arg(letter)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped()),
        );
        let mut said = Stream::collect(program.child.stdout.take().unwrap());
        tell(&mut program, orders);
        (0..=orders.len()).for_each(|_| drop(said.until("ready\n")));
        (program, said)
    };
    let image_after_the_end = |mut program: Daemon, label| {
        program.child.wait().unwrap();
        let wipers = || sh("cat /proc/[0-9]*/stat 2>/dev/null | grep -c 'wiper) [^Z]' || true");
        eventually("the wipers", || (wipers() == "0\n").then_some(()));
        request_image(label).unwrap();
    };
    let clear = format!("--clear-pages={CLEAR}");
    let (mut program, mut said) = start(&[&clear], "a", "");
    request_image("a running").unwrap();
    tell(&mut program, "f");
    said.until("ready\n");
    request_image("a forked").unwrap();
    tell(&mut program, "q");
    image_after_the_end(program, "a ended");

    for (signal, label) in [
        (Signal::SIGTERM, "b terminated"),
        (Signal::SIGKILL, "c killed"),
    ] {
        let (mut program, _) = start(&[&clear], &label[..1], "");
        program.signal(signal);
        image_after_the_end(program, label);
    }
    let replaced = start(&[&clear], "d", "e");
    request_image("d replaced").unwrap();
    drop(replaced);

    let (mut control, _) = start(&[], "e", "");
    request_image("e running plain").unwrap();
    control.signal(Signal::SIGKILL);
    image_after_the_end(control, "e killed plain");
}

fn tell(program: &mut Daemon, orders: &str) {
    let stdin = program.child.stdin.as_mut().unwrap();
    stdin.write_all(orders.as_bytes()).unwrap();
}
