//! The process behind `exec --api-sock`. Each pager connects to it, and it ends after the last of
//! their processes.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write, stdout};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use control::{Clear, Server, Socket, Target};
use memory_backend::Stats;
use parking_lot::Mutex;
use process::launch::link::{self, Order, Reply, Request};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, IoSliceMut, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_passcred, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags,
    SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// How long a pager may take. That of a stopped process never answers.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    api_sock: PathBuf,
    clear_pages: usize,
    /// The process that is about to become the program
    first: i32,
    #[arg(long)]
    detached: bool,
}

/// Starts the server, and returns the path of the socket for pagers.
pub fn start(api_sock: &Path, clear_pages: usize) -> Result<OsString> {
    let mut server = Command::new(std::env::current_exe()?);
    let numbers = [clear_pages.to_string(), std::process::id().to_string()];
    server
        .args(["exec-server", "--"])
        .arg(api_sock)
        .args(numbers);
    let mut child = server
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut line = Vec::new();
    BufReader::new(child.stdout.take().context("no pipe")?).read_until(0, &mut line)?;
    child.wait()?;
    match line.pop() {
        Some(0) => Ok(OsString::from_vec(line)),
        last => bail!(
            "{}",
            String::from_utf8_lossy(&[line, Vec::from_iter(last)].concat())
        ),
    }
}

/// Prints the path and a NUL, or else the error.
pub fn run(args: &Args) -> Result<ExitCode> {
    let result = if args.detached { serve(args) } else { detach() };
    result.or_else(|error| write!(stdout(), "{error:#}"))?;
    Ok(ExitCode::SUCCESS)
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
    let first = pidfd_open(
        Pid::from_raw(args.first).context("no process")?,
        PidfdFlags::empty(),
    )?;
    let socket = Socket::bind(&args.api_sock)?;
    let folder = tempfile::Builder::new().prefix("cryptvmm-exec").tempdir()?;
    let path = std::path::absolute(folder.path().join("pagers"))?;
    let listener = listen(&path).with_context(|| format!("cannot listen at {}", path.display()))?;
    let pagers = Arc::new(Pagers(Mutex::new(Roll {
        links: Vec::new(),
        clear_pages: args.clear_pages,
        serial: 0,
    })));
    let _server = Server::serve(&socket, Arc::new(Target::elsewhere(pagers.clone())))?;
    stdout().write_all(&[path.into_os_string().into_vec(), vec![0]].concat())?;
    stdout().flush()?;

    let mut processes = vec![first];
    loop {
        let all = processes.iter().chain([&listener]);
        let mut waits: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        retry_on_intr(|| poll(&mut waits, None))?;
        let mut has_ended =
            Vec::from_iter(waits.iter().map(|wait| !wait.revents().is_empty())).into_iter();
        processes.retain(|_| has_ended.next() == Some(false));
        // A parent connects for its child before it forks, so none is missed here.
        while let Ok(link) = net::accept_with(&listener, SocketFlags::CLOEXEC) {
            processes.extend(greet(&link).inspect(|_| pagers.admit(link)));
        }
        if processes.is_empty() {
            socket.unlink();
            return Ok(());
        }
    }
}

fn listen(path: &Path) -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let listener = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    set_socket_passcred(&listener, true)?;
    net::bind(&listener, &SocketAddrUnix::new(path)?)?;
    net::listen(&listener, 4096).map(|()| listener)
}

/// Returns a pidfd of the pager's process, which lasts through `exec`.
fn greet(link: &OwnedFd) -> Option<OwnedFd> {
    set_socket_timeout(link, Timeout::Recv, Some(PATIENCE)).ok()?;
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
    let mut extra = RecvAncillaryBuffer::new(&mut room);
    net::recvmsg(
        link,
        &mut [IoSliceMut::new(&mut [0])],
        &mut extra,
        RecvFlags::empty(),
    )
    .ok()
    .filter(|got| got.bytes > 0)?;
    match extra.drain().next()? {
        RecvAncillaryMessage::ScmCredentials(sender) => {
            pidfd_open(sender.pid, PidfdFlags::empty()).ok()
        }
        _ => None,
    }
}

struct Pagers(Mutex<Roll>);

struct Roll {
    links: Vec<OwnedFd>,
    clear_pages: usize,
    serial: u64,
}

fn send(link: &OwnedFd, request: Request) -> bool {
    let sent = net::send(
        link,
        &request.to_bytes(),
        SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
    );
    matches!(sent, Ok(_) | Err(Errno::AGAIN))
}

impl Pagers {
    fn admit(&self, link: OwnedFd) {
        let mut roll = self.0.lock();
        let is_open = |link: &OwnedFd| {
            let mut wait = [PollFd::new(link, PollFlags::empty())];
            poll(&mut wait, Some(&Default::default())) != Ok(1)
        };
        roll.links.retain(is_open);
        let order = Order::Resize(roll.clear_pages);
        send(&link, Request { serial: 0, order });
        roll.links.push(link);
    }
}

impl Roll {
    fn ask(&mut self, order: Order) -> Result<Stats, String> {
        self.serial += 1;
        let serial = self.serial;
        self.links
            .retain(|link| send(link, Request { serial, order }));
        let mut all = Vec::new();
        for link in &self.links {
            let mut bytes = [0; link::BYTES];
            loop {
                match retry_on_intr(|| rustix::io::read(link, &mut bytes))
                    .map(|len| (len, Reply::from_bytes(&bytes)))
                {
                    Err(Errno::AGAIN) => {
                        return Err("a process does not answer: it may be stopped".into());
                    }
                    Ok((link::BYTES, reply)) if reply.serial != serial => continue,
                    Ok((link::BYTES, reply)) => {
                        all.push(reply.result.map_err(|error| error.to_string())?)
                    }
                    // Its process has ended.
                    _ => {}
                }
                break;
            }
        }
        let mut stats = link::combine(all);
        stats.pages = stats.pages.max(self.clear_pages);
        Ok(stats)
    }
}

impl Clear for Pagers {
    fn stats(&self) -> Result<Stats, String> {
        self.0.lock().ask(Order::Status)
    }

    fn resize(&self, pages: usize) -> Result<(), String> {
        super::check_size(pages).map_err(|error| error.to_string())?;
        let mut roll = self.0.lock();
        roll.ask(Order::Resize(pages))
            .map(|_| roll.clear_pages = pages)
    }

    fn seal(&self) -> Result<(), String> {
        self.0.lock().ask(Order::Seal).map(drop)
    }
}
