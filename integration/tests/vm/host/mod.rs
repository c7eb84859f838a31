//! The host as a whole: `setup`, the keyring, and the commands that reach everything.

mod everything;
mod keyring;
mod package;

use std::io::Write;
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};

use integration::signer::Daemon;
use integration::{Stream, built, sh};
use serde_json::Value;

/// Gives the lab the folders that a host has, the user `bob`, the program on every `PATH`, and the
/// identities `/run/key` and `/run/other`.
fn prepare() {
    for folder in ["/etc", "/var/lib", "/var/cache", "/usr/local"] {
        lab::make_writable(folder).unwrap();
    }
    std::fs::copy(&built().binary, "/run/cryptvmm-program").unwrap();
    lab::make_writable("/usr/bin").unwrap();
    symlink("/run/cryptvmm-program", "/usr/bin/cryptvmm").unwrap();
    // With no apt, the containers' kernel is given up on at once.
    sh(
        "rm -rf /usr/bin/apt-get /etc/cryptvmm /var/lib/cryptvmm; useradd --no-log-init bob; age-keygen -o /run/key; age-keygen -o /run/other",
    );
    std::env::set_current_dir("/run").unwrap();
}

/// Runs a script, and returns all that it prints. It must fail if `fails`, and otherwise succeed.
#[track_caller]
fn said(script: &str, fails: bool) -> String {
    let mut shell = Command::new("sh");
    let output = shell
        .args(["-ec", &format!("exec 2>&1; {script}")])
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert_eq!(!output.status.success(), fails, "{script}\n{text}");
    text
}

#[track_caller]
fn assert_has(text: &str, words: &[&str]) {
    assert!(
        words.iter().all(|it| text.contains(it)),
        "{words:?} in\n{text}"
    );
}

#[track_caller]
fn works(script: &str, words: &[&str]) {
    assert_has(&said(script, false), words);
}

#[track_caller]
fn fails(script: &str, words: &[&str]) {
    assert_has(&said(script, true), words);
}

fn status() -> Value {
    serde_json::from_str(&sh("cryptvmm status --json")).unwrap()
}

/// Such as `keyring=locked web=running`.
fn states() -> String {
    let status = status();
    let members = status["members"].as_array().unwrap().iter();
    let members = members.map(|it| format!(" {}={}", it["name"], it["state"]));
    format!(
        "keyring={}{}",
        status["keyring"],
        String::from_iter(members)
    )
    .replace('"', "")
}

/// A shell under `cryptvmm exec` that remembers a word, and has a child that sleeps in a system call.
struct Program {
    daemon: Daemon,
    output: Stream,
}

impl Program {
    /// `start` is the command up to the program's name.
    fn start(start: &str) -> Self {
        let script = "word=kept; sleep 9999 & echo ready; while read -r _; do /bin/echo $word; done; kill $!";
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec {start} sh -c '{script}'")]);
        let mut daemon = Daemon::start(shell.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let mut output = Stream::collect(daemon.child.stdout.take().unwrap());
        output.until("ready\n");
        Self { daemon, output }
    }

    /// It forks and starts a program to answer.
    #[track_caller]
    fn assert_intact(&mut self) {
        writeln!(self.daemon.child.stdin.as_ref().unwrap()).unwrap();
        assert_eq!(self.output.until("\n"), "kept");
    }
}
