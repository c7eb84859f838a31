//! Runs the helper programs.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

use crate::Error;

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

/// Makes sure that the program never outlives the thread that starts it.
pub fn end_with_this_thread(command: &mut Command) {
    #[allow(unsafe_code)]
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe {
        command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?));
    }
}
