//! Locks and unlocks, with Debian's `age` as the maker of keys.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use integration::{Guest, cryptvmm, eventually, fetch, in_lab, sh, stdout_of};
use nix::libc;
use nix::sys::signal::Signal;

use crate::assert_refused;

/// Makes the identity file `name`, and returns the flag for its recipient.
fn lock_to(name: &str) -> String {
    let recipient = sh(&format!("age-keygen -o {name}; age-keygen -y {name}"));
    format!("--lock-to={}", recipient.trim())
}

fn ctl(guest: &Guest, arguments: &[&str]) -> Command {
    let mut command = cryptvmm(&["ctl", "--api-sock"]);
    command.arg(guest.socket()).args(arguments);
    command
}

fn unlock(guest: &Guest) {
    stdout_of(&mut ctl(guest, &["unlock", "--identity=key"]));
}

fn until_locked(guest: &Guest) {
    eventually("the lock", || guest.status().locked.then_some(()));
}

#[test]
#[ignore = "test-full"]
fn linux_goes_on_after_locks_under_load_with_its_data_its_devices_and_its_clock() {
    in_lab(|| {
        sh("truncate -s 8M disk");
        let arguments = [
            "--cpus=2",
            "--clear-pages=40000",
            "--disk=disk",
            &lock_to("key"),
        ];
        let mut guest = Guest::linux(&arguments).with_tap().start().booted();
        let sum = guest.shell("head -c 4m /dev/urandom | tee /tmp/data | md5sum");
        guest.shell("dmesg -c >/dev/null");
        guest.api().resize(4096).unwrap();
        guest.shell(
            "(until [ -e /tmp/stop ]; do dd if=/tmp/data of=/dev/vda bs=1M oflag=direct status=none; \
             dd if=/dev/vda bs=1M count=4 iflag=direct status=none | md5sum; done >/tmp/sums 2>&1; \
             touch /tmp/done) & true",
        );
        let lag = |guest: &mut Guest| {
            let seconds: u64 = guest.shell("date +%s").parse().unwrap();
            SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap()
                .as_secs()
                .abs_diff(seconds)
        };

        let page = fetch("/").unwrap();
        for round in 0..12 {
            let during = std::thread::spawn(|| fetch("/").unwrap());
            stdout_of(&mut ctl(&guest, &["lock"]));
            let status = guest.status();
            assert!(status.locked && status.warm_keys == 0, "{status:?}");
            if round == 0 {
                // Longer than the guest's watchdogs allow.
                std::thread::sleep(Duration::from_secs(30));
                guest.until_at_rest();
                assert_eq!(
                    (guest.status().faults, guest.status().resident),
                    (status.faults, 0)
                );
            }
            unlock(&guest);
            assert_eq!(during.join().unwrap(), page);
            stdout_of(&mut ctl(&guest, &[["seal", "rekey"][round % 2]]));
        }
        let sums = guest
            .shell("touch /tmp/stop; until [ -e /tmp/done ]; do sleep 1; done; sort -u /tmp/sums");
        assert_eq!(sums.lines().next(), Some(&*sum));
        assert_eq!(sums.matches(" -").count(), 1, "{sums}");
        assert!(lag(&mut guest) < 15);
        assert_eq!(
            guest.shell("dmesg | grep -E 'soft lockup|detected stall|I/O error|Call Trace'"),
            ""
        );
        guest.send("poweroff\n");
        assert_eq!(guest.wait(), Some(0));
    });
}

#[test]
#[ignore = "test-lab"]
fn only_the_right_identity_unlocks_however_it_is_given() {
    in_lab(|| {
        let mut guest = Guest::tiny(&[&lock_to("key"), &lock_to("spare")]).start();
        lock_to("stranger");
        "wx".chars().for_each(|command| guest.order(command));
        let identity = fs::read_to_string("key").unwrap();
        fs::write(
            "windows",
            format!("\u{feff}{}", identity.replace('\n', "\r\n")),
        )
        .unwrap();
        let mut recipient = age::scrypt::Recipient::new("open sesame".into());
        recipient.set_work_factor(2);
        fs::write(
            "key.age",
            age::encrypt(&recipient, identity.as_bytes()).unwrap(),
        )
        .unwrap();
        fs::write("passphrase", "open sesame\r\n").unwrap();
        assert!(stdout_of(&mut ctl(&guest, &["status"])).contains("ready"));
        assert_refused(
            &mut ctl(&guest, &["unlock", "--identity=key"]),
            1,
            &["not locked"],
        );

        guest.api().lock().unwrap();
        guest.api().lock().unwrap();
        guest.send("c");
        for (arguments, words) in [
            (
                &["--identity=stranger"][..],
                "not the identity of any recipient that --lock-to or",
            ),
            (&["--identity=passphrase"], "not an age identity"),
            (&["--identity=missing"], "identity missing: No such file"),
            (&["--identity=key.age"], "--passphrase-file"),
            (
                &["--identity=key.age", "--passphrase-file=key"],
                "passphrase is wrong",
            ),
        ] {
            assert_refused(ctl(&guest, &["unlock"]).args(arguments), 1, &[words]);
        }
        assert_refused(&mut ctl(&guest, &["seal"]), 1, &["locked"]);
        assert!(guest.api().unlock(&[0; 32]).is_err());
        assert!(guest.status().locked && guest.console.text() == ">wx");

        for arguments in [
            &["--identity=spare"][..],
            &["--identity=windows"],
            &["--identity=key.age", "--passphrase-file=passphrase"],
            &["--identity=-"],
        ] {
            let stdin = fs::File::open("key").unwrap();
            stdout_of(ctl(&guest, &["unlock"]).args(arguments).stdin(stdin));
            guest.order('y');
            guest.signal(Signal::SIGUSR1);
            until_locked(&guest);
        }

        // With no cryptvmm at all on the side of the identity.
        fs::write("wrapped", guest.api().wrapped_key().unwrap()).unwrap();
        let key = hex::decode(sh("age --decrypt --identity key wrapped")).unwrap();
        guest.api().unlock(&key).unwrap();
        guest.send("cp");
        assert_eq!(
            (guest.wait(), guest.console.text()),
            (Some(0), ">wxcyyyyc".into())
        );
    });
}

