//! The kernel's command line: the user's words, and ours.

use std::ops::Range;

use super::settings::OnPanic;
use super::{Medium, VmConfig};
use crate::layout::{self, LAST_PIC_IRQ, VIRTIO_IRQS, VIRTIO_SIZE};

const SETTING: &str = "cryptvmm.";

/// Whose rules make the kernel's command line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// Ours come first, so the user's override them. The first disk is the root.
    #[default]
    Cryptvmm,
    /// The user's come first, without any `cryptvmm.*` words. Then `root=`, if a disk is marked as
    /// the root, and the address of each device.
    Firecracker,
}

impl VmConfig {
    /// The name and any value of each `cryptvmm.*` word before the first `--`.
    pub fn boot_words(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let settings = self.kernel_words().filter_map(|w| w.strip_prefix(SETTING));
        settings.map(|word| match word.split_once('=') {
            Some((name, value)) => (name, Some(value.trim_matches('"'))),
            None => (word, None),
        })
    }

    /// Whether the kernel is told to take interrupts from the 8259s alone.
    pub(crate) fn uses_pic(&self) -> bool {
        (self.kernel_words()).any(|word| matches!(word, "noapic" | "nolapic"))
    }

    /// The SCI's line, if the kernel needs ACPI's fixed hardware. Without that Linux assumes that
    /// there are no 8259s, and gives the keyboard a number that `i8042.nopnp` would not find.
    pub(crate) fn sci_irq(&self) -> Option<u32> {
        let is_free = self.device_count() < VIRTIO_IRQS.len();
        match self.uses_pic() {
            true => Some(LAST_PIC_IRQ),
            false => (is_free && self.kernel_words().any(|word| word == "i8042.nopnp"))
                .then_some(VIRTIO_IRQS.end - 1),
        }
    }

    pub(crate) fn uses_acpi(&self) -> bool {
        !self.kernel_words().any(|word| word == "acpi=off")
    }

    /// Whether a panic must be told from a reboot, and the kernel is asked to make only a panic's
    /// reboot a warm one.
    pub(crate) fn marks_panics(&self) -> bool {
        let is_chosen = |mode: &str| mode.starts_with('w') || mode.starts_with("panic_");
        let matters = self.can_restart() || self.on_panic != OnPanic::Exit;
        matters && !self.reboot_modes().any(is_chosen)
    }

    pub(crate) fn reboots_by_triple_fault(&self) -> bool {
        self.reboot_modes().any(|mode| mode.starts_with('t'))
    }

    fn reboot_modes(&self) -> impl Iterator<Item = &str> {
        let lists = self
            .kernel_words()
            .filter_map(|w| w.strip_prefix("reboot="));
        lists.flat_map(|list| list.split(','))
    }

    fn kernel_words(&self) -> impl Iterator<Item = &str> {
        let words = words(&self.cmdline).map(|word| &self.cmdline[word]);
        words.take_while(|&word| word != "--")
    }

    /// The whole line, and how many of its bytes are ours. Those precede any `--`.
    pub(crate) fn full_cmdline(&self) -> (String, usize) {
        let mut ours = Vec::new();
        let is_firecracker = self.dialect == Dialect::Firecracker;
        if !is_firecracker {
            ours.push("console=ttyS0 reboot=k panic=-1".into());
        }
        if self.marks_panics() {
            ours.push("reboot=panic_warm".into());
        }
        let can_be_root = |disk: &&super::DiskConfig| !matches!(disk.medium, Medium::Scratch(_));
        let first = self.disks.first().filter(can_be_root);
        let marked = self.disks.iter().find(|disk| disk.is_root);
        if let Some(root) = marked.or(first.filter(|_| !is_firecracker)) {
            let partition = root.partuuid.as_ref().map(|id| format!("PARTUUID={id}"));
            let device = partition.as_deref().unwrap_or("/dev/vda");
            let mode = if root.read_only { "ro" } else { "rw" };
            ours.push(format!("root={device} {mode}"));
        }
        if is_firecracker || !self.uses_acpi() {
            let size = VIRTIO_SIZE >> 10;
            let windows = layout::virtio_windows(self.device_count(), self.bays);
            ours.extend(
                windows.map(|(at, irq)| format!("virtio_mmio.device={size}K@{at:#x}:{irq}")),
            );
        }
        let ours = ours.join(" ");

        let theirs: Vec<_> = self
            .kernel_words()
            .filter(|w| !w.starts_with(SETTING))
            .collect();
        let theirs = theirs.join(" ");
        let dashes = words(&self.cmdline).find(|word| &self.cmdline[word.clone()] == "--");
        let for_init = dashes.map_or("", |dashes| &self.cmdline[dashes.start..]);
        let mut parts = match self.dialect {
            Dialect::Cryptvmm => vec![&*ours, &self.cmdline],
            Dialect::Firecracker => vec![&*theirs, &ours, for_init],
        };
        parts.retain(|part| !part.is_empty());
        let gap = usize::from(!ours.is_empty() && parts.len() > 1);
        (parts.join(" "), ours.len() + gap)
    }
}

