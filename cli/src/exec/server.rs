//! Starts the process that serves a program's sockets, or joins the one that is there.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use exec_server::{Admission, Application};

use crate::sys;

/// The one line that the server sends.
type Answer = Result<Admission, NotStarted>;

/// Why not, in the words of the server's own process.
#[derive(Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{0}")]
struct NotStarted(String);

/// Call it while this process has one thread.
pub fn find_or_start(api_sock: Option<&Path>, application: &Application) -> Result<Admission> {
    if let Some(admission) = api_sock.and_then(|socket| exec_server::join(socket, application)) {
        return Ok(admission?);
    }
    let (answers, to_launcher) = io::pipe()?;
    let started = sys::in_an_orphan(to_launcher, |to_launcher| {
        if let Err(error) = serve(api_sock, application, to_launcher) {
            let _ = send(to_launcher, &Err(NotStarted(format!("{error:#}"))));
        }
    });
    started.context("cannot start the program's server")?;
    let mut line = String::new();
    BufReader::new(answers).read_line(&mut line)?;
    let answer: Answer =
        serde_json::from_str(&line).context("the program's server did not start")?;
    Ok(answer?)
}

fn send(mut to: &PipeWriter, answer: &Answer) -> io::Result<()> {
    to.write_all(format!("{}\n", serde_json::json!(answer)).as_bytes())
}

fn serve(api_sock: Option<&Path>, application: &Application, launcher: &PipeWriter) -> Result<()> {
    rustix::process::setsid()?;
    // Its warning that it has no socket is still for the user. Nothing later is.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    let admit = |admission: &Admission| {
        rustix::stdio::dup2_stderr(&null)?;
        std::env::set_current_dir("/")?;
        // Where that fails it only looks odd.
        let _ = forget_arguments();
        send(launcher, &Ok(admission.clone()))
    };
    Ok(exec_server::serve(api_sock, application, admit)?)
}

/// They are the program's, so `pkill -f` would take this process for it.
fn forget_arguments() -> Option<()> {
    /// The place of `arg_start` among the fields after the name, in proc_pid_stat(5).
    const START: usize = 45;
    let stat = std::fs::read("/proc/self/stat").ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ').skip(START);
    let mut address = || fields.next()?.parse::<u64>().ok();
    let (start, end) = (address()?, address()?);
    let mut title = b"cryptvmm exec-server".to_vec();
    let room = usize::try_from(end - start).ok()?;
    title.truncate(room.checked_sub(1)?);
    title.resize(room, 0);
    let memory = File::options().write(true).open("/proc/self/mem").ok()?;
    memory.write_all_at(&title, start).ok()
}
