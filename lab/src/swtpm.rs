//! A simulated TPM 2.0, from Debian's `swtpm` package.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use images::At;
use images::Error;
use images::tool;

const PROGRAM: &str = "swtpm";
const PATIENCE: Duration = Duration::from_secs(120);

/// A running simulator with a state of its own. Dropping it ends it.
pub struct Swtpm {
    child: Child,
    folder: TempDir,
}

impl Swtpm {
    /// One that takes commands on [`Self::socket`].
    pub fn start() -> Result<Self, Error> {
        Self::with(&["--server=type=unixio,path=tpm", "--flags=not-need-init"])
    }

    /// One that QEMU drives through [`Self::control_socket`].
    pub(crate) fn for_qemu() -> Result<Self, Error> {
        Self::with(&[])
    }

    fn with(options: &[&str]) -> Result<Self, Error> {
        let folder = tempfile::tempdir().at(std::env::temp_dir())?;
        let mut command = Command::new(PROGRAM);
        command.args(["socket", "--tpm2", "--tpmstate=dir=.", "--pid=file=pid"]);
        command.arg("--ctrl=type=unixio,path=control").args(options);
        command.current_dir(&folder).stdin(Stdio::null());
        command.stdout(Stdio::null()).stderr(Stdio::null());
        tool::end_with_this_thread(&mut command);
        let child = command.spawn().map_err(|error| {
            tool::failed(
                &command,
                format!("{error}. Install it: sudo apt install swtpm"),
            )
        })?;
        let (mut tpm, start) = (Self { child, folder }, Instant::now());
        // It writes the file once its sockets listen.
        while !tpm.folder.path().join("pid").exists() {
            if start.elapsed() > PATIENCE || !matches!(tpm.child.try_wait(), Ok(None)) {
                return Err(tool::failed(&command, "it did not start"));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(tpm)
    }

    /// Where it takes TPM commands.
    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("tpm")
    }

    /// Switches its power off and on.
    pub fn reset(&self) -> std::io::Result<()> {
        const CMD_INIT: [u8; 8] = [0, 0, 0, 2, 0, 0, 0, 0];
        let mut control = std::os::unix::net::UnixStream::connect(self.control_socket())?;
        std::io::Write::write_all(&mut control, &CMD_INIT)?;
        std::io::Read::read_exact(&mut control, &mut [0; 4])
    }

    /// Its control channel.
    pub fn control_socket(&self) -> PathBuf {
        self.folder.path().join("control")
    }
}

impl Drop for Swtpm {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
