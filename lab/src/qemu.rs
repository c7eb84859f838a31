//! The AMD lab: finds QEMU, and starts it.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::emulator::{Emulator, KERNEL_ARGUMENTS, Started};
use crate::{Clock, Lab, Ports, Swtpm};
use images::At;
use images::Error;
use images::apt::Apt;
use images::{cache, tool};

const PROGRAM: &str = "qemu-system-x86_64";
/// The virtio serial ports. Each connects to a socket of the same name in QEMU's folder.
const PORTS: [&str; 4] = ["control", "stdin", "stdout", "stderr"];
/// The name of the initramfs in QEMU's folder.
const INITRD: &str = "initrd";
const PATIENCE: Duration = Duration::from_secs(60);

/// Runs a [`command`] in the folder `work`.
pub(crate) fn start(command: Command, initrd: &[u8], work: &Path) -> Result<Started, Error> {
    fs::write(work.join(INITRD), initrd).at(work)?;
    let listen = |port: &&str| UnixListener::bind(work.join(port)).at(work);
    let listeners = PORTS.iter().map(listen).collect::<Result<Vec<_>, _>>()?;
    let (mut emulator, console) = Emulator::spawn(command, Stdio::null(), work)?;
    Ok(Started {
        ports: accept(&listeners, &mut emulator),
        emulator,
        console: Box::new(console),
    })
}

fn accept(listeners: &[UnixListener], qemu: &mut Emulator) -> Option<[UnixStream; 4]> {
    let (mut streams, start) = (Vec::new(), Instant::now());
    while let Some(listener) = listeners.get(streams.len()) {
        match (listener.set_nonblocking(true)).and_then(|()| listener.accept()) {
            Ok((stream, _)) => streams.push(stream),
            Err(_) if start.elapsed() > PATIENCE || !qemu.is_running() => return None,
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }
    streams.try_into().ok()
}

/// A PC with AMD's virtualisation, and no device yet. Its standard output is the console.
pub(crate) fn emulating(cpus: u8, clock: Clock) -> Result<Command, Error> {
    let mut qemu = installed_or_unpacked()?;
    // With a thread for each CPU, the emulation of nested virtualisation crashes or deadlocks.
    qemu.args(["-accel", "tcg,thread=single", "-smp", &cpus.to_string()]);
    // QEMU 7.2 computes the upper half of a 256-bit AES round wrongly, so that would not be AES.
    // The instruction clock charges `rep stosb` for each byte, so there nothing is told it is fast.
    qemu.arg("-cpu").arg(match clock {
        Clock::Instructions => "max,-vaes,-erms",
        _ => "max,-vaes",
    });
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
    qemu.args(["-display", "none", "-serial", "stdio"]);
    Ok(qemu)
}

/// The command that boots the lab.
pub(crate) fn command(
    lab: &Lab,
    kernel: &Path,
    ram: Option<&Path>,
    tpm: Option<&Swtpm>,
) -> Result<Command, Error> {
    let mut qemu = emulating(lab.cpus, lab.clock)?;
    qemu.args(["-m", &format!("{}M", lab.memory_mib)]);
    qemu.arg("-kernel").arg(kernel).args(["-initrd", INITRD]);
    let nodes = if lab.has_two_nodes {
        " numa=fake=2"
    } else {
        ""
    };
    qemu.args(["-append", &format!("{KERNEL_ARGUMENTS}{nodes}")]);
    if lab.clock == Clock::Instructions {
        qemu.args(["-icount", "shift=0,sleep=off"]);
    }
    if let Some(file) = ram {
        let size = lab.memory_mib;
        let backend = format!("memory-backend-file,id=ram,size={size}M,share=on,mem-path=");
        qemu.arg("-object").arg(with_path(&backend, file));
        qemu.args(["-machine", "memory-backend=ram"]);
    }
    if let Some(path) = &lab.monitor {
        let path = std::path::absolute(path).at(path)?;
        let socket = with_path("socket,id=monitor,server=on,wait=off,path=", &path);
        qemu.arg("-chardev").arg(socket).args(["-mon", "monitor"]);
    }
    if let Some(tpm) = tpm {
        let socket = with_path("socket,id=tpm,path=", &tpm.control_socket());
        qemu.arg("-chardev").arg(socket);
        qemu.args(["-tpmdev", "emulator,id=tpm,chardev=tpm"]);
        qemu.args(["-device", "tpm-tis,tpmdev=tpm"]);
    }
    if let Some(ports) = &lab.ports {
        qemu.arg("-nic")
            .arg(network(ports, &kernel.with_file_name("busybox")));
    }

    let share = "local,security_model=none,multidevs=remap,mount_tag";
    qemu.args(["-virtfs", &format!("{share}=outer,readonly=on,path=/")]);
    qemu.arg("-virtfs");
    qemu.arg(with_path(&format!("{share}=folder,path="), &lab.folder));
    qemu.args(["-device", "virtio-serial-pci"]);
    for port in PORTS {
        qemu.args(["-chardev", &format!("socket,id={port},path={port}")]);
        qemu.args([
            "-device",
            &format!("virtserialport,chardev={port},name={port}"),
        ]);
    }
    Ok(qemu)
}

/// QEMU starts a program for each connection that goes out.
fn network(ports: &Ports, busybox: &Path) -> OsString {
    let mut options = OsString::from("user,model=virtio-net-pci,restrict=on,ipv6=off");
    let busybox = images::shell_quote(busybox);
    for port in &ports.outward {
        let rule = format!(",guestfwd=tcp:{}:{port}-cmd:", Ports::OUTSIDE);
        options.push(with_path(&rule, OsStr::from_bytes(&busybox).as_ref()));
        options.push(format!(" nc 127.0.0.1 {port}"));
    }
    for port in &ports.inward {
        options.push(format!(
            ",hostfwd=tcp:127.0.0.1:{port}-{}:{port}",
            Ports::INSIDE
        ));
    }
    options
}

fn installed_or_unpacked() -> Result<Command, Error> {
    if tool::is_on_path(PROGRAM) {
        return Ok(Command::new(PROGRAM));
    }
    let folder = cache::entry("qemu", (), false, |folder| {
        tracing::info!("QEMU is not installed: unpacking a private copy (once)");
        let apt = Apt::new(folder)?;
        let mut packages = apt.missing_for("qemu-system-x86")?;
        let found_by_path = [
            "qemu-system-x86",
            "qemu-system-common",
            "qemu-system-data",
            "seabios",
        ];
        packages.extend(found_by_path.map(String::from));
        packages.sort();
        packages.dedup();
        apt.unpack(&packages)?;
        fs::rename(&apt.tree, folder.join("tree")).at(folder)
    })?;
    let tree = folder.join("tree");
    let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|l| tree.join(l));
    let mut qemu = Command::new(tree.join("usr/bin").join(PROGRAM));
    let search = std::env::join_paths(&libraries).map_err(|error| tool::failed(&qemu, error))?;
    qemu.env("LD_LIBRARY_PATH", search);
    qemu.env("QEMU_MODULE_DIR", libraries[0].join("qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(tree.join(firmware));
    }
    Ok(qemu)
}

/// Appends `path` to a list of QEMU's options, in which a comma is written twice.
fn with_path(options: &str, path: &Path) -> OsString {
    let parts: Vec<_> = path.as_os_str().as_bytes().split(|&b| b == b',').collect();
    OsString::from_vec([options.as_bytes(), &parts.join(&b",,"[..])].concat())
}
