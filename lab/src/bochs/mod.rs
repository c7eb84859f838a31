//! The Intel lab. Bochs emulates VT-x, with EPT and PML, and Linux's own `kvm_intel` runs inside it.
//!
//! Bochs has neither virtio nor a way to load a kernel, so all goes through its RAM, which its parent
//! can read and write: the kernel before the start, and then the streams and the files.

mod boot;
#[path = "../../relay/mailbox.rs"]
mod mailbox;
mod share;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use nix::fcntl::OFlag;

use crate::bochs_ram::{self, Ram};
use crate::emulator::{Emulator, KERNEL_ARGUMENTS, Started};
use crate::{Clock, Error, Lab};
use images::At;
use images::apt::Apt;
use images::{cache, tool};
use mailbox::{Mailboxes, STREAMS};
use share::Share;

/// The program that joins the lab to the mailboxes.
pub(crate) const RELAY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/relay"));

const PACKAGES: [&str; 4] = ["bochs", "bochs-term", "bochsbios", "vgabios"];
/// The oldest of its models with PML.
const MODEL: &str = "corei7_skylake_x";
/// That model reports a wrong size for compacted XSAVE state, and Linux would do without XSAVE.
/// A CPU in MWAIT can miss the other's store, and then sleeps on its work for minutes; so it halts.
const OWN_ARGUMENTS: &str =
    "clearcpuid=xsaves,xsavec idle=halt cryptomgr.notests reboot=t nowatchdog";

/// Refuses what only QEMU can do.
pub(crate) fn check(lab: &Lab) -> Result<(), Error> {
    let refusal = if lab.tpm {
        "the Intel lab has no TPM. Use --cpu amd."
    } else if lab.monitor.is_some() {
        "the Intel lab has no monitor"
    } else if !(256..=2048).contains(&lab.memory_mib) {
        "the Intel lab has from 256M to 2G of memory"
    } else {
        return Ok(());
    };
    Err(Error::Usage(refusal))
}

/// Boots `kernel` with `initrd`, and keeps its own files in `work`.
pub(crate) fn start(
    lab: &Lab,
    kernel: &Path,
    initrd: &[u8],
    work: &Path,
) -> Result<Started, Error> {
    let tree = unpacked()?;
    // Its configuration cannot quote every path.
    std::os::unix::fs::symlink(&tree, work.join("tree")).at(work)?;
    for (name, contents) in [
        ("bochsrc", configuration(lab).into_bytes()),
        (
            "commands",
            bochs_ram::ordering_commands(lab.memory_mib).into(),
        ),
        ("floppy", boot::floppy()),
    ] {
        fs::write(work.join(name), contents).at(work)?;
    }
    let mut command = Command::new(tree.join("usr/bin/bochs-bin"));
    command.args(["-q", "-f", "bochsrc", "-rc", "commands"]);
    let libraries = tree.join("usr/lib/x86_64-linux-gnu");
    command.env_clear().env("TERM", "vt100");
    command.env("LTDL_LIBRARY_PATH", libraries.join("bochs/plugins"));
    command.env("LD_LIBRARY_PATH", libraries);
    let (mut emulator, console) = Emulator::spawn(command, Stdio::piped(), work)?;

    let failed = |error: io::Error| images::Error::Tool {
        program: "Bochs".into(),
        detail: error.to_string(),
    };
    let mut console = BufReader::new(console);
    let vector = await_debugger(&mut console).map_err(failed)?;
    let ram = Ram::of(emulator.id(), vector, lab.memory_mib).map_err(failed)?;
    // The TSC counts instructions, whatever rate the model's CPUID gives.
    let (khz, reserved) = (instructions_a_second(lab) / 1000, mailbox::ADDRESS);
    let arguments =
        format!("{KERNEL_ARGUMENTS} {OWN_ARGUMENTS} tsc_early_khz={khz} memmap=1M${reserved:#x}");
    boot::load(&ram, &fs::read(kernel).at(kernel)?, initrd, &arguments).map_err(failed)?;
    let [ports @ .., outer, folder] = streams(&ram).map_err(failed)?;
    for (share, stream) in [
        (Share::read_only(Path::new("/")), outer),
        (Share::writable(&lab.folder), folder),
    ] {
        let share = share.map_err(failed)?;
        thread::spawn(move || share.serve(&stream));
    }
    // It comes back to the debugger at a triple fault, which is how its kernel reboots.
    (emulator.take_input().write_all(b"continue\nquit\n")).map_err(failed)?;
    emulator.ram = Some(ram);
    Ok(Started {
        emulator,
        ports: Some(ports),
        console: Box::new(console),
    })
}

