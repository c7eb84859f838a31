//! Stands between containerd and its own shim, and changes one thing: a container's figures.
//!
//! That shim reads them from the host's cgroup, which knows nothing of what the containers of one VM
//! use. So this starts it, moves its socket aside, and listens in its place. What the shim has told
//! containerd stays true, whichever version that is.

mod figures;
mod front;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use crate::error::{During, Result};
use crate::sys;

const CONTAINERDS: &str = "containerd-shim-runc-v2";
const FOLDER: &str = "/run/cryptvmm-shim";

/// Takes a shim's `arguments`, and returns its exit status. The caller has only one thread.
pub fn run(arguments: &[OsString]) -> Result<u8> {
    let mut theirs = Command::new(CONTAINERDS);
    let path = path_with_this_as_runc().during(format_args!("write to {FOLDER}"))?;
    theirs.args(arguments).env("PATH", path);
    if arguments.last().is_none_or(|action| action != "start") {
        return Err(theirs.exec()).during(format_args!("run {CONTAINERDS}"));
    }
    let started = theirs.stdin(Stdio::inherit()).stderr(Stdio::inherit());
    let started = started.output().during(format_args!("run {CONTAINERDS}"))?;
    if let Some(socket) = socket_in(&started.stdout) {
        stand_in_front(&socket).during(format_args!("listen on {socket:?}"))?;
    }
    let told = io::stdout().write_all(&started.stdout);
    told.during("answer containerd")?;
    Ok((!started.status.success()).into())
}

/// containerd has no options for a shim that it does not know, so its own will look for `runc`.
fn path_with_this_as_runc() -> io::Result<OsString> {
    fs::create_dir_all(FOLDER)?;
    let (folder, draft) = (Path::new(FOLDER), std::process::id().to_string());
    symlink(std::env::current_exe()?, folder.join(&draft))?;
    fs::rename(folder.join(draft), folder.join("runc"))?;
    let mut path = OsString::from(format!("{FOLDER}:"));
    path.push(std::env::var_os("PATH").unwrap_or_default());
    Ok(path)
}

/// The address is alone, or among other fields.
fn socket_in(answer: &[u8]) -> Option<PathBuf> {
    let text = String::from_utf8_lossy(answer);
    let is_in_a_path = |c: &char| c.is_ascii_graphic() && *c != '"';
    let path = text.split_once("unix://")?.1.chars();
    Some(String::from_iter(path.take_while(is_in_a_path)).into())
}

/// The containers of a pod share one shim, so this may have been done.
fn stand_in_front(socket: &Path) -> io::Result<()> {
    let behind = socket.with_extension("runc");
    if UnixStream::connect(&behind).is_ok() {
        return Ok(());
    }
    fs::rename(socket, &behind)?;
    let (listener, shim) = (UnixListener::bind(socket)?, UnixStream::connect(&behind)?);
    fs::set_permissions(socket, fs::Permissions::from_mode(0o600))?;
    let serve = || {
        detach()?;
        let (socket, behind) = (socket.to_owned(), behind.clone());
        let path = behind.clone();
        thread::Builder::new().spawn(move || front::serve(&listener, &path))?;
        // It says nothing on this connection, which ends with it.
        let _ = io::copy(&mut &shim, &mut io::sink());
        let _ = fs::remove_file(socket);
        fs::remove_file(behind)
    };
    sys::fork((), || serve().is_err().into()).map(drop)
}

/// containerd waits until the streams are closed.
fn detach() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::process::setsid()?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    Ok(rustix::process::chdir("/")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_socket_is_found_in_each_form_of_answer() {
        for answer in [
            &b"unix:///run/s/0a"[..],
            b"unix:///run/s/0a\n",
            br#"{"version":2,"address":"unix:///run/s/0a","protocol":"ttrpc"}"#,
            b"\x08\x03\x12\x10unix:///run/s/0a\x1a\x05ttrpc",
        ] {
            assert_eq!(socket_in(answer), Some("/run/s/0a".into()));
        }
        assert_eq!(socket_in(b""), None);
    }
}
