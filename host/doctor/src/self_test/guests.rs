//! The guests of a self-test, and how each checks its own data.

use std::fs;
use std::path::Path;

use images::{Image, PatternGuest};
use vmm::VmConfig;

use super::Outcome;
use super::machine::Machine;

/// Each has one disk of this size.
pub(super) const DISK_BYTES: usize = PatternGuest::DISK_BYTES;

/// What is timed, and its name.
pub(super) type Work<'a> = (&'static str, &'a dyn Fn(&mut Machine) -> Outcome);

pub(super) trait Guest {
    /// Its machine, but for the disk. It may keep files in `folder`.
    fn config(&self, folder: &Path) -> Outcome<VmConfig>;

    /// Waits until it is up, and has it make more data than Clear can hold.
    fn prepare(&mut self, machine: &mut Machine) -> Outcome;

    /// Has it read all of that data, write it again, and pass some through its disk.
    fn check(&self, machine: &mut Machine) -> Outcome;

    /// Some work that needs few pages, if it can do any.
    fn small_work(&self) -> Option<Work<'_>> {
        None
    }
}

/// A few instructions, which need no kernel.
pub(super) struct Pattern;

impl Pattern {
    const MEMORY: usize = 24 << 20;
}

impl Guest for Pattern {
    fn config(&self, folder: &Path) -> Outcome<VmConfig> {
        let mut config = VmConfig::new(folder.join("kernel"));
        fs::write(&config.kernel, PatternGuest::new(Self::MEMORY)?.kernel())?;
        config.memory = Self::MEMORY;
        Ok(config)
    }

    fn prepare(&mut self, machine: &mut Machine) -> Outcome {
        verdict(machine.until(".")?.as_bytes())
    }

    fn check(&self, machine: &mut Machine) -> Outcome {
        verdict(&machine.take_output())?;
        let rounds = Self::MEMORY / 4096 / PatternGuest::PAGES_PER_ROUND;
        (0..=rounds).try_for_each(|_| verdict(machine.until(".")?.as_bytes()))
    }
}

fn verdict(output: &[u8]) -> Outcome {
    match output.contains(&b'!') {
        true => Err("the guest found its memory or its disk changed".into()),
        false => Ok(()),
    }
}

/// The demo guest.
pub(super) struct Linux<'a> {
    image: &'a Image,
    sum: String,
}

impl<'a> Linux<'a> {
    pub(super) fn new(image: &'a Image) -> Self {
        let sum = String::new();
        Self { image, sum }
    }
}

impl Guest for Linux<'_> {
    fn config(&self, _: &Path) -> Outcome<VmConfig> {
        let mut config = VmConfig::new(self.image.kernel());
        (config.initrd, config.cmdline) = (Some(self.image.initrd()), "quiet".into());
        config.cpus = std::thread::available_parallelism()?.get().min(2);
        Ok(config)
    }

    fn prepare(&mut self, machine: &mut Machine) -> Outcome {
        machine.until("The demo guest is ready")?;
        shell(machine, "stty -echo; PS1=")?;
        self.sum = shell(machine, "head -c 8m /dev/urandom | tee /tmp/a | md5sum")?;
        match self.sum.strip_suffix("  -") {
            Some(digits) if digits.len() == 32 => Ok(()),
            _ => Err("the guest cannot make its data".into()),
        }
    }

    fn check(&self, machine: &mut Machine) -> Outcome {
        let dd = format!("dd bs={DISK_BYTES} count=1 status=none");
        let script = format!(
            "cp /tmp/a /tmp/b && {dd} if=/tmp/b of=/dev/vda oflag=direct && \
             {dd} if=/dev/vda iflag=direct of=/tmp/b conv=notrunc && mv /tmp/b /tmp/a && md5sum </tmp/a"
        );
        match shell(machine, &script)? == self.sum {
            true => Ok(()),
            false => Err("the checksum of the guest's data has changed".into()),
        }
    }

    fn small_work(&self) -> Option<Work<'_>> {
        const SUM: &str = "dd if=/dev/zero bs=16k count=2048 status=none | md5sum";
        Some(("work that fits", &|machine| shell(machine, SUM).map(drop)))
    }
}

fn shell(machine: &mut Machine, script: &str) -> Outcome<String> {
    // Written so that an echo of the line does not look like its output.
    let line = format!("echo BEG''IN; {script}; echo EN''D\n");
    machine.console.send(line.as_bytes());
    machine.until("BEGIN")?;
    Ok(machine.until("END")?.trim().into())
}
