//! The commands that fix a host. Each lasting fix also takes effect at once, where it can, and may
//! be run twice.

use std::path::Path;

use images::HOST_ADDRESS;
use memory_backend::SetupError;
use memory_backend::host::TPM;
use nix::unistd::{User, geteuid};
use vmm::kvm::KvmError;

pub(super) const INIT_ON_FREE: &str = r#"if command -v update-grub >/dev/null; then
    mkdir -p /etc/default/grub.d
    echo 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX init_on_free=1"' >/etc/default/grub.d/cryptvmm.cfg
    update-grub
    echo "init_on_free=1 takes effect at the next boot."
else
    echo "Add init_on_free=1 to the kernel's command line in your boot loader."
fi"#;

pub(super) const COMPACTION: &str = "mkdir -p /etc/sysctl.d
echo 'vm.compact_unevictable_allowed = 0' >/etc/sysctl.d/70-cryptvmm.conf
echo 0 >/proc/sys/vm/compact_unevictable_allowed";

/// The shortest way past an error of `cryptvmm run` that is the host's fault.
pub fn quick_fix(error: &vmm::Error) -> Option<String> {
    let own = |device| format!("sudo chown {} /dev/{device}", quoted_user());
    let command = match error {
        vmm::Error::Kvm(KvmError::NoHardware) => {
            return Some(
                "Turn on virtualisation in the firmware (or nesting, in a VM), or run this in the \
                 emulated host: cryptvmm lab -- cryptvmm run ..."
                    .into(),
            );
        }
        vmm::Error::Kvm(KvmError::NoDriver { module }) => format!("sudo modprobe {module}"),
        vmm::Error::Kvm(_) => own("kvm"),
        vmm::Error::Memory(SetupError::Userfaultfd(_)) => own("userfaultfd"),
        vmm::Error::Memory(SetupError::Tpm { path, cause })
            if cause.kind() == std::io::ErrorKind::PermissionDenied && path == Path::new(TPM) =>
        {
            own("tpmrm0")
        }
        vmm::Error::Memory(SetupError::Memlock { .. }) => {
            "sudo prlimit --pid $$ --memlock=unlimited".into()
        }
        _ => return None,
    };
    Some(format!(
        "Fix it for now: {command}\nFix it for good: cryptvmm doctor"
    ))
}

pub(super) fn user() -> String {
    let user = User::from_uid(geteuid()).ok().flatten();
    user.map_or_else(|| geteuid().to_string(), |user| user.name)
}

fn quoted_user() -> String {
    String::from_utf8_lossy(&images::shell_quote(user())).into_owned()
}

pub(super) fn key_module() -> String {
    let program = std::env::current_exe().unwrap_or_else(|_| "cryptvmm".into());
    let program = String::from_utf8_lossy(&images::shell_quote(program)).into_owned();
    format!(
        "# The module takes hardware breakpoints from debuggers and guests, keeps cores out of deep idle
# states, keeps SEV-ES and TDX guests from running, and refuses sleep while it is in use.
{program} key-module --install
{}",
        open_to_group("cryptvmm-key")
    )
}

pub(super) fn load_module(module: &str) -> String {
    format!(
        "mkdir -p /etc/modules-load.d
echo {module} >/etc/modules-load.d/cryptvmm-{module}.conf
modprobe {module}"
    )
}

/// Lets the `kvm` group, and so this user, open `/dev/{device}`.
pub(super) fn open_to_group(device: &str) -> String {
    let user = quoted_user();
    format!(
        r#"groupadd --system --force kvm
usermod --append --groups kvm {user}
mkdir -p /etc/udev/rules.d
echo 'KERNEL=="{device}", GROUP="kvm", MODE="0660"' >/etc/udev/rules.d/70-cryptvmm-{device}.rules
chgrp kvm /dev/{device}
chmod 660 /dev/{device}"#
    )
}

/// Debian gives the TPM to the group `tss`, by a rule that is in its own package.
pub(super) fn tpm() -> String {
    let user = quoted_user();
    format!("apt-get install -y tpm-udev\nusermod --append --groups tss {user}")
}

pub(super) fn memlock() -> String {
    let (user, id) = (quoted_user(), geteuid());
    format!(
        "mkdir -p /etc/security/limits.d
echo {user} - memlock unlimited >/etc/security/limits.d/cryptvmm-{id}.conf"
    )
}

/// Opening it grants nothing: making a tap, or using another's, still takes privilege.
pub(super) fn tun() -> String {
    let load = load_module("tun").replace("modprobe", "[ -e /dev/net/tun ] || modprobe");
    format!(
        r#"{load}
mkdir -p /etc/udev/rules.d
echo 'KERNEL=="tun", MODE="0666"' >/etc/udev/rules.d/70-cryptvmm-tun.rules
chmod 666 /dev/net/tun"#
    )
}

/// A tap of this user's, on the demo guest's network.
pub(super) fn tap(name: &str) -> String {
    let commands = [
        format!("ip tuntap add {name} mode tap user {}", geteuid()),
        format!("ip address add {HOST_ADDRESS}/24 dev {name}"),
        format!("ip link set {name} up"),
    ];
    let (at_boot, now) = (commands.join("\nExecStart="), commands.join("\n    "));
    let (folder, unit) = ("/etc/systemd/system", format!("cryptvmm-{name}.service"));
    format!(
        "mkdir -p {folder}/multi-user.target.wants
cat >{folder}/{unit} <<'END'
[Unit]
Description={name} for cryptvmm

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart={at_boot}

[Install]
WantedBy=multi-user.target
END
ln -sf ../{unit} {folder}/multi-user.target.wants/
if [ ! -e /sys/class/net/{name} ]; then
    {now}
fi"
    )
}
