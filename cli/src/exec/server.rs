//! Starts the process behind `exec --api-sock`, or joins the one that is there.

use std::io::{BufRead, BufReader, Write, stdout};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use exec_server::{Admission, Application};

#[derive(clap::Args)]
pub struct Args {
    api_sock: PathBuf,
    /// From the process that is about to become the program, as JSON
    application: String,
    #[arg(long)]
    detached: bool,
}

/// The one line that the server prints.
type Answer = Result<Admission, NotStarted>;

/// Why not, in the words of the server's own process.
#[derive(Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{0}")]
struct NotStarted(String);

pub fn find_or_start(api_sock: &Path, application: &Application) -> Result<Admission> {
    if let Some(admission) = exec_server::join(api_sock, application) {
        return Ok(admission?);
    }
    let mut child = Command::new(std::env::current_exe()?)
        .args(["exec-server", "--"])
        .arg(api_sock)
        .arg(serde_json::to_string(application)?)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut line = String::new();
    BufReader::new(child.stdout.take().context("no pipe")?).read_line(&mut line)?;
    child.wait()?;
    let answer: Answer = serde_json::from_str(&line).context("the API's server did not start")?;
    Ok(answer?)
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let result = if args.detached { serve(args) } else { detach() };
    result.or_else(|error| print(&Err(NotStarted(format!("{error:#}")))))?;
    Ok(ExitCode::SUCCESS)
}

fn print(answer: &Answer) -> std::io::Result<()> {
    writeln!(stdout(), "{}", serde_json::json!(answer))
}

/// Leaves the work to a grandchild, so that the program has no child that it does not know of.
fn detach() -> Result<()> {
    let mut server = Command::new(std::env::current_exe()?);
    server
        .args(["exec-server", "--detached"])
        .args(std::env::args_os().skip(2));
    Ok(server.spawn().map(drop)?)
}

fn serve(args: &Args) -> Result<()> {
    rustix::process::setsid()?;
    let application = serde_json::from_str(&args.application)?;
    let admit = |admission: &Admission| print(&Ok(admission.clone()));
    Ok(exec_server::serve(&args.api_sock, &application, admit)?)
}
