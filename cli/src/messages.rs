//! What a command prints: its result, and why it has failed.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};

use control::text::{Lines, OneLine};
use memory_backend::{NoKeyDevice, SetupError};

/// An error, and lines of ours that say how to fix it.
#[derive(Debug, thiserror::Error)]
#[error("{error}\n{fix}")]
pub struct WithFix {
    pub error: String,
    pub fix: String,
}

/// Prints lines of a command's result. Unlike `println!`, it minds no closed pipe.
pub fn print(lines: impl Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{}", Lines(lines)) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// The same for one line, whatever names it holds.
pub fn print_line(line: impl Display) -> io::Result<()> {
    print(OneLine(line))
}

/// Logs `error`. A message is one line, so a fix or another program's output is shown below it.
pub fn report(error: &anyhow::Error) {
    let text = format!("{error:#}");
    // Whichever error wraps this one, it ends with the same table of the other roots.
    let no_root = SetupError::NoRoot(NoKeyDevice::NotLoaded).to_string();
    let of_lab = error.downcast_ref();
    let of_image = match of_lab {
        Some(lab::Error::Image(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    let details = match (error.downcast_ref(), of_lab, of_image) {
        (Some(WithFix { fix, .. }), ..) => fix,
        (_, Some(lab::Error::Died { console, .. }), _) => console,
        (.., Some(images::Error::Tool { detail, .. })) if detail.contains('\n') => detail,
        _ => no_root.split_once('\n').unwrap_or_default().1,
    };
    match text.strip_suffix(details).filter(|_| !details.is_empty()) {
        Some(message) => {
            tracing::error!("{}", message.trim_end());
            show_details(details);
        }
        None => tracing::error!("{text}"),
    }
}

/// Shows `lines` below the last message.
pub fn show_details(lines: &str) {
    for line in lines.lines() {
        // With stderr gone there is nobody left to tell.
        let _ = writeln!(io::stderr(), "  {}", Lines(line));
    }
}

/// Parses the command line, or exits. clap quotes arguments as they are, so its message is the one
/// for their escaped forms.
pub fn parse(mut command: clap::Command, arguments: &[OsString]) -> clap::ArgMatches {
    let escape = |argument: &OsString| {
        let shown = OneLine(argument.display()).to_string();
        match shown == argument.to_string_lossy() {
            true => argument.clone(),
            false => shown.into(),
        }
    };
    let parsed = command.try_get_matches_from_mut(arguments);
    parsed.unwrap_or_else(|error| {
        let again = command.try_get_matches_from(arguments.iter().map(escape));
        let as_one_line = || clap::Error::raw(error.kind(), format!("{}\n", OneLine(&error)));
        again.err().unwrap_or_else(as_one_line).exit()
    })
}
