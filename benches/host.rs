//! How long a user waits for `cryptvmm lock` and `unlock`, from the command's start to its exit. The
//! baseline is `cryptvmm status`, which reaches as many and changes nothing.
//!
//! Those commands reach all that runs, so it first moves into namespaces that hide the host's own.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use benches::{Samples, Table};
use integration::exec::under;
use integration::signer::Daemon;
use integration::{Guest, built, cryptvmm, role, sh, stdout_of};

const ROUNDS: usize = 9;
const PROGRAMS: usize = 20;
/// About as many as a desktop has. A program's server looks among them for its own.
const BYSTANDERS: usize = 300;
const COLUMNS: [&str; 5] = [
    "What",
    "Status, ms",
    "First lock, ms",
    "Lock, ms",
    "Unlock, ms",
];
const APART: &str = r#"mkdir -p /run/cryptvmm.d 2>/dev/null || true
for folder in /run/cryptvmm* /etc/cryptvmm /var/lib/cryptvmm /tmp/cryptvmm-sockets-*; do
    [ ! -d "$folder" ] || mount -t tmpfs none "$folder"
done
IS_APART=1 "$@""#;

fn move_apart() {
    let mut unshare = Command::new("unshare");
    if !nix::unistd::geteuid().is_root() {
        unshare.arg("--map-root-user");
    }
    unshare.args(["--pid", "--fork", "--mount-proc", "sh", "-ec", APART, "sh"]);
    panic!("{}", unshare.args(std::env::args_os()).exec());
}

fn time(words: &[&str]) -> f64 {
    let start = Instant::now();
    stdout_of(&mut cryptvmm(words));
    start.elapsed().as_secs_f64() * 1e3
}

/// `refill` is called before each lock. The first one also pays for the memory of its ciphertext.
fn row(table: &mut Table, name: &str, mut refill: impl FnMut()) {
    let [mut status, mut first, mut lock, mut unlock] = <[Samples; 4]>::default();
    for round in 0..=ROUNDS {
        refill();
        let locks = if round == 0 { &mut first } else { &mut lock };
        locks.push(time(&["lock"]));
        unlock.push(time(&["unlock", "--identity=identity"]));
        status.push(time(&["status"]));
    }
    table.row([
        name.into(),
        status.into(),
        first.into(),
        lock.into(),
        unlock.into(),
    ]);
}

fn programs(lock_to: &str) {
    let method = format!("native, among {BYSTANDERS} other processes, {ROUNDS} rounds");
    let mut table = Table::new("host", &method, &COLUMNS);
    let bystander = |_| Daemon::start(Command::new("sleep").arg("9999"));
    let _bystanders = Vec::from_iter((0..BYSTANDERS).map(bystander));
    let fill = "import sys\nx = bytearray(4096 * 2048)\nfor _ in sys.stdin: x[::4096] = b'x' * 2048; print('full', file=sys.stderr)";
    let mut all = Vec::new();
    for count in [1, PROGRAMS] {
        all.resize_with(count, || {
            let mut python = under(&[lock_to], "python3");
            Daemon::start(python.args(["-c", fill]).stdin(Stdio::piped()))
        });
        row(&mut table, &format!("Programs: {count}"), || {
            for program in &mut all {
                let mut stdin = program.child.stdin.as_ref().expect("a pipe");
                std::io::Write::write_all(&mut stdin, b"\n").expect("it reads");
                program.messages.until("full");
            }
        });
    }
}

fn vms(lock_to: &str, place: &str) {
    let mut table = Table::new("host-vm", &format!("{ROUNDS} rounds, {place}"), &COLUMNS);
    for memory in ["256M", "4G", "32G"] {
        let mut vm = Guest::tiny(&[lock_to, &format!("--memory={memory}")]).start();
        row(&mut table, &format!("A VM of {memory}"), || vm.order('w'));
    }
    for memory in ["256M", "1G"] {
        let flags = [
            lock_to,
            "--clear-pages=32768",
            &format!("--memory={memory}"),
        ];
        let mut linux = Guest::linux(&flags).start().booted();
        linux.api().resize(1024).expect("a resize");
        row(&mut table, &format!("Linux in {memory}"), || {
            drop(linux.shell("ps"))
        });
    }
}

fn main() {
    if std::env::var_os("IS_APART").is_none() {
        built();
        move_apart();
    }
    let folder = tempfile::tempdir().expect("a temporary folder");
    std::env::set_current_dir(&folder).expect("chdir");
    let lock_to = format!(
        "--lock-to={}",
        sh("age-keygen -o identity; age-keygen -y identity").trim()
    );
    match role() {
        Some(place) => vms(&lock_to, &place),
        None => {
            programs(&lock_to);
            benches::relaunch_on_kvm();
        }
    }
}
