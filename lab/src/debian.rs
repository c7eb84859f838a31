//! A lab that is a whole Debian host: it boots from a disk of its own, runs systemd, can sleep, and is
//! reached over SSH on loopback. Making its disk takes root.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use images::apt::Apt;
use images::{At, Error, Image, Linux, cache, tool};
use tempfile::TempDir;

use crate::emulator::Emulator;
use crate::qemu;

const SCRIPT: &str = include_str!("../host/debian.sh");
const KERNEL_ARGUMENTS: &str =
    "root=/dev/vda console=ttyS0 quiet panic=-1 oops=panic mitigations=off net.ifnames=0";
const DISK: &str = "root.ext4";

/// A fresh copy of the host. Its user `alice` may use sudo.
pub struct DebianHost {
    emulator: Option<Emulator>,
    folder: TempDir,
    /// The kernel and initrd that it has installed.
    pub first_kernel: Image,
    /// The release of another kernel that its apt offers.
    pub second_kernel: String,
}

impl DebianHost {
    /// The name under which [`Self::ssh`] knows it.
    pub const NAME: &str = "lab";

    /// One that is switched off.
    pub fn new() -> Result<Self, Error> {
        let built = cache::entry("debian-host", SCRIPT, false, |folder| {
            tracing::info!(
                "making a Debian host with debootstrap (once; about 500 MB to download)"
            );
            let kernel = Linux::newest_package(&Apt::new(folder)?, "amd64")?;
            let mut shell = Command::new("sh");
            shell.args(["-c", SCRIPT, "debian.sh"]).arg(folder);
            tool::bytes(shell.arg(kernel.trim_start_matches("linux-image-"))).map(drop)
        })?;
        let folder = tempfile::tempdir().at(std::env::temp_dir())?;
        let mut copy = Command::new("cp");
        tool::bytes(
            copy.arg("--sparse=always")
                .args([DISK, "key"].map(|it| built.join(it)))
                .arg(folder.path()),
        )?;
        let second_kernel = fs::read_to_string(built.join("second-kernel")).at(&built)?;
        Ok(Self {
            emulator: None,
            folder,
            first_kernel: Image::in_folder(built),
            second_kernel: second_kernel.trim().into(),
        })
    }

    /// Cuts the power if it runs, and starts it on `kernel`. It does not wait for sshd.
    pub fn switch_on(&mut self, kernel: &Image) -> Result<(), Error> {
        self.emulator = None;
        let folder = self.folder.path();
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|it| it.local_addr());
        let port = free.at(folder)?.port();
        let mut qemu = qemu::emulating(1, crate::Clock::Wall)?;
        qemu.args(["-m", "3G", "-append", KERNEL_ARGUMENTS]);
        qemu.arg("-kernel")
            .arg(kernel.kernel())
            .arg("-initrd")
            .arg(kernel.initrd());
        qemu.args([
            "-drive",
            &format!("file={DISK},format=raw,if=virtio,cache=unsafe"),
        ]);
        let network =
            format!("user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22");
        qemu.args(["-nic", &network]);
        let (emulator, mut console) = Emulator::spawn(qemu, Stdio::null(), folder)?;
        let mut log = File::create(self.console()).at(folder)?;
        std::thread::spawn(move || std::io::copy(&mut console, &mut log));
        self.emulator = Some(emulator);

        let script = format!(
            "#!/bin/sh\nexec /usr/bin/ssh -F /dev/null -i \"${{0%/*}}/key\" -o HostName=127.0.0.1 -o Port={port} \
             -o User=alice -o BatchMode=yes -o ConnectTimeout=60 -o StrictHostKeyChecking=no \
             -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR \"$@\"\n"
        );
        let draft = self.ssh().with_extension("draft");
        fs::write(&draft, script).at(folder)?;
        fs::set_permissions(&draft, PermissionsExt::from_mode(0o755)).at(folder)?;
        fs::rename(draft, self.ssh()).at(folder)
    }

    /// Whether it is switched on. It switches off where it would reboot.
    pub fn is_running(&mut self) -> bool {
        self.emulator.as_mut().is_some_and(Emulator::is_running)
    }

    /// A program named `ssh` that reaches it.
    pub fn ssh(&self) -> PathBuf {
        self.folder.path().join("ssh")
    }

    /// The file with what its console has shown since it was switched on.
    pub fn console(&self) -> PathBuf {
        self.folder.path().join("console")
    }

    /// A folder for the caller's own files, which goes with it.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }
}
