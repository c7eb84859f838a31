//! `cryptvmm lab`

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Stdio;

use integration::{cryptvmm, eventually, in_lab, tiny};

use crate::assert_refused;

#[test]
#[ignore = "test-lab"]
fn streams_arguments_environment_and_status_pass_through() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("a folder, é");
    fs::create_dir(&folder).unwrap();
    let mut input = vec![0; 300_000];
    fastrand::Rng::with_seed(13).fill(&mut input);
    fs::write(folder.join("input"), &input).unwrap();

    let script = r#"cat; printf '%s|' "$@" "$GREETING" >/dev/stderr; test -c /dev/kvm && echo kept >inside
        touch ../outside; touch /usr/outside 2>/dev/null && exit; sleep 999 & exit 42"#;
    let mut lab = cryptvmm(&[
        "lab",
        "--retries=2",
        "--",
        "sh",
        "-c",
        script,
        "sh",
        "it's",
        "",
        "--a b",
    ]);
    lab.current_dir(&folder)
        .env("GREETING", "two\nlines")
        .stdin(File::open(folder.join("input")).unwrap());
    let output = lab.output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(42), "{messages}");
    assert!(output.stdout == input);
    assert!(messages.contains("it's||--a b|two\nlines|"), "{messages}");
    assert_eq!(fs::read(folder.join("inside")).unwrap(), b"kept\n");
    assert!(!parent.path().join("outside").exists());
}

#[test]
#[ignore = "test-lab"]
fn a_missing_command_a_late_one_and_a_dead_lab_are_told_apart() {
    assert_refused(
        &mut cryptvmm(&["lab", "--", "no-such-program"]),
        127,
        &["no-such-program"],
    );
    assert_refused(
        &mut cryptvmm(&["lab", "--timeout=1", "--", "sleep", "999"]),
        1,
        &["still running"],
    );
    let mut crash = cryptvmm(&[
        "lab",
        "--retries=1",
        "--",
        "sh",
        "-c",
        "echo c >/proc/sysrq-trigger",
    ]);
    assert_refused(
        &mut crash,
        1,
        &[
            "Starting the lab again",
            "error: the lab died",
            "Kernel panic",
        ],
    );
}

#[test]
#[ignore = "test-full"]
fn a_lab_with_no_heartbeat_counts_as_frozen() {
    assert_refused(
        &mut cryptvmm(&["lab", "--", "sh", "-c", "kill -STOP -1; sleep 999"]),
        1,
        &["it froze"],
    );
}

#[test]
#[ignore = "test-lab"]
fn a_closed_pipe_ends_the_lab() {
    let mut lab = cryptvmm(&["lab", "--", "yes"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    lab.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    assert_eq!(lab.wait().unwrap().code(), Some(1));
}

#[test]
#[ignore = "test-lab"]
fn an_api_socket_works_in_the_shared_folder() {
    in_lab(|| {
        fs::write("tiny", tiny::kernel()).unwrap();
        let run = || cryptvmm(&["run", "--kernel=tiny", "--api-sock=vm.sock"]);
        // The second start finds what the first, killed, left behind.
        for is_killed in [true, false] {
            let mut vm = run().stdin(Stdio::piped()).spawn().unwrap();
            eventually("the API", || control::Client::new("vm.sock").status().ok());
            assert_refused(&mut run(), 1, &["a running process is listening"]);
            if is_killed {
                vm.kill().unwrap();
            } else {
                vm.stdin.take().unwrap().write_all(b"p").unwrap();
            }
            vm.wait().unwrap();
            assert_eq!(fs::symlink_metadata("vm.sock").is_ok(), is_killed);
        }
    });
}
