//! The serial console, on pipes and on a terminal.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use integration::{Guest, Launch, Stream, cryptvmm, eventually, in_lab, tiny};
use nix::sys::signal::Signal;
use nix::sys::termios::{LocalFlags, tcgetattr};

#[test]
#[ignore = "test-lab"]
fn a_terminal_is_raw_has_an_escape_key_and_is_always_restored() {
    in_lab(|| {
        for ending in ["escape", "poweroff", "signal", "bad tag", "failed start"] {
            let pty = nix::pty::openpty(None, None).unwrap();
            let (mut keyboard, terminal) = (File::from(pty.master), File::from(pty.slave));
            let mut screen = Stream::collect(keyboard.try_clone().unwrap());
            let before = tcgetattr(&terminal).unwrap();
            let mut launch = Guest::tiny(if ending == "failed start" {
                &["--disk=none"]
            } else {
                &[]
            });
            launch.command.stdin(terminal.try_clone().unwrap());
            launch.command.stdout(terminal.try_clone().unwrap());
            let mut guest = launch.start();

            if ending != "failed start" {
                screen.until(">");
                assert!(
                    !tcgetattr(&terminal)
                        .unwrap()
                        .local_flags
                        .contains(LocalFlags::ICANON)
                );
                assert!(guest.messages.until("Ctrl-A x").contains("cryptvmm: "));
                keyboard.write_all(b"\x03\x01\x01w").unwrap();
                assert_eq!(screen.until("w"), "\x03\x01");
            }
            match ending {
                "escape" => keyboard.write_all(b"\x01x").unwrap(),
                "poweroff" => keyboard.write_all(b"p").unwrap(),
                "signal" => guest.signal(Signal::SIGTERM),
                "bad tag" => {
                    crate::fail_closed::Arena::of(&guest).flip_a_bit();
                    keyboard.write_all(b"c").unwrap();
                }
                _ => {}
            }
            assert_eq!(
                guest.wait(),
                Some((ending != "poweroff").into()),
                "{ending}"
            );
            assert_eq!(tcgetattr(&terminal).unwrap(), before, "{ending}");
        }
    });
}

/// How often the threads other than vCPUs have left the CPU.
fn wakeups(guest: &Guest) -> u64 {
    let threads = guest.threads();
    threads
        .iter()
        .filter(|thread| !thread.field("Name").starts_with("vcpu"))
        .flat_map(|thread| {
            ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"].map(|name| thread.field(name))
        })
        .map(|count| count.parse::<u64>().unwrap())
        .sum()
}

fn assert_comes_to_rest(guest: &Guest) {
    eventually("the VMM to be idle", || {
        let before = wakeups(guest);
        std::thread::sleep(Duration::from_millis(500));
        // On a busy machine, a thread that spins may not have had a turn meanwhile.
        let mut others = guest.threads();
        others.retain(|thread| !thread.field("Name").starts_with("vcpu"));
        let all_sleep = others.iter().all(|it| it.field("State").starts_with('S'));
        (all_sleep && wakeups(guest) == before).then_some(())
    });
    guest.status();
}

#[test]
#[ignore = "test-lab"]
fn no_input_and_no_reader_leave_the_vm_running_and_idle() {
    in_lab(|| {
        fs::write("tiny", tiny::kernel()).unwrap();
        for redirection in ["<&-", "</dev/null"] {
            let mut shell = std::process::Command::new("sh");
            shell.args([
                "-c",
                &format!("exec \"$0\" run --kernel tiny \"$@\" {redirection}"),
            ]);
            shell.arg(cryptvmm(&[]).get_program());
            let mut guest = Launch::new(shell).start();
            guest.console.until(">");
            assert_comes_to_rest(&guest);
        }

        let mut launch = Guest::tiny(&[]);
        launch
            .command
            .stdout(Stdio::from(std::io::pipe().unwrap().1));
        let mut guest = launch.start();
        guest.send("fw");
        eventually("the guest to go on", || {
            (guest.api().status().ok()?.evictions > 0).then_some(())
        });
        assert_comes_to_rest(&guest);
        guest.send("p");
        assert_eq!(guest.wait(), Some(0));

        let mut launch = Guest::tiny(&[]);
        launch.command.stdout(File::create("/dev/full").unwrap());
        let mut guest = launch.start();
        guest.send("p");
        assert_eq!(guest.wait(), Some(1));
        assert!(guest.messages.text().contains("No space left"));
    });
}

#[test]
#[ignore = "test-lab"]
fn the_last_output_waits_for_a_late_reader() {
    in_lab(|| {
        let (reader, writer) = std::io::pipe().unwrap();
        nix::fcntl::fcntl(&writer, nix::fcntl::F_SETPIPE_SZ(4096)).unwrap();
        let mut launch = Guest::tiny(&[]);
        launch.command.stdout(writer);
        let mut guest = launch.start();
        eventually("the start", || guest.api().status().ok());
        guest.send("ffzp");
        eventually("the VM's end", || (!guest.socket().exists()).then_some(()));
        assert_eq!(Stream::collect(reader).until("z").len(), 1 + 2 * 5001);
        assert_eq!(guest.wait(), Some(0));
    });
}