/// As Linux splits them: at white space outside double quotes.
fn words(line: &str) -> impl Iterator<Item = Range<usize>> {
    let (mut is_quoted, mut start) = (false, 0);
    let is_gap = move |&byte: &u8| {
        is_quoted ^= byte == b'"';
        byte.is_ascii_whitespace() && !is_quoted
    };
    let places = line.as_bytes().split(is_gap).map(move |word| {
        start += word.len() + 1;
        start - word.len() - 1..start - 1
    });
    places.filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::DiskConfig;

    fn config(dialect: Dialect, cmdline: &str) -> VmConfig {
        let mut config = VmConfig::new("");
        (config.dialect, config.cmdline) = (dialect, cmdline.into());
        config.on_panic = OnPanic::Exit;
        config.disks = vec![DiskConfig::new("a", false), DiskConfig::new("b", true)];
        config
    }

    const DEVICES: &str = "virtio_mmio.device=4K@0xd0000000:5 virtio_mmio.device=4K@0xd0001000:6";

    #[test]
    fn for_firecracker_ours_go_before_the_first_dashes_and_our_settings_stay_out() {
        let line = r#"a="x -- y" cryptvmm.arena_file="/é b" cryptvmm.no_landlock -- "c  d" -- cryptvmm.z=1"#;
        let mut config = config(Dialect::Firecracker, line);
        let with = |root| format!(r#"a="x -- y" {root}{DEVICES} -- "c  d" -- cryptvmm.z=1"#);
        assert_eq!(config.full_cmdline().0, with(""));
        config.disks[1].is_root = true;
        assert_eq!(config.full_cmdline().0, with("root=/dev/vda ro "));
        config.disks[1].partuuid = Some("0e-01".into());
        assert_eq!(config.full_cmdline().0, with("root=PARTUUID=0e-01 ro "));
        let words: Vec<_> = config.boot_words().collect();
        assert_eq!(words, [("arena_file", Some("/é b")), ("no_landlock", None)]);
    }

    #[test]
    fn run_names_the_devices_only_to_a_kernel_without_acpi() {
        let line = |theirs| config(Dialect::Cryptvmm, theirs).full_cmdline().0;
        let ours = "console=ttyS0 reboot=k panic=-1 root=/dev/vda rw";
        assert_eq!(line("x  -- acpi=off"), format!("{ours} x  -- acpi=off"));
        assert_eq!(line("acpi=off"), format!("{ours} {DEVICES} acpi=off"));
    }

    #[test]
    fn no_word_of_a_random_line_is_lost_or_cut() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let piece = |_| *rng.choice(&["a", "é", " ", "\t", "\"", "--", "="]).unwrap();
            let line: String = (0..12).map(piece).collect();
            let mut config = config(Dialect::Firecracker, &line);
            config.disks.clear();
            let split = |line: &str| words(line).map(|w| line[w].to_owned()).collect::<Vec<_>>();
            assert_eq!(split(&config.full_cmdline().0), split(&line), "{line:?}");
        }
    }
}
