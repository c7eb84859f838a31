//! What the program inherits from the user, and its pagers must allow for.

use std::io::{IsTerminal, stderr, stdout};

use process::launch::{self, FileId, Settings, limits};
use rustix::fs::{FileType, fstat};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Tells the pagers where the user looks for errors.
pub fn note_stderr(settings: &mut Settings) {
    let (Ok(stat), Some(id)) = (fstat(stderr()), FileId::of(stderr())) else {
        return;
    };
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::CharacterDevice if !stderr().is_terminal() => return,
        FileType::CharacterDevice | FileType::RegularFile => {
            let path = std::fs::read_link("/proc/self/fd/2");
            settings.stderr_path = path.unwrap_or_default().into();
        }
        // The reader of a program's output waits for it to be closed.
        _ if FileId::of(stdout()) == Some(id) => {}
        _ => settings.stderr_holder = std::process::id(),
    }
    settings.stderr = id;
}

/// Makes room for the arena, as far as the hard limits can be raised.
pub fn widen_limits() {
    if std::env::var_os(launch::PAGES).is_some() {
        // An outer `cryptvmm exec` has done so.
        return;
    }
    for (resource, name) in [(Resource::As, "address space"), (Resource::Data, "data")] {
        let given = getrlimit(resource);
        let Some(wanted) = given.current.map(limits::for_the_kernel) else {
            continue;
        };
        let maximum = given.maximum.map(limits::for_the_kernel);
        let set = |current, maximum| setrlimit(resource, Rlimit { current, maximum });
        if set(Some(wanted), maximum).is_ok() {
            continue;
        }
        let granted = given.maximum.map_or(wanted, |maximum| maximum.min(wanted));
        let _ = set(Some(granted), given.maximum);
        if granted < wanted {
            let left = limits::for_the_program(granted) >> 20;
            tracing::warn!(
                "the hard limit on {name} also counts ciphertext, so it leaves the program {left} MiB"
            );
        }
    }
}
