//! Which threads are confined, and that a crash leaves no core.

use std::collections::BTreeMap;
use std::fs;

use integration::{Guest, Launch, Thread, built, in_lab, sh, tiny};
use nix::sys::signal::Signal;

/// Whether each thread has a seccomp filter, and whether it has given up privileges, as Landlock
/// and seccomp both require.
fn threads(guest: &Guest) -> BTreeMap<String, (bool, bool)> {
    let describe = |thread: &Thread| {
        let confinement = (
            thread.field("Seccomp") == "2",
            thread.field("NoNewPrivs") == "1",
        );
        (thread.field("Name").to_owned(), confinement)
    };
    guest.threads().iter().map(describe).collect()
}

#[test]
#[ignore = "test-lab"]
fn the_threads_that_a_guest_reaches_are_confined_by_default() {
    in_lab(|| {
        sh("truncate -s 1M disk");
        for (flags, expected) in [
            (&[][..], (true, true)),
            (&["--no-seccomp"], (false, true)),
            (&["--no-seccomp", "--no-landlock"], (false, false)),
        ] {
            let mut guest = Guest::tiny(&[&["--cpus=2", "--disk=disk"], flags].concat())
                .with_tap()
                .start();
            guest.order('w');
            let threads = threads(&guest);
            for name in [
                "vcpu0", "vcpu1", "virtio0", "virtio1", "pager", "evictor", "keeper",
            ] {
                assert_eq!(threads[name], expected, "{name} {flags:?}");
            }
            assert_eq!(threads["api"], (false, false));
            // It would warn if Landlock were not in force.
            assert_eq!(guest.messages_but_thrashing(), "");
        }
    });
}

#[test]
#[ignore = "test-lab"]
fn a_crash_leaves_no_core_dump() {
    in_lab(|| {
        let cores = || sh("ls /run | grep -c ^core || true");
        sh("echo /run/core.%p >/proc/sys/kernel/core_pattern");
        fs::write("tiny", tiny::kernel()).unwrap();
        let mut command = std::process::Command::new("sh");
        command.args(["-c", "ulimit -c unlimited; exec \"$@\"", "sh"]);
        command.arg(&built().binary).args(["run", "--kernel=tiny"]);
        let mut guest = Launch::new(command).start();
        guest.order('w');
        guest.signal(Signal::SIGABRT);
        assert_eq!((guest.wait(), cores().trim()), (None, "0"));

        sh("ulimit -c unlimited; sh -c 'kill -ABRT $$' || true");
        assert_eq!(cores().trim(), "1", "the control");
    });
}
