//! The root of the keys: the operator's choice, and what that root needs of the host.

use std::fs;
use std::path::Path;
use std::process::Command;

use memory_backend::KeyRoot;
use memory_backend::host::{HOST_FILE, HostFile};

use crate::Choices;
use crate::change::{Change, quoted};

pub(crate) const MODULE: &str = "21-module";
const AT_BOOT: &str = "/etc/modules-load.d/cryptvmm-key.conf";
const COMPACTION: &str = "/proc/sys/vm/compact_unevictable_allowed";

pub(crate) fn changes(choices: &Choices) -> Vec<Change> {
    let mut all = Vec::from_iter(host_file(&choices.host_file));
    match choices.root {
        KeyRoot::Cpu => all.extend(module(&choices.program)),
        _ => all.extend([init_on_free(), compaction()].into_iter().flatten()),
    }
    all
}

pub(crate) fn note(choices: &Choices) -> Option<String> {
    let note = "the key module was loaded by hand, and will be gone after a reboot. \
                `cryptvmm key-module --install` installs it.";
    (choices.root == KeyRoot::Cpu && is_loaded_by_hand()).then(|| note.into())
}

fn host_file(wanted: &HostFile) -> Option<Change> {
    let json = serde_json::json!(wanted);
    let change = Change::new("20-choices", format!("keep your choices in {HOST_FILE}"));
    let is_new = HostFile::read().ok().as_ref() != Some(wanted);
    is_new.then(|| change.write(HOST_FILE, &format!("{json:#}\n")))
}

fn is_loaded_by_hand() -> bool {
    let is_on_disk = || {
        let found = Command::new("/sbin/modinfo").arg("cryptvmm_key").output();
        found.is_ok_and(|it| it.status.success())
    };
    KeyRoot::Cpu.settle().is_ok() && !Path::new(AT_BOOT).exists() && !is_on_disk()
}

fn module(program: &Path) -> Option<Change> {
    if KeyRoot::Cpu.settle().is_ok() && Path::new(AT_BOOT).exists() || is_loaded_by_hand() {
        return None;
    }
    let what = "install the key module with DKMS, and load it now and at every boot. It takes hardware \
                breakpoints from debuggers and guests, keeps cores out of deep idle states, and keeps \
                SEV-ES and TDX guests from running";
    let version = env!("CARGO_PKG_VERSION");
    // The package's own source and builds go with the package.
    let undo = format!(
        "rm -f {AT_BOOT}
[ ! -d /sys/module/cryptvmm_key ] || rmmod cryptvmm_key || echo 'The key module stays until the next boot.'
if [ -d /usr/src/cryptvmm-key-{version} ] && ! dpkg -S /usr/src/cryptvmm-key-{version} >/dev/null 2>&1; then
    dkms remove cryptvmm-key/{version} --all || true
    rm -r /usr/src/cryptvmm-key-{version}
fi"
    );
    Some(Change::new(MODULE, what).run(&format!("{} key-module --install", quoted(program)), &undo))
}

fn init_on_free() -> Option<Change> {
    const FILE: &str = "/etc/default/grub.d/cryptvmm.cfg";
    let what = "have the kernel wipe the memory that it frees, from the next boot (init_on_free=1)";
    let update = |otherwise| {
        format!("if command -v update-grub >/dev/null; then update-grub; else {otherwise}; fi")
    };
    let by_hand = "echo \"Add init_on_free=1 to the kernel's command line in your boot loader.\"";
    let change = Change::new("22-init-on-free", what)
        .write(
            FILE,
            "GRUB_CMDLINE_LINUX=\"$GRUB_CMDLINE_LINUX init_on_free=1\"\n",
        )
        .then(&update(by_hand), "")
        .after_undo(&update("true"));
    change.optional().if_any().filter(|_| !wipes_freed_pages())
}

fn compaction() -> Option<Change> {
    let change = Change::new(
        "23-compaction",
        "keep the kernel from compacting locked memory",
    )
    .write(
        "/etc/sysctl.d/70-cryptvmm.conf",
        "vm.compact_unevictable_allowed = 0\n",
    )
    .run(
        &format!("echo 0 >{COMPACTION}"),
        &format!("echo 1 >{COMPACTION}"),
    );
    (read(COMPACTION) == "1").then(|| change.optional())
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// Whether the kernel runs with `init_on_free`.
pub fn wipes_freed_pages() -> bool {
    let config = read(format!(
        "/boot/config-{}",
        read("/proc/sys/kernel/osrelease")
    ));
    let by_default = config.contains("CONFIG_INIT_ON_FREE_DEFAULT_ON=y");
    last_setting(&read("/proc/cmdline")).unwrap_or(by_default)
}

/// Among the kernel's own arguments.
fn last_setting(cmdline: &str) -> Option<bool> {
    let arguments = cmdline.split_whitespace().take_while(|&word| word != "--");
    let value = arguments
        .filter_map(|word| word.strip_prefix("init_on_free="))
        .last()?;
    Some(value.starts_with(['1', 'y', 'Y', 't', 'T']) || value.eq_ignore_ascii_case("on"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_last_word_on_init_on_free_counts() {
        assert_eq!(last_setting("ro quiet"), None);
        assert_eq!(last_setting("init_on_free=0 init_on_free=on"), Some(true));
        assert_eq!(
            last_setting("init_on_free=off -- init_on_free=1"),
            Some(false)
        );
    }
}
