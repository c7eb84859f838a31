//! Drives `programs/pattern.c`.

use std::io::Write;
use std::path::Path;
use std::process::{ChildStdin, Stdio};

use integration::Stream;
use integration::exec::{compile, under};
use integration::signer::Daemon;

pub struct Pattern {
    pub program: Daemon,
    pub said: Stream,
    orders: ChildStdin,
}

impl Pattern {
    pub fn compile(folder: &Path) {
        compile(folder, "plugin", &["-shared", "-fPIC"]);
        compile(folder, "pattern", &[]);
    }

    /// Returns once its memory is full of the pattern of `letter`.
    pub fn start(flags: &[&str], folder: &Path, letter: &str) -> Self {
        let mut command = under(flags, "./pattern");
        command.arg(letter).current_dir(folder);
        let mut program = Daemon::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let mut said = Stream::collect(program.child.stdout.take().unwrap());
        said.until("ready\n");
        Self {
            orders: program.child.stdin.take().unwrap(),
            program,
            said,
        }
    }

    /// Gives an order, and waits until it is carried out.
    pub fn order(&mut self, letter: &str) {
        self.tell(letter);
        self.said.until("ready\n");
    }

    /// Gives orders that get no answer.
    pub fn tell(&mut self, letters: &str) {
        self.orders.write_all(letters.as_bytes()).unwrap();
    }
}