/// Bochs is always a private copy, since its plugins and firmware are found by their paths.
fn unpacked() -> Result<PathBuf, images::Error> {
    let folder = cache::entry("bochs", PACKAGES, false, |folder| {
        tracing::info!("unpacking a private copy of Bochs (once)");
        let apt = Apt::new(folder)?;
        let mut packages = apt.missing_for_all(&PACKAGES)?;
        packages.extend(PACKAGES.map(String::from));
        packages.sort();
        packages.dedup();
        apt.unpack(&packages)?;
        fs::rename(&apt.tree, folder.join("tree")).at(folder)
    })?;
    let tree = folder.join("tree");
    let program = tree.join("usr/bin/bochs-bin");
    let lacking = || tool::failed(&Command::new(&program), "its package has no such program");
    program.exists().then_some(tree).ok_or_else(lacking)
}

fn instructions_a_second(lab: &Lab) -> u32 {
    match lab.clock {
        Clock::Instructions => 1_000_000_000,
        // With several CPUs, idle time costs more than work. A slow clock has less of it.
        _ => 100_000_000,
    }
}

fn configuration(lab: &Lab) -> String {
    let (cpus, mib, ips) = (lab.cpus, lab.memory_mib, instructions_a_second(lab));
    format!(
        "cpu: model={MODEL}, count={cpus}, ips={ips}, quantum=32, \
              reset_on_triple_fault=0, ignore_bad_msrs=1\n\
         memory: guest={mib}, host={mib}\n\
         clock: sync=none, time0=utc\n\
         romimage: file=tree/usr/share/bochs/BIOS-bochs-latest, options=fastboot\n\
         vgaromimage: file=tree/usr/share/vgabios/vgabios.bin\n\
         display_library: term\n\
         vga: update_freq=1\n\
         plugin_ctrl: speaker=0, gameport=0, parallel=0\n\
         sound: driver=dummy\n\
         floppya: 1_44=floppy, status=inserted\n\
         boot: floppy\n\
         com1: enabled=1, mode=file, dev=/dev/stdout\n\
         log: -\n\
         info: action=ignore, memory=report\n\
         error: action=ignore\n\
         panic: action=fatal\n"
    )
}

/// Reads what Bochs prints until its debugger has run the commands. Returns where its RAM is.
fn await_debugger(console: &mut impl BufRead) -> io::Result<u64> {
    let (mut vector, mut last_lines) = (None, String::new());
    for line in console.lines() {
        let line = line?;
        if let Some((_, hex)) = line.split_once("vector=0x") {
            vector = u64::from_str_radix(hex.trim(), 16).ok();
        } else if let Some(screen) = line.strip_prefix("Bochs connected to screen ") {
            // Bochs would block once this terminal is full.
            let mut options = File::options();
            options.read(true).custom_flags(OFlag::O_NOCTTY.bits());
            let mut screen = options.open(screen.trim_matches('"'))?;
            let mut mode = nix::sys::termios::tcgetattr(&screen)?;
            nix::sys::termios::cfmakeraw(&mut mode);
            nix::sys::termios::tcsetattr(&screen, nix::sys::termios::SetArg::TCSANOW, &mode)?;
            thread::spawn(move || io::copy(&mut screen, &mut io::sink()));
        } else if line.contains(bochs_ram::LAST_ANSWER) {
            return vector.ok_or_else(|| io::Error::other("it did not say where its RAM is"));
        } else if !line.contains("bochs]") && !line.contains("bogus") {
            last_lines += &format!("\n{line}");
        }
    }
    Err(io::Error::other(format!("it did not start:{last_lines}")))
}

/// A socket for each stream. All of them end when Bochs does.
fn streams(ram: &Ram) -> io::Result<[UnixStream; STREAMS.len()]> {
    let (memory, start) = ram.file_at(mailbox::ADDRESS)?;
    let mailboxes = Mailboxes::new(memory, start);
    let stream = |index| {
        let (ours, theirs) = UnixStream::pair()?;
        let (sender, from) = (mailboxes.clone(), theirs.try_clone()?);
        thread::spawn(move || sender.send(2 * index, from));
        let receiver = mailboxes.clone();
        thread::spawn(move || {
            let has_ended = receiver.receive(2 * index + 1, &theirs).is_ok();
            theirs.shutdown(if has_ended {
                Shutdown::Write
            } else {
                Shutdown::Both
            })
        });
        Ok(ours)
    };
    let all = (0..STREAMS.len()).map(stream);
    let all = all.collect::<io::Result<Vec<_>>>()?;
    Ok(all.try_into().expect("there is one for each"))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_stream_of_any_length_passes_whole_and_then_ends() {
        let memory = tempfile::tempfile().unwrap();
        memory.set_len(1 << 20).unwrap();
        let side = || Mailboxes::new(memory.try_clone().unwrap(), 0);
        let mut rng = fastrand::Rng::with_seed(3);
        for (mailbox, len) in [(0, 0), (5, 1), (10, 69_624), (11, 700_001)] {
            let (mut sent, mut received) = (vec![0; len], Vec::new());
            rng.fill(&mut sent);
            let (start, rest) = sent.split_at(len / 3);
            thread::scope(|scope| {
                scope.spawn(|| side().send(mailbox, start.chain(rest)).unwrap());
                side().receive(mailbox, &mut received).unwrap();
            });
            assert!(received == sent);
        }
        assert_eq!(memory.metadata().unwrap().len(), 1 << 20);
    }
}
