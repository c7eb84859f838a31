//! Runs the helper programs.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::Error;
pub use crate::sys::end_with_this_thread;

/// Runs `command` to its end and returns its output.
pub fn bytes(command: &mut Command) -> Result<Vec<u8>, Error> {
    match command.env("LC_ALL", "C").stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => Ok(output.stdout),
        Ok(output) => {
            let said = String::from_utf8_lossy(&output.stderr);
            Err(failed(
                command,
                format!("{}: {}", output.status, said.trim()),
            ))
        }
        Err(error) => Err(failed(command, error)),
    }
}

/// The same, as text.
pub fn text(command: &mut Command) -> Result<String, Error> {
    bytes(command).map(|output| String::from_utf8_lossy(&output).into_owned())
}

/// The error for `command`.
pub fn failed(command: &Command, detail: impl ToString) -> Error {
    Error::Tool {
        program: command.get_program().to_string_lossy().into_owned(),
        detail: detail.to_string(),
    }
}

/// Whether `program` can be run by its name.
pub fn is_on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| Path::is_file(&folder.join(program)))
}
