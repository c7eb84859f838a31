//! Can this user run a VM here?

use std::fs::File;
use std::path::Path;

use memory_backend::{Paging, SetupError, host};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::geteuid;
use vmm::kvm::KvmError;

use super::{Check, Verdict, read, root};

const CAP_NET_ADMIN: u32 = 12;
const CAP_IPC_LOCK: u32 = 14;

pub(super) fn checks(tap_name: &str, memory: usize) -> Vec<Check> {
    vec![
        kvm(),
        userfaultfd(),
        root::check(),
        memlock(memory),
        tun(),
        tap(tap_name),
        cipher(),
    ]
}

fn kvm() -> Check {
    let Err(error) = vmm::kvm::check() else {
        return Check::new("kvm", Verdict::Ok, "hardware KVM opens");
    };
    let check = Check::new("kvm", Verdict::Fail, &error);
    match error {
        KvmError::NoDriver { .. } | KvmError::Open(_) => check.fixable(),
        _ => check,
    }
}

fn userfaultfd() -> Check {
    const NAME: &str = "userfaultfd";
    match host::check_userfaultfd() {
        Ok(Paging::Move) => Check::new(NAME, Verdict::Ok, "allowed, and has UFFDIO_MOVE"),
        Ok(_) => {
            let detail = "allowed, but faults are slower before Linux 6.8, which has UFFDIO_MOVE";
            Check::new(NAME, Verdict::Warn, detail)
        }
        Err(error @ SetupError::Userfaultfd(_)) if Path::new("/dev/userfaultfd").exists() => {
            Check::new(NAME, Verdict::Fail, error).fixable()
        }
        Err(SetupError::Userfaultfd(_)) => {
            let detail = "there is no /dev/userfaultfd: this needs CONFIG_USERFAULTFD and, before Linux 6.1, root or vm.unprivileged_userfaultfd=1";
            Check::new(NAME, Verdict::Fail, detail)
        }
        Err(error) => Check::new(NAME, Verdict::Fail, error),
    }
}

fn memlock(memory: usize) -> Check {
    let needed = host::memlock_needed(memory) as u64;
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft);
    let guest = format!("a guest of {} MiB", memory >> 20);
    if limit >= needed || has_capability(CAP_IPC_LOCK) {
        return Check::new("memlock", Verdict::Ok, format!("enough for {guest}"));
    }
    let (status, effect) = if host::has_swap() {
        (Verdict::Fail, "plaintext could reach swap")
    } else {
        (Verdict::Warn, "that is safe only while there is no swap")
    };
    let (limit, needed) = (limit >> 10, needed.div_ceil(1024));
    let detail = format!("the limit is {limit} KiB and {guest} needs {needed}: {effect}");
    Check::new("memlock", status, detail).fixable()
}

fn tun() -> Check {
    match File::options().read(true).write(true).open("/dev/net/tun") {
        Ok(_) => Check::new("tun", Verdict::Ok, "/dev/net/tun opens"),
        Err(error) => Check::new(
            "tun",
            Verdict::Warn,
            format!("no --tap: /dev/net/tun: {error}"),
        )
        .fixable(),
    }
}

fn tap(name: &str) -> Check {
    let interface = Path::new("/sys/class/net").join(name);
    let owner = read(interface.join("owner"));
    let (status, detail) = if !interface.exists() {
        let detail = format!("{name} does not exist; only --tap needs it");
        return Check::new("tap", Verdict::Warn, detail).fixable();
    } else if owner.is_empty() {
        (
            Verdict::Warn,
            "is not a tap: choose another name with --tap",
        )
    } else if owner == geteuid().to_string() || owner == "-1" || has_capability(CAP_NET_ADMIN) {
        (Verdict::Ok, "exists, and this user may use it")
    } else {
        (
            Verdict::Warn,
            "belongs to another user: choose another name with --tap",
        )
    };
    Check::new("tap", status, format!("{name} {detail}"))
}

fn cipher() -> Check {
    if is_x86_feature_detected!("aes") && is_x86_feature_detected!("pclmulqdq") {
        Check::new("cipher", Verdict::Ok, "the CPU has AES instructions")
    } else {
        Check::new(
            "cipher",
            Verdict::Warn,
            "the CPU has no AES instructions, so faults are slower",
        )
    }
}

fn has_capability(bit: u32) -> bool {
    let status = read("/proc/self/status");
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let mask = mask.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> bit & 1 == 1)
}