#[test]
#[ignore = "test-lab"]
fn a_lock_at_any_instruction_loses_nothing() {
    in_lab(|| {
        let (identity, recipient) = control::Identity::generate();
        let mut guest = Guest::tiny(&["--clear-pages=128", "--lock-to", &recipient]).start();
        guest.order('x');
        guest.send("wfcyfwcy");
        let (api, mut locks) = (guest.api(), 0);
        while guest.console.text().matches(['y', '!']).count() < 2 {
            api.lock().unwrap();
            let key = identity.unwrap(&api.wrapped_key().unwrap()).unwrap();
            api.unlock(&key).unwrap();
            std::thread::sleep(Duration::from_millis(20));
            locks += 1;
        }
        let dots = ".".repeat(5000);
        assert!(guest.console.text() == format!(">xw{dots}fcy{dots}fwcy"));
        assert!(locks > 3);
    });
}

#[test]
#[ignore = "test-lab"]
fn it_locks_itself_when_the_pings_stop_and_any_wipe_ends_a_locked_vm() {
    in_lab(|| {
        const PERIOD: Duration = Duration::from_secs(10);
        let recipient = lock_to("key");
        let mut guest = Guest::tiny(&[&recipient, "--lock-unless-pinged=10s"]).start();
        guest.console.until(">");
        let start = Instant::now();
        while start.elapsed() < 2 * PERIOD {
            stdout_of(&mut ctl(&guest, &["ping"]));
            assert!(!guest.status().locked);
        }
        for _ in 0..2 {
            guest.messages.until("the VM is locked, for no ping came");
            assert!(guest.status().locked);
            unlock(&guest);
            guest.order('x');
        }
        guest.signal(Signal::SIGSTOP);
        std::thread::sleep(PERIOD);
        guest.signal(Signal::SIGCONT);
        guest.messages.until("the VM is locked, for no ping came");

        for signal in [None, Some(Signal::SIGUSR2), Some(Signal::SIGTERM)] {
            let mut guest = Guest::tiny(&[&recipient]).start();
            guest.order('w');
            guest.api().lock().unwrap();
            match signal {
                Some(signal) => guest.signal(signal),
                None => drop(stdout_of(&mut ctl(&guest, &["wipe"]))),
            }
            assert_eq!(guest.wait(), Some(1));
            assert!(guest.messages.text().contains("keys and Clear were wiped"));
            assert!(!guest.socket().exists());
        }
    });
}

#[test]
#[ignore = "test-lab"]
fn with_no_recipient_a_lock_is_refused_and_the_status_says_so_beforehand() {
    in_lab(|| {
        let mut guest = Guest::tiny(&["--seal-idle-after=1s", "--clear-pages=4096"]).start();
        guest.order('w');
        assert!(!guest.status().can_lock);
        assert!(stdout_of(&mut ctl(&guest, &["status"])).contains("a lock would be refused"));
        assert_refused(&mut ctl(&guest, &["lock"]), 1, &["without --lock-to"]);
        assert_refused(&mut ctl(&guest, &["ping"]), 1, &["--lock-unless-pinged"]);
        guest.signal(Signal::SIGUSR1);
        guest.messages.until("SIGUSR1 did not lock");

        // Clear has room for all, and yet only the guest's code and page tables stay.
        eventually("idle pages to be sealed", || {
            (guest.status().resident < 16).then_some(())
        });
        guest.order('c');
        assert_eq!(guest.console.text(), ">wc");
    });
}

