//! Runs inside the Intel lab. It joins each mailbox to a FIFO in the current folder, `NAME.in` or
//! `NAME.out`. `mem` in that folder is the lab's physical memory.

mod mailbox;

use std::fs::File;
use std::{io, thread};

use mailbox::{ADDRESS, Mailboxes, STREAMS};

fn main() -> io::Result<()> {
    let memory = File::options().read(true).write(true).open("mem")?;
    let mailboxes = &Mailboxes::new(memory, ADDRESS);
    thread::scope(|scope| {
        for (index, name) in STREAMS.iter().enumerate() {
            scope.spawn(move || mailboxes.receive(2 * index, File::create(format!("{name}.in"))?));
            scope.spawn(move || mailboxes.send(2 * index + 1, File::open(format!("{name}.out"))?));
        }
    });
    Ok(())
}
