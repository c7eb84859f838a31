//! Files that a command reads before it starts: FIFOs that nobody writes to, and JSON with comments.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use integration::{Guest, Launch, cryptvmm, eventually, exchange, sh, stdout_of, tiny};
use nix::sys::signal::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::assert_refused;

/// Has `fifo`, the guest `tiny`, an encrypted `disk` whose identity is lost, and `vm.json` for those.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let to = format!("--to={}", control::Identity::generate().1);
    stdout_of(cryptvmm(&["disk", "create", "disk", "--size=1M", &to]).current_dir(&folder));
    sh(&format!("mkfifo '{}/fifo'", folder.path().display()));
    fs::write(folder.path().join("tiny"), tiny::kernel()).unwrap();
    let drive = json!({"drive_id": "a", "path_on_host": "disk", "is_root_device": false});
    let machine = json!({"boot-source": {"kernel_image_path": "tiny"}, "drives": [drive]});
    fs::write(folder.path().join("vm.json"), machine.to_string()).unwrap();
    folder
}

fn start(folder: &TempDir, line: &str) -> Guest {
    let mut command = cryptvmm(&line.split(' ').collect::<Vec<_>>());
    command.current_dir(folder);
    Launch::at(command, &folder.path().join("api")).start()
}

fn wait_until_it_polls(process: &Guest) {
    let polls = |task: fs::DirEntry| {
        fs::read_to_string(task.path().join("wchan")).is_ok_and(|place| place.contains("poll"))
    };
    let tasks = || fs::read_dir(process.proc("task")).unwrap().flatten();
    eventually("the wait", || tasks().any(polls).then_some(()));
}

#[test]
fn a_signal_ends_the_wait_for_a_fifo_in_every_command() {
    let folder = folder();
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        for line in [
            "run --kernel=tiny --disk=disk --identity=fifo",
            "run --kernel=tiny --disk=disk --identity=-",
            "run --kernel=tiny --disk=disk --disk-passphrase-file=fifo",
            "--no-api --config-file=vm.json --identity=fifo",
            "--no-api --config-file=fifo",
            "--api-sock=api --metadata=fifo",
            "disk create new --size=1M --passphrase-file=fifo",
            "signer serve --socket=signer --key=fifo",
        ] {
            let mut process = start(&folder, line);
            wait_until_it_polls(&process);
            process.signal(signal);
            assert!(matches!(process.wait(), None | Some(1)), "{line}");
            let messages = process.messages.text();
            assert!(
                messages.is_empty() || messages.contains("a signal"),
                "{messages}"
            );
        }
    }
}

#[test]
fn a_signal_ends_a_request_that_waits_for_the_identity() {
    let folder = folder();
    let mut vm = start(&folder, "--api-sock=api --identity=fifo").serving();
    vm.ask("PUT /boot-source", json!({"kernel_image_path": "tiny"}));
    let drive = json!({"drive_id": "a", "path_on_host": "disk", "is_root_device": false});
    vm.ask("PUT /drives/a", drive);
    let (socket, body) = (vm.socket(), r#"{"action_type": "InstanceStart"}"#);
    let request = std::thread::spawn(move || exchange(&socket, "PUT /actions", body));
    // This returns once the VMM has opened the other end.
    let _silent_writer = fs::File::create(folder.path().join("fifo")).unwrap();
    vm.signal(Signal::SIGUSR1);
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait(), Some(1));
    assert!(!matches!(request.join().unwrap(), Ok((204, ..))));
}

#[test]
fn a_fifo_is_read_whole_when_its_writer_comes_late() {
    let folder = folder();
    let mut run = start(&folder, "run --kernel=tiny --disk=disk --identity=fifo");
    wait_until_it_polls(&run);
    let stranger = control::Identity::generate_file().0;
    fs::write(folder.path().join("fifo"), stranger).unwrap();
    assert_eq!(run.wait(), Some(1));
    assert!(
        run.messages
            .text()
            .contains("not encrypted to the identity")
    );
}

#[test]
fn a_signal_ends_the_prompt_for_a_passphrase_and_leaves_the_terminal_as_it_was() {
    let folder = folder();
    let locked = control::Recipients::passphrase("word".into()).encrypt(b"");
    fs::write(folder.path().join("locked"), locked.unwrap()).unwrap();
    let pty = nix::pty::openpty(None, None).unwrap();
    let mode = || nix::sys::termios::tcgetattr(&pty.slave).unwrap();
    let before = mode();
    let mut command = Command::new("setsid");
    command.arg("--ctty").arg(&integration::built().binary);
    command.args(["run", "--kernel=tiny", "--disk=disk", "--identity=locked"]);
    let mut launch = Launch::at(command, Path::new(""));
    launch.command.current_dir(&folder);
    launch
        .command
        .stdin(Stdio::from(pty.slave.try_clone().unwrap()));
    let mut run = launch.start();
    eventually("the prompt", || (mode() != before).then_some(()));
    run.signal(Signal::SIGTERM);
    assert_eq!((run.wait(), mode()), (Some(1), before));
}

#[test]
fn a_comment_in_a_json_file_and_a_file_with_no_end_are_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let socket = file.path().with_extension("sock");
    for flag in ["--config-file", "--metadata"] {
        let reading = |path: &Path| {
            let mut command = cryptvmm(&[flag]);
            command.arg(path).arg("--api-sock").arg(&socket);
            command
        };
        for (text, words) in [
            ("// mine\n{}", "line 1 has a comment"),
            ("{\n# mine\n}", "line 2 has a comment"),
        ] {
            fs::write(&file, text).unwrap();
            assert_refused(&mut reading(file.path()), 1, &[words]);
        }
        assert_refused(&mut reading("/dev/zero".as_ref()), 1, &["it is over"]);
    }
}
