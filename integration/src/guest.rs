//! A running `cryptvmm run`, with its console.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use control::{ClearStatus, Client};
use images::{GUEST_ADDRESS, HOST_ADDRESS};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{PATIENCE, Thread, built, cryptvmm, eventually, sh, threads_of, tiny};

/// How the warning about thrashing starts.
pub const THRASHING: &str = "warning: the guest is thrashing";

/// A VM that has not been started. Its streams are pipes unless they are changed.
pub struct Launch {
    /// The command line.
    pub command: Command,
    folder: TempDir,
    socket: PathBuf,
}

impl Launch {
    /// Any command that runs a VM. `--api-sock` is added to it.
    pub fn new(command: Command) -> Self {
        let mut launch = Self::at(command, Path::new(""));
        launch.socket = launch.folder.path().join("vm.sock");
        launch.command.arg("--api-sock").arg(&launch.socket);
        launch
    }

    /// One whose API will be at `socket`.
    pub fn at(mut command: Command, socket: &Path) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let open = std::os::unix::fs::PermissionsExt::from_mode(0o777);
        fs::set_permissions(&folder, open).expect("chmod");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Self {
            command,
            folder,
            socket: socket.into(),
        }
    }

    /// Gives the guest `tap0`, making it if need be.
    pub fn with_tap(mut self) -> Self {
        sh(&format!(
            "ip link show tap0 && exit; ip tuntap add tap0 mode tap
             ip address add {HOST_ADDRESS}/24 dev tap0; ip link set tap0 up"
        ));
        self.command.args(["--tap", "tap0"]);
        self
    }

    /// Starts the VM.
    pub fn start(mut self) -> Guest {
        let mut child = self.command.spawn().expect("cryptvmm starts");
        Guest {
            console: child.stdout.take().map(Stream::collect).unwrap_or_default(),
            messages: child.stderr.take().map(Stream::collect).unwrap_or_default(),
            child,
            socket: self.socket,
            _folder: self.folder,
        }
    }
}

/// All that has come out of a pipe.
#[derive(Default)]
pub struct Stream {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
    /// How much of the text has been waited for.
    seen: usize,
}

impl Stream {
    /// Reads `from` on a thread.
    pub fn collect(mut from: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let sink = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(len @ 1..) = from.read(&mut chunk) {
                sink.lock()
                    .extend(chunk[..len].iter().filter(|&&byte| byte != b'\r'));
            }
        });
        Self {
            bytes,
            reader: Some(reader),
            seen: 0,
        }
    }

    /// The text so far, without carriage returns.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock()).into_owned()
    }

    /// All of the text, once it has ended.
    pub fn whole(mut self) -> String {
        let ended = self.reader.take().map(JoinHandle::join);
        assert!(ended.is_none_or(|it| it.is_ok()));
        self.text()
    }

    /// Waits for `marker`, and returns the new text before it.
    #[track_caller]
    pub fn until(&mut self, marker: &str) -> String {
        let new = eventually(marker, || {
            let has_ended = self.reader.as_ref().is_none_or(JoinHandle::is_finished);
            let found = self.text()[self.seen..]
                .split_once(marker)
                .map(|(new, _)| new.to_owned());
            assert!(
                found.is_some() || !has_ended,
                "the output ended before {marker:?}"
            );
            found
        });
        self.seen += new.len() + marker.len();
        new
    }
}

/// A running VM. Dropping it kills it; in a failing test, that shows its output.
pub struct Guest {
    child: Child,
    /// Its stdout.
    pub console: Stream,
    /// Its stderr.
    pub messages: Stream,
    socket: PathBuf,
    _folder: TempDir,
}

impl Guest {
    /// The demo guest, with more `arguments`. It boots quietly unless they have a `--cmdline`.
    pub fn linux(arguments: &[&str]) -> Launch {
        let (mut command, image) = (cryptvmm(&["run"]), &built().guest);
        for (flag, default) in [
            ("--kernel", image.kernel()),
            ("--initrd", image.initrd()),
            ("--cmdline", "quiet".into()),
        ] {
            if !arguments.iter().any(|argument| argument.starts_with(flag)) {
                command.arg(flag).arg(default);
            }
        }
        command.args(arguments);
        Launch::new(command)
    }

