//! What a command prints as its result.

use std::fmt;
use std::io::{self, Write};

/// Prints a line of a command's result. Unlike `println!`, it minds no closed pipe.
pub fn print(line: impl fmt::Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