/// Runs the pattern guest on a disk whose writes can be made to hang, and hangs one.
fn stuck_on_its_disk(recipient: &str) -> (Guest, impl Fn() + use<>) {
    let kernel = images::PatternGuest::new(16 << 20).unwrap().kernel();
    fs::write("kernel", kernel).unwrap();
    let device = sh(
        "mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
        echo +io >/sys/fs/cgroup/cgroup.subtree_control; mkdir -p /sys/fs/cgroup/slow
        truncate -s 1M /run/disk; losetup --find --show /run/disk",
    );
    let mut command = cryptvmm(&["run", "--kernel=kernel", "--memory=16M", recipient]);
    command.args(["--disk", device.trim()]);
    let mut guest = integration::Launch::new(command).start();
    guest.console.until(".");

    let number = sh(&format!("stat -c %Hr:%Lr {device}"));
    let in_flight = format!("/sys/dev/block/{}/inflight", number.trim());
    let limit = move |rate| {
        fs::write(
            "/sys/fs/cgroup/slow/io.max",
            format!("{} wbps={rate}", number.trim()),
        )
        .unwrap();
    };
    limit("2");
    let process = guest.proc("").file_name().unwrap().to_owned();
    fs::write(
        "/sys/fs/cgroup/slow/cgroup.procs",
        process.as_encoded_bytes(),
    )
    .unwrap();
    let sleeps_in_io = || {
        let calls = [libc::SYS_io_getevents, libc::SYS_pwrite64].map(|call| format!("{call} "));
        guest.threads().into_iter().find_map(|thread| {
            let call =
                fs::read_to_string(guest.proc(&format!("task/{}/syscall", thread.id))).ok()?;
            let is_io = calls.iter().any(|number| call.starts_with(number));
            is_io.then(|| thread.field("voluntary_ctxt_switches").to_owned())
        })
    };
    // A thread that sleeps on while the device has nothing to do is held by the limit.
    eventually("the write to hang", || {
        let before = sleeps_in_io()?;
        let counts = fs::read_to_string(&in_flight).unwrap();
        let is_idle = counts.split_whitespace().all(|count| count == "0");
        (is_idle && sleeps_in_io()? == before).then_some(())
    });
    (guest, move || limit("max"))
}

#[test]
#[ignore = "test-lab"]
fn stuck_disk_io_holds_up_neither_a_lock_nor_a_wipe_and_its_write_is_not_lost() {
    in_lab(|| {
        let recipient = lock_to("key");
        let (guest, release) = stuck_on_its_disk(&recipient);
        let lock = || {
            let left = guest.api().lock().unwrap_err().to_string();
            assert!(
                left.contains("a write to the plain disk /dev/loop"),
                "{left}"
            );
        };
        lock();
        assert!(
            guest.status().locked && guest.status().resident > 0,
            "a buffer is out"
        );
        assert!(stdout_of(&mut ctl(&guest, &["status"])).contains("pages of I/O that is stuck"));
        unlock(&guest);

        // A snapshot waits for the disk, and a lock overtakes it.
        guest.ask("PATCH /vm", r#"{"state": "Paused"}"#);
        let files = crate::snapshots::files("/run/").to_string();
        let mut saving = UnixStream::connect(guest.socket()).unwrap();
        let head = "PUT /snapshot/create HTTP/1.1\r\nHost: vm\r\nConnection: close";
        let len = files.len();
        write!(saving, "{head}\r\nContent-Length: {len}\r\n\r\n{files}").unwrap();
        guest.until_at_rest();
        lock();
        let reply = std::io::read_to_string(saving).unwrap();
        assert!(
            reply.contains(" 400 ") && reply.contains("locked"),
            "{reply}"
        );
        unlock(&guest);
        guest.ask("PATCH /vm", r#"{"state": "Resumed"}"#);
        release();
        // The guest reads back what it wrote.
        let rounds = guest.console.text().len();
        eventually("more rounds", || {
            (guest.console.text().len() > rounds + 3).then_some(())
        });
        assert!(!guest.console.text().contains('!'));
        drop(guest);

        // The write lands whole while the VM stays locked, and the next lock finds nothing left.
        let (guest, release) = stuck_on_its_disk(&recipient);
        guest.api().lock().unwrap_err();
        lands_whole(release, || {
            eventually("the write", || guest.api().lock().ok())
        });
        eventually("its buffer", || {
            (guest.status().resident == 0).then_some(())
        });
        drop(guest);

        let (mut guest, release) = stuck_on_its_disk(&recipient);
        let left = guest.api().wipe().unwrap_err().to_string();
        assert!(left.contains("a write to the plain disk"), "{left}");
        guest.messages.until("keys and Clear were wiped");
        assert!(guest.messages.text().contains("is stuck"));
        lands_whole(release, || assert_eq!(guest.wait(), Some(1)));
    });
}

/// Lets a stuck write go, and checks that it has put data on the disk and no zeros.
fn lands_whole(release: impl Fn(), wait: impl FnOnce()) {
    const FILLER: u8 = 0xEE;
    let file = fs::File::options().write(true).open("/run/disk").unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, &vec![FILLER; 1 << 20], 0).unwrap();
    release();
    wait();
    let disk = fs::read("/run/disk").unwrap();
    assert!(
        disk.iter().any(|&byte| byte != FILLER),
        "nothing has landed"
    );
    assert!(!disk.chunks(512).any(|sector| sector == [0; 512]));
}
