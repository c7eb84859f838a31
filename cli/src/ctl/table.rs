//! `cryptvmm ctl status`

use control::ClearStatus;
use memory_backend::{KeyRoot, PAGE_SIZE, WipedBy};

const KEY_FILE: &str = "\nBut the identity or passphrase file that opened the disks is still on this host. \
                        A lock does not remove it, and it gives all that it opens.";

/// A row with a number of pages.
pub fn size(name: &str, pages: usize, meaning: &str) -> String {
    let mib = pages as f64 * PAGE_SIZE as f64 / f64::from(1 << 20);
    let width = 20 - name.len().max(10) - 1;
    format!("{name:<10} {pages:>width$}  {mib:>7.1} MiB  {meaning}")
}

/// The counters, for people.
pub fn table(status: &ClearStatus) -> String {
    let key_file = match status.disk_key_file {
        true => KEY_FILE,
        false => "",
    };
    let public = match status.public {
        0 => String::new(),
        pages => format!("\nIt would show {pages} pages of public files, which hold no secret."),
    };
    let shared = |folder| {
        format!(
            "\nWhat the guest writes to {folder:?} is plaintext, there and in the host's cache."
        )
    };
    let shared = String::from_iter(status.plaintext_folders.iter().map(shared));
    format!(
        "{}\n\nAn image of RAM would now give {}.{public}{key_file}{shared}",
        counters(status, "leaves no page and no key"),
        in_an_image(status)
    )
}

/// `a_lock` says what one would leave.
pub fn counters(status: &ClearStatus, a_lock: &str) -> String {
    let a_lock = format!("`cryptvmm ctl lock` {a_lock}");
    let count =
        |name: &str, count: u64, meaning: &str| format!("{name:<10} {count:>9}{:15}{meaning}", "");
    let word = |name: &str, (word, meaning): (&str, &str)| {
        format!("{name:<10} {word:>9}{:15}{meaning}", "")
    };
    let root = match status.key_root {
        KeyRoot::Cpu if doctor::is_in_a_vm() => (
            "cpu",
            "in a VM's debug registers: only as safe as the outer host's memory",
        ),
        KeyRoot::Cpu => ("cpu", "in the debug registers, and in no image of RAM"),
        KeyRoot::Tpm(_) => ("tpm", "in a TPM, until the host is reset"),
        _ => ("memory", "in RAM, shielded against slight decay"),
    };
    let killed = match status.custody.wiped_by {
        WipedBy::Module => ("module", "it wipes Clear and the keys, however they end"),
        WipedBy::Wiper => (
            "wiper",
            "the OOM killer or a kill of the cgroup leaves Clear, unless init_on_free=1",
        ),
        WipedBy::Nobody => ("nobody", "SIGKILL leaves Clear, unless init_on_free=1"),
    };
    let frames = match status.custody.held_in_place {
        true => ("held", "the kernel cannot migrate them"),
        false => (
            "movable",
            "compaction may leave copies of Clear, unless init_on_free=1",
        ),
    };
    let lock = match (status.locked, status.can_lock) {
        (true, _) => ("locked", "`cryptvmm ctl unlock` resumes it"),
        (false, true) => ("ready", &*a_lock),
        (false, false) => (
            "none",
            "a lock would be refused: there is no --lock-to, and no `cryptvmm setup`",
        ),
    };
    let bound = match [status.least_pages, status.most_pages] {
        [least, most] if least < most => {
            format!("the size of Clear now, from {least} up to the bound on plaintext of {most}")
        }
        _ => "the size of Clear: the bound on plaintext".into(),
    };
    let disk_keys = format!(
        "sealed as pages are; warm keys open {}",
        status.exposed_disk_keys
    );
    let disk_keys =
        (status.disk_keys > 0).then(|| count("disk keys", status.disk_keys as u64, &disk_keys));
    [
        size("pages", status.pages, &bound),
        size("resident", status.resident, "plaintext now"),
        size(
            "peak",
            status.peak,
            "the most since the start or the last resize",
        ),
        size(
            "public",
            status.public,
            "plaintext outside Clear: the kernel and other public files",
        ),
        size("crypt", status.crypt, "ciphertext"),
        size("exposed", status.exposed, "ciphertext whose key is in RAM"),
        count("warm keys", status.warm_keys as u64, "section keys in RAM"),
        count(
            "faults",
            status.faults,
            "pages brought into Clear on demand",
        ),
        count("prefetched", status.prefetched, "pages brought in ahead"),
        count("evictions", status.evictions, "pages taken out of Clear"),
        count(
            "bounced",
            status.bounced,
            "device accesses that stayed out of Clear",
        ),
        count("rekeys", status.rekeys, "section keys replaced"),
        word("key root", root),
        word("wiped by", killed),
        word("frames", frames),
        word("lock", lock),
    ]
    .into_iter()
    .chain(disk_keys)
    .collect::<Vec<_>>()
    .join("\n")
}

pub fn in_an_image(status: &ClearStatus) -> String {
    let mut within_reach = format!(
        "{} pages of plaintext, {} under warm keys and 128 for each key in use",
        status.resident, status.exposed
    );
    if status.disk_keys > 0 {
        let exposed = status.exposed_disk_keys;
        within_reach += &format!(",\nand the keys of {exposed} disks and of any that is in use");
    }
    match status.key_root {
        _ if status.locked => left_by_the_lock(status),
        KeyRoot::Cpu => within_reach,
        KeyRoot::Tpm(_) => {
            format!(
                "{within_reach}.\nWith access to the TPM before a reset, it would give everything"
            )
        }
        _ => "everything, if it is flawless, since it holds the root".into(),
    }
}

fn left_by_the_lock(status: &ClearStatus) -> String {
    let pages = match status.resident {
        0 => "no page".into(),
        pages => format!("up to {pages} pages of I/O that is stuck,"),
    };
    match status.stuck_thread {
        true => format!("{pages} and perhaps a key, which was saved with a thread that is stuck"),
        false => format!("{pages} and no key"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_that_has_left_something_says_so() {
        let mut status =
            control::Report::new(Default::default(), KeyRoot::Memory, Default::default()).clear;
        status.locked = true;
        assert_eq!(in_an_image(&status), "no page and no key");
        (status.resident, status.stuck_thread) = (16, true);
        let said = in_an_image(&status);
        assert!(
            said.contains("16 pages") && said.contains("perhaps a key"),
            "{said}"
        );
    }
}
