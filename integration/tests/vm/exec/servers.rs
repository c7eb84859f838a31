//! Servers, their limits and their sandboxes work as usual, or the user is told why not.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use integration::exec::{compile, under};
use integration::{role, run_in_lab, stdout_of};

use super::{SMALLEST, on_a_fit_host};
use crate::assert_refused;

const PROGRAMS: [&str; 2] = ["mappings", "servers"];

fn run_every_case(folder: &Path) {
    for program in PROGRAMS.map(|name| folder.join(name)) {
        let cases = stdout_of(&mut Command::new(&program));
        assert!(cases.lines().count() >= 10);
        for (case, flags) in cases
            .lines()
            .flat_map(|case| [(case, &[][..]), (case, SMALLEST)])
        {
            let said = stdout_of(under(flags, &program).arg(case).current_dir(folder));
            assert_eq!(said, "passed\n", "{case} {flags:?}");
        }
    }
}

#[test]
fn limits_filters_waits_and_awkward_mappings_work_as_usual() {
    on_a_fit_host(|folder| {
        PROGRAMS
            .iter()
            .for_each(|name| drop(compile(folder, name, &[])));
        run_every_case(folder);
    });
}

#[test]
#[ignore = "test-full"]
fn they_do_on_the_labs_kernel() {
    match role() {
        Some(_) => run_every_case(&std::env::current_dir().unwrap()),
        None => run_in_lab("lab", |lab| {
            PROGRAMS
                .iter()
                .for_each(|name| drop(compile(&lab.folder, name, &[])));
        }),
    }
}

#[test]
fn a_daemon_with_no_stderr_still_tells_the_user_what_it_cannot_do() {
    on_a_fit_host(|folder| {
        let (daemon, log) = (compile(folder, "daemon", &[]), folder.join("log"));
        for (case, words) in [
            ("descriptors", "child of fork, with RLIMIT_NOFILE at 0"),
            ("filter", "leave it access to userfaultfd"),
            ("exec", "will not run /sbin/ldconfig unprotected"),
        ] {
            stdout_of(Command::new(&daemon).arg(case.replace("exec", "filter")));
            // The user's stderr is a pipe, and then a file.
            assert_refused(under(SMALLEST, &daemon).arg(case), 1, &[words]);
            let status = under(SMALLEST, &daemon)
                .arg(case)
                .stderr(File::create(&log).unwrap())
                .status();
            let logged = fs::read_to_string(&log).unwrap();
            assert!(
                status.unwrap().code() == Some(1) && logged.contains(words),
                "{case}: {logged}"
            );
        }
    });
}

#[test]
fn ldd_lists_a_programs_own_libraries_and_strace_ends() {
    on_a_fit_host(|_| {
        let names = |flags| {
            let said = stdout_of(under(flags, "ldd").arg("/bin/true"));
            Vec::from_iter(
                said.lines()
                    .map(|line| line.split(" (").next().unwrap().to_owned()),
            )
        };
        assert_eq!(names(SMALLEST), names(&[]));
        let traced = ["-o", "/dev/null", "echo", "traced"];
        assert_eq!(
            stdout_of(under(SMALLEST, "strace").args(traced)),
            "traced\n"
        );
    });
}

#[test]
fn a_job_that_ends_leaves_no_memory_or_mappings_behind() {
    on_a_fit_host(|folder| {
        let growth = compile(folder, "growth", &[]);
        for (job, small) in [("children", 20), ("generations", 15), ("places", 300)] {
            let [before, after] = [small, 10 * small].map(|count| {
                let said = stdout_of(under(SMALLEST, &growth).args([job, &count.to_string()]));
                Vec::from_iter(
                    said.split_whitespace()
                        .map(|number| number.parse::<u64>().unwrap()),
                )
            });
            // A few shards of the arena come and go, each with 16 MiB of addresses and six mappings.
            let slack = match job {
                "generations" => [16 << 10, 128 << 10, 48],
                _ => [3 << 10, 1 << 10, 8],
            };
            for nth in 0..3 {
                assert!(
                    after[nth] <= before[nth] + slack[nth],
                    "{job}: {before:?} {after:?}"
                );
            }
        }
    });
}

#[test]
fn a_socket_is_not_lent_pages_and_private_zeros_are_encrypted() {
    let script = "import mmap, socket
try: socket.socket().setsockopt(socket.SOL_SOCKET, 60, 1); print('lends', end=' ')
except OSError: print('copies', end=' ')
zeros = open('/dev/zero', 'r+b'); own = mmap.mmap(zeros.fileno(), 4096, mmap.MAP_PRIVATE)
print('plain' if any('rw-p' in line and '/dev/zero' in line for line in open('/proc/self/maps')) else 'paged')";
    on_a_fit_host(|_| {
        let said = |flags| stdout_of(under(flags, "/usr/bin/python3").args(["-c", script]));
        assert_eq!(
            [said(&[]), said(SMALLEST)],
            ["lends plain\n", "copies paged\n"]
        );
    });
}
