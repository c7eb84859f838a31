//! Every way for a VM to end, and what it leaves in the host's RAM.

use std::collections::BTreeSet;
use std::io::Read;
use std::time::{Duration, Instant};

use integration::{Guest, PATIENCE, THRASHING, in_lab, role, run_in_lab, tiny};
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::fail_closed::Arena;

#[test]
#[ignore = "test-lab"]
fn the_status_is_0_only_when_the_guest_ended_itself() {
    in_lab(|| {
        for (command, encryption) in [("p", "on"), ("r", "on"), ("t", "on"), ("p", "off")] {
            let mut guest =
                Guest::tiny(&["--encryption", encryption, "--cmdline=reboot=t"]).start();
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
#[ignore = "test-lab"]
fn harmless_signals_and_a_debugger_interrupt_nothing() {
    in_lab(|| {
        let mut guest = Guest::tiny(&["--clear-pages=128"]).start();
        guest.console.until(">");
        let (mut expected, mut attached) = (String::from(">"), BTreeSet::new());
        let start = Instant::now();
        // Up to the warning, so that threads end in mid-test on a machine of any speed.
        loop {
            let has_warned = guest.messages.text().contains(THRASHING);
            let unanswered = expected.len().saturating_sub(guest.console.text().len());
            if has_warned && unanswered == 0 {
                break;
            }
            assert!(start.elapsed() < PATIENCE);
            if !has_warned && unanswered <= 2 {
                guest.send("wc");
                expected += "wc";
            }
            for signal in [Signal::SIGWINCH, Signal::SIGSTOP, Signal::SIGCONT] {
                guest.signal(signal);
            }
            std::thread::sleep(Duration::from_millis(20));
            attached.extend(attach_to_each_thread(&guest));
            guest.status();
        }
        for name in ["cryptvmm", "vcpu0", "pager", "evictor", "keeper", "api"] {
            assert!(attached.contains(name), "{name}: {attached:?}");
        }
        guest.send("p");
        assert_eq!((guest.wait(), guest.console.text()), (Some(0), expected));
    });
}

/// Stops and resumes each thread in turn, as a debugger does. Names those that lived to be stopped.
fn attach_to_each_thread(guest: &Guest) -> Vec<String> {
    let threads = guest.threads();
    threads
        .iter()
        // KVM's own helper thread takes no part in this.
        .filter(|thread| !thread.field("Name").starts_with("kvm") && stop_and_resume(thread.id))
        .map(|thread| thread.field("Name").to_owned())
        .collect()
}

fn stop_and_resume(thread: Pid) -> bool {
    match ptrace::seize(thread, ptrace::Options::empty()) {
        // It has gone, or is going.
        Err(Errno::ESRCH | Errno::EPERM) => return false,
        seized => seized.unwrap(),
    }
    ptrace::interrupt(thread).unwrap();
    let status = waitpid(thread, Some(WaitPidFlag::__WALL)).unwrap();
    let lives = status != WaitStatus::Exited(thread, 0);
    if lives {
        ptrace::detach(thread, None).unwrap();
    }
    lives
}

/// Fills a guest with the pattern, ends it by `ending`, and counts the pages of the lab's
/// physical RAM that are at least half pattern.
fn pattern_pages_after(ending: &str) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let dump = folder.path().join("ram");
    run_in_lab(ending, |lab| {
        (lab.dump_ram, lab.memory_mib) = (Some(dump.clone()), 512);
        lab.key_module = true;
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
#[ignore = "test-lab"]
fn no_exit_leaves_plaintext_in_physical_ram() {
    if let Some(ending) = role() {
        let flags: &[&str] = match ending.as_str() {
            "unencrypted" => &["--encryption=off"],
            _ => &[],
        };
        let mut guest = Guest::tiny(flags).start();
        guest.order('w');
        match ending.as_str() {
            "poweroff" | "unencrypted" => guest.send("p"),
            "reboot" => guest.send("r"),
            "bad tag" => {
                Arena::of(&guest).flip_a_bit();
                guest.send("c");
            }
            signal => guest.signal(signal.parse().unwrap()),
        }
        assert_eq!(guest.wait().is_none(), ending == "SIGKILL");
        return lab::wait_for_the_key_module().unwrap();
    }
    let control = pattern_pages_after("unencrypted");
    assert!(control > 1024, "{control}");
    for ending in [
        "poweroff", "reboot", "SIGINT", "SIGTERM", "SIGKILL", "bad tag",
    ] {
        assert_eq!(pattern_pages_after(ending), 0, "{ending}");
    }
}
