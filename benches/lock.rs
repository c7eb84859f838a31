//! How long a user waits for `cryptvmm ctl lock`, `unlock` and `wipe`, from the command's start to its
//! exit. The baseline is `ctl status`, which does no work.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use benches::{Samples, Table};
use integration::exec::under;
use integration::signer::{Daemon, Keyring, RSA};
use integration::{Guest, cryptvmm, eventually, role, stdout_of};

const ROUNDS: usize = 9;
const COLUMNS: [&str; 5] = ["What", "Status, ms", "Lock, ms", "Unlock, ms", "Wipe, ms"];

/// `start` gives a new one to lock, with its Clear full, and its socket.
fn row<T>(table: &mut Table, name: &str, start: impl Fn() -> (T, PathBuf)) {
    let mut all = <[Samples; 4]>::default();
    for _ in 0..ROUNDS {
        let (_running, socket) = start();
        let commands = ["status", "lock", "unlock --identity=identity", "wipe"];
        for (samples, words) in all.iter_mut().zip(commands) {
            let mut ctl = cryptvmm(&["ctl", "--api-sock"]);
            ctl.arg(&socket).args(words.split(' '));
            let start = Instant::now();
            stdout_of(&mut ctl);
            samples.push(start.elapsed().as_secs_f64() * 1e3);
        }
    }
    let [status, lock, unlock, wipe] = all.map(Into::into);
    table.row([name.into(), status, lock, unlock, wipe]);
}

fn serving(command: &mut Command, ready: &str) -> (Daemon, PathBuf) {
    eventually("the last one's end", || {
        (!Path::new("api").exists()).then_some(())
    });
    let mut daemon = Daemon::start(command.stdin(Stdio::piped()));
    daemon.messages.until(ready);
    (daemon, "api".into())
}

fn main() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let keyring = Keyring::new(folder.path());
    let lock_to = format!("--lock-to={}", keyring.sh("cat recipient").trim());
    std::env::set_current_dir(&folder).expect("chdir");
    if let Some(place) = role() {
        let method = format!("a full Clear of 1024 pages, {ROUNDS} rounds, {place}");
        let mut table = Table::new("ctl-vm", &method, &COLUMNS);
        for memory in ["256M", "4G"] {
            row(&mut table, &format!("A VM of {memory}"), || {
                let mut vm = Guest::tiny(&[&lock_to, &format!("--memory={memory}")]).start();
                vm.order('w');
                let socket = vm.socket();
                (vm, socket)
            });
        }
        return;
    }
    let mut table = Table::new("ctl", &format!("native, {ROUNDS} rounds"), &COLUMNS);
    for pages in [1024, 65_536] {
        let flags = [
            &lock_to,
            "--api-sock=api",
            &format!("--clear-pages={pages}"),
        ];
        let fill = format!(
            "import sys; x = b'x' * 4096 * {pages}; print('full', file=sys.stderr); input()"
        );
        row(&mut table, &format!("A program, {pages} pages"), || {
            serving(under(&flags, "python3").args(["-c", &fill]), "full")
        });
    }
    keyring.add("web", RSA);
    let flags = [
        "serve",
        "--key=web.age",
        "--identity=identity",
        "--socket=sock",
        "--api-sock=api",
        &lock_to,
    ];
    row(&mut table, "The signer", || {
        serving(&mut keyring.signer(&flags), "web")
    });
    drop(table);
    benches::relaunch_on_kvm();
}