    /// The [`tiny`] guest, with more `arguments`.
    pub fn tiny(arguments: &[&str]) -> Launch {
        let mut launch = Launch::new(cryptvmm(&["run"]));
        if !arguments
            .iter()
            .any(|argument| argument.starts_with("--memory"))
        {
            launch.command.arg("--memory=128M");
        }
        let kernel = launch.folder.path().join("tiny");
        fs::write(&kernel, tiny::kernel()).expect("a temporary file");
        launch.command.args(arguments).arg("--kernel").arg(kernel);
        launch
    }

    /// Waits for the demo guest's shell.
    pub fn booted(mut self) -> Self {
        self.console.until("The demo guest is ready");
        self.shell("stty -echo; PS1=");
        self
    }

    /// Types on the console.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        let stdin = self.child.stdin.as_mut().expect("stdin is a pipe");
        stdin
            .write_all(bytes.as_ref())
            .expect("the VMM reads its input");
    }

    /// Runs a line in the demo guest's shell, and returns its output.
    #[track_caller]
    pub fn shell(&mut self, line: &str) -> String {
        // Written so that an echo of the line does not look like its output.
        self.send(format!("echo BEG''IN; {line}; echo EN''D\n"));
        self.console.until("BEGIN\n");
        self.console.until("END\n").trim().into()
    }

    /// Gives the tiny guest a command, and waits until it is done.
    #[track_caller]
    pub fn order(&mut self, command: char) {
        self.send(command.to_string());
        self.console.until(&command.to_string());
    }

    /// The path of the API socket.
    pub fn socket(&self) -> PathBuf {
        self.socket.clone()
    }

    /// A client of the API.
    pub fn api(&self) -> Client {
        Client::new(self.socket())
    }

    /// The counters.
    pub fn status(&self) -> ClearStatus {
        self.api().status().expect("GET /clear")
    }

    /// The path of one of the VMM's files in `/proc`.
    pub fn proc(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.child.id()).into()
    }

    /// The VMM's threads.
    pub fn threads(&self) -> Vec<Thread> {
        threads_of(self.child.id())
    }

    /// Waits until all of the VMM's threads sleep.
    pub fn until_at_rest(&self) {
        crate::until_at_rest(self.child.id());
    }

    /// The VMM's messages, but for the warning that any busy guest gets on a slow enough machine.
    pub fn messages_but_thrashing(&self) -> String {
        let text = self.messages.text();
        let lines = text.split_inclusive('\n');
        lines.filter(|line| !line.starts_with(THRASHING)).collect()
    }

    /// Signals the VMM.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).expect("the VMM lives");
    }

    /// Waits for the VMM's end, and returns its exit status unless a signal killed it.
    pub fn wait(&mut self) -> Option<i32> {
        let status = eventually("the VMM to end", || self.child.try_wait().expect("wait"));
        for stream in [&mut self.console, &mut self.messages] {
            drop(stream.reader.take().map(JoinHandle::join));
        }
        status.code()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if thread::panicking() {
            let status = self.api().status();
            eprintln!(
                "console:\n{}\nmessages:\n{}\n{status:?}",
                self.console.text(),
                self.messages.text()
            );
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Asks the demo guest's nginx for `path`, and returns the body of a 200 reply.
pub fn fetch(path: &str) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect_timeout(&(GUEST_ADDRESS, 80).into(), PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply)?;
    match reply.windows(4).position(|bytes| bytes == b"\r\n\r\n") {
        Some(end) if reply.starts_with(b"HTTP/1.1 200 OK\r\nServer: nginx") => {
            Ok(reply.split_off(end + 4))
        }
        _ => Err(io::Error::other(String::from_utf8_lossy(&reply))),
    }
}
