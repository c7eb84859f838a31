//! A program behaves as usual, or is refused.

use std::fs;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use control::Client;
use integration::exec::{compile, under};
use integration::{built, cryptvmm, eventually, role, run_in_lab, sh, stdout_of};
use nix::sys::signal::Signal;

use super::pattern::Pattern;
use super::{SMALLEST, on_a_fit_host};
use crate::assert_refused;

fn compile_the_cases(folder: &Path) {
    compile(folder, "plugin", &["-shared", "-fPIC"]);
    compile(folder, "behaviour", &[]);
    compile(folder, "model", &[]);
}

fn run_every_case(folder: &Path, steps: &str, start: impl Fn(&Path) -> Command) {
    let [behaviour, model] = ["behaviour", "model"].map(|name| folder.join(name));
    let cases = stdout_of(&mut Command::new(&behaviour));
    assert!(cases.lines().count() > 10);
    for case in cases.lines() {
        let said = stdout_of(start(&behaviour).arg(case).current_dir(folder));
        assert_eq!(said, "passed\n", "{case}");
    }
    for seed in ["1", "2"] {
        assert_eq!(
            stdout_of(start(&model).args([seed, steps])),
            "the model holds\n"
        );
    }
}

#[test]
fn threads_signals_fork_exec_and_every_change_of_mappings_work_as_usual() {
    on_a_fit_host(|folder| {
        compile_the_cases(folder);
        for flags in [&[], SMALLEST] {
            run_every_case(folder, "1500", |program| under(flags, program));
        }
    });
}

#[test]
#[ignore = "test-full"]
fn they_do_for_an_ordinary_user_on_the_labs_kernel_who_is_refused_once_there_is_swap() {
    if role().is_none() {
        return run_in_lab("lab", |lab| compile_the_cases(&lab.folder));
    }
    sh(&format!(
        "mkdir -m 777 /run/user; cp * '{}' /run/user; chmod a+rx /run/user/*",
        built().binary.display()
    ));
    let as_user = |flags: &[&str], program: &Path| {
        let mut command = Command::new("setpriv");
        command.args([
            "--reuid=1234",
            "--regid=1234",
            "--clear-groups",
            "./cryptvmm",
            "exec",
        ]);
        command
            .args(flags)
            .arg(program)
            .current_dir("/run/user")
            .env("HOME", "/run/user");
        command
    };
    let refused = |words| assert_refused(&mut as_user(SMALLEST, "true".as_ref()), 1, words);
    refused(&["/dev/userfaultfd", "doctor"]);
    sh("chmod 666 /dev/userfaultfd");
    run_every_case("/run/user".as_ref(), "300", |program| {
        as_user(SMALLEST, program)
    });
    sh(
        "truncate -s 16M /run/swap; swap=$(losetup --find --show /run/swap); mkswap $swap; swapon $swap",
    );
    refused(&["swap", "ulimit -l unlimited"]);
    let model = stdout_of(under(SMALLEST, "/run/user/model").args(["3", "100"]));
    assert_eq!(model, "the model holds\n", "root may lock");
}

#[test]
fn statuses_signals_arguments_and_the_environment_pass_through() {
    on_a_fit_host(|_| {
        let sh = |script| under(SMALLEST, "sh").args(["-c", script]).output().unwrap();
        assert_eq!(sh("exit 42").status.code(), Some(42));
        assert_eq!(
            sh("kill -USR1 $$").status.signal(),
            Some(Signal::SIGUSR1 as i32)
        );
        let mut echo = under(SMALLEST, "sh");
        echo.args(["-c", "echo \"$0|$1|$MINE\"", "--clear-pages", "é b"]);
        assert_eq!(
            stdout_of(echo.env("MINE", "kept")),
            "--clear-pages|é b|kept\n"
        );
        // Their pager's thread shows that children stay protected, however they are started.
        let threads = "cat /proc/self/task/*/comm";
        for script in ["env -i sh -c \"$0\"", "LD_PRELOAD=libm.so.6 sh -c \"$0\""] {
            let threads = threads.replace("self", "$$");
            let said = |flags| stdout_of(under(flags, "sh").args(["-c", script, &threads]));
            assert_eq!(
                (said(SMALLEST), said(&[])),
                ("sh\ncryptvmm-pager\n".into(), "sh\n".into())
            );
        }
    });
}

#[test]
fn a_program_that_cannot_be_protected_is_refused_with_the_reason() {
    on_a_fit_host(|folder| {
        let fixed = compile(folder, "behaviour", &["-static", "-w"]);
        let mut setuid = Command::new("install");
        stdout_of(
            setuid
                .args(["-m4755", "/bin/echo", "setuid"])
                .current_dir(folder),
        );
        for (program, reason) in [
            (fixed, "statically linked"),
            (folder.join("setuid"), "setuid or"),
        ] {
            assert!(
                !stdout_of(&mut Command::new(&program)).is_empty(),
                "the control"
            );
            assert_refused(&mut under(SMALLEST, &program), 1, &[reason]);
            assert_refused(under(SMALLEST, "env").arg(&program), 126, &[reason]);
        }
        assert_refused(
            &mut under(SMALLEST, "no-such-program"),
            127,
            &["no-such-program"],
        );
        assert_refused(&mut under(SMALLEST, folder), 126, &["Permission denied"]);
        assert_refused(
            &mut under(&["--clear-pages=64"], "true"),
            2,
            &["at least 128"],
        );
        assert_refused(
            &mut under(&["--api-sock=/no/such/sock"], "true"),
            1,
            &["/no/such/sock"],
        );
    });
}

