//! Drives `programs/hoard.c`.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use control::{Client, ProgramStatus};
use integration::exec::under;
use integration::signer::Daemon;
use integration::{Stream, cryptvmm};

/// A program under `cryptvmm exec` that ends when its stdin is closed, and its API.
pub struct Hoard {
    pub program: Daemon,
    pub said: Stream,
    pub api: Client,
    socket: std::path::PathBuf,
}

impl Hoard {
    /// Runs a shell `script`, and returns once that has said "ready".
    pub fn start(folder: &Path, flags: &[&str], script: &str) -> Self {
        let mut command = under(&[&["--api-sock=sock"], flags].concat(), "sh");
        command.args(["-c", script]);
        Self::run(folder, command)
    }

    /// The same for a `command` that has `--api-sock=sock`.
    pub fn run(folder: &Path, mut command: Command) -> Self {
        command
            .current_dir(folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut program = Daemon::start(&mut command);
        let mut said = Stream::collect(program.child.stdout.take().unwrap());
        said.until("ready\n");
        let socket = folder.join("sock");
        Self {
            program,
            said,
            api: Client::new(&socket),
            socket,
        }
    }

    pub fn status(&self) -> ProgramStatus {
        self.api.report().unwrap().program.unwrap()
    }

    pub fn ctl(&self, arguments: &[&str]) -> Command {
        let mut command = cryptvmm(&["ctl", "--api-sock"]);
        command.arg(&self.socket).args(arguments);
        command
    }

    pub fn tell(&mut self, text: &str) {
        self.program
            .child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
    }

    /// Also waits for the server.
    pub fn end(mut self) {
        drop(self.program.child.stdin.take());
        self.program.child.wait().unwrap();
        integration::eventually("the end of the server", || {
            (!self.socket.exists()).then_some(())
        });
    }
}
