//! Every way for a VM to end, and what it leaves in the host's RAM.

use std::io::Read;

use integration::{Guest, in_lab, role, run_in_lab, tiny};
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::fail_closed::Arena;

#[test]
fn the_status_is_0_only_when_the_guest_ended_itself() {
    in_lab(|| {
        for (command, encryption) in [("p", "on"), ("r", "on"), ("t", "on"), ("p", "off")] {
            let mut guest = Guest::tiny(&["--encryption", encryption]).start();
            guest.send(format!("wc{command}"));
            assert_eq!(
                (guest.wait(), guest.console.text()),
                (Some(0), ">wc".into())
            );
            assert!(
                guest.messages.text().contains("`cryptvmm image`"),
                "the hint"
            );
            assert_eq!(
                guest.messages.text().contains("triple fault"),
                command == "t"
            );
        }
        for signal in [
            Signal::SIGINT,
            Signal::SIGTERM,
            Signal::SIGHUP,
            Signal::SIGQUIT,
            Signal::SIGUSR2,
        ] {
            let mut guest = Guest::tiny(&["--cpus=32"]).start();
            guest.order('w');
            guest.send("ssssssss");
            guest.signal(signal);
            assert_eq!(guest.wait(), Some(1), "{signal}");
            assert!(guest.messages.text().contains("keys and Clear were wiped"));
            assert!(!guest.socket().exists());
        }
    });
}

#[test]
fn harmless_signals_and_a_debugger_interrupt_nothing() {
    in_lab(|| {
        let mut guest = Guest::tiny(&["--clear-pages=128"]).start();
        guest.console.until(">");
        guest.send("wcwcwc");
        let mut signals = [Signal::SIGWINCH, Signal::SIGSTOP, Signal::SIGCONT]
            .iter()
            .cycle();
        while !guest.console.text().contains("wcwcwc") && !guest.console.text().contains('!') {
            signals
                .by_ref()
                .take(3)
                .for_each(|&signal| guest.signal(signal));
            std::thread::sleep(std::time::Duration::from_millis(20));
            attach_to_each_thread(&guest);
            guest.status();
        }
        guest.send("p");
        assert_eq!(
            (guest.wait(), guest.console.text()),
            (Some(0), ">wcwcwc".into())
        );
    });
}

/// Stops and resumes each thread in turn, as a debugger does.
fn attach_to_each_thread(guest: &Guest) {
    for thread in std::fs::read_dir(guest.proc("task")).unwrap().flatten() {
        let id = Pid::from_raw(thread.file_name().to_str().unwrap().parse().unwrap());
        // KVM's own helper thread takes no part in this.
        if !std::fs::read(thread.path().join("comm"))
            .unwrap()
            .starts_with(b"kvm")
        {
            ptrace::seize(id, ptrace::Options::empty()).unwrap();
            ptrace::interrupt(id).unwrap();
            waitpid(id, Some(WaitPidFlag::__WALL)).unwrap();
            ptrace::detach(id, None).unwrap();
        }
    }
}

/// Fills a guest with the pattern, ends it by `ending`, and counts the pages of the lab's
/// physical RAM that are at least half pattern.
fn pattern_pages_after(ending: &str) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let dump = folder.path().join("ram");
    run_in_lab(ending, |lab| {
        (lab.dump_ram, lab.memory_mib) = (Some(dump.clone()), 512)
    });
    let mut dump = std::io::BufReader::new(std::fs::File::open(dump).unwrap());
    let (mut page, mut hits) = ([0; 4096], 0);
    while dump.read_exact(&mut page).is_ok() {
        let words = page
            .chunks(8)
            .filter(|word| **word == tiny::PATTERN.to_le_bytes());
        hits += usize::from(words.count() >= 256);
    }
    hits
}

#[test]
fn no_clean_exit_leaves_plaintext_in_physical_ram() {
    if let Some(ending) = role() {
        let mut guest = Guest::tiny(&[]).start();
        guest.order('w');
        match ending.as_str() {
            "poweroff" => guest.send("p"),
            "reboot" => guest.send("r"),
            "bad tag" => {
                Arena::of(&guest).flip_a_bit();
                guest.send("c");
            }
            signal => guest.signal(signal.parse().unwrap()),
        }
        assert_eq!(guest.wait().is_none(), ending == "SIGKILL");
        return;
    }
    // The control: nothing can wipe after SIGKILL, and yet no more than Clear is left.
    let unwiped = pattern_pages_after("SIGKILL");
    assert!((100..=1024).contains(&unwiped), "{unwiped}");
    for ending in ["poweroff", "reboot", "SIGINT", "SIGTERM", "bad tag"] {
        assert_eq!(pattern_pages_after(ending), 0, "{ending}");
    }
}