#[test]
fn the_child_of_a_raw_fork_crashes_and_does_not_run_on_zeros() {
    let script = "import ctypes, os; child = ctypes.CDLL(None).syscall(57)
print(os.waitpid(child, 0)[1] & 127) if child else os._exit(0)";
    on_a_fit_host(|_| {
        let signal = |flags| stdout_of(under(flags, "/usr/bin/python3").args(["-c", script]));
        assert_eq!([signal(&[]), signal(SMALLEST)], ["0\n", "11\n"]);
    });
}

/// In the lab, since many hosts forbid io_uring.
#[test]
#[ignore = "test-lab"]
fn pins_that_fit_in_clear_are_worked_around_and_more_end_the_program_with_a_message() {
    if role().is_none() {
        return run_in_lab("lab", |lab| drop(compile(&lab.folder, "pin", &[])));
    }
    for (flags, pages) in [(&[][..], "300"), (SMALLEST, "32")] {
        assert_eq!(stdout_of(under(flags, "./pin").arg(pages)), "passed\n");
    }
    let words = ["pinned for I/O", "a larger Clear"];
    assert_refused(under(SMALLEST, "./pin").arg("300"), 1, &words);
}

/// The frames of a process's paged mappings and of its pool, by the kernel's account.
fn frames_of(process: u32) -> usize {
    let smaps = fs::read_to_string(format!("/proc/{process}/smaps")).unwrap();
    let paged = crate::parse_mappings(&smaps)
        .into_iter()
        .filter(|m| m.flags.contains(" um "));
    paged.map(|mapping| mapping.resident_pages).sum()
}

#[test]
fn the_api_counts_resizes_and_seals_every_process_and_ends_with_the_last() {
    on_a_fit_host(|folder| {
        Pattern::compile(folder);
        let mut pattern = Pattern::start(&["--clear-pages=8MiB", "--api-sock=sock"], folder, "a");
        let (socket, first) = (folder.join("sock"), pattern.program.child.id());
        let api = Client::new(&socket);
        let status = api.status().unwrap();
        assert!(
            status.pages == 2048 && status.peak <= 2048 && status.crypt > 3000,
            "{status:?}"
        );
        assert!((1500..=2048).contains(&frames_of(first)));
        assert_refused(
            &mut under(&["--api-sock", socket.to_str().unwrap()], "true"),
            1,
            &["listening"],
        );

        api.resize(200).unwrap();
        pattern.order("v");
        assert!(frames_of(first) <= 200 && api.status().unwrap().peak <= 200);
        assert!(
            api.resize(127)
                .unwrap_err()
                .to_string()
                .contains("at least 128")
        );
        let ctl = |action| {
            let mut command = cryptvmm(&["ctl", action, "--api-sock"]);
            command.arg(&socket);
            command
        };
        assert_refused(&mut ctl("lock"), 1, &["--lock-to"]);

        pattern.order("f");
        let children = fs::read_to_string(format!("/proc/{first}/task/{first}/children"));
        let child = children.unwrap().trim().parse().unwrap();
        api.resize(128).unwrap();
        pattern.order("v");
        assert!((50..=128).contains(&frames_of(child)) && api.status().unwrap().crypt > 11_000);
        stdout_of(&mut ctl("seal"));
        assert!(api.status().unwrap().resident <= 1);

        pattern.program.signal(Signal::SIGKILL);
        pattern.program.child.wait().unwrap();
        pattern.order("e");
        assert_eq!(api.status().unwrap().pages, 128);
        pattern.tell("\n");
        eventually("the end of the server", || (!socket.exists()).then_some(()));
    });
}

#[test]
fn damaged_ciphertext_ends_the_program_with_a_message() {
    on_a_fit_host(|folder| {
        Pattern::compile(folder);
        let mut pattern = Pattern::start(SMALLEST, folder, "a");
        let proc = Path::new("/proc").join(pattern.program.child.id().to_string());
        let mappings = crate::parse_mappings(&fs::read_to_string(proc.join("smaps")).unwrap());
        let arena = mappings
            .iter()
            .max_by_key(|mapping| mapping.resident_pages)
            .unwrap();
        let memory = fs::File::options()
            .write(true)
            .open(proc.join("mem"))
            .unwrap();
        memory
            .write_all_at(b"damaged", arena.start + 2000 * 4096)
            .unwrap();
        pattern.tell("vq");
        assert_eq!(pattern.program.child.wait().unwrap().code(), Some(1));
        pattern.program.messages.until("failed authentication");
        assert_eq!(pattern.said.text(), "ready\n");
    });
}
