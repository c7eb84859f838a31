//! Lets the group `kvm`, and the operator, use what a VM needs.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use memory_backend::KeyRoot;
use nix::unistd::{Group, User};
use vmm::kvm::KvmError;

use crate::Choices;
use crate::change::{Change, quoted};

const RULES: &str = include_str!("../../../packaging/70-cryptvmm.rules");
const FOR_THE_GROUP: [&str; 3] = ["/dev/kvm", "/dev/userfaultfd", "/dev/cryptvmm-key"];
/// Opening it grants nothing: making a tap, or using another's, still takes privilege.
const TUN: &str = "/dev/net/tun";

fn group(name: &str) -> Option<Group> {
    Group::from_name(name).ok().flatten()
}

pub(crate) fn before_modules(choices: &Choices) -> Vec<Change> {
    let make_group = Change::new("10-group", "make the group kvm");
    let make_group = group("kvm")
        .is_none()
        .then(|| make_group.run("groupadd --system --force kvm", "groupdel kvm || true"));
    let rules = Change::new("11-rules", "give the group kvm its devices at every boot");
    let is_packaged = Path::new("/lib/udev/rules.d/70-cryptvmm.rules").exists();
    let rules = (!is_packaged).then(|| rules.write("/etc/udev/rules.d/70-cryptvmm.rules", RULES));
    let driver = match vmm::kvm::check() {
        Err(KvmError::NoDriver { module }) => Some(load(module)),
        _ => None,
    };
    let tun = (!Path::new(TUN).exists()).then(|| load("tun"));
    let of_user = choices
        .user
        .iter()
        .flat_map(|user| for_user(user, &choices.root));
    let all = [make_group, rules, driver, tun]
        .into_iter()
        .flatten()
        .chain(of_user);
    all.filter_map(Change::if_any).collect()
}

fn load(module: &str) -> Change {
    Change::new(
        format!("12-{module}"),
        format!("load the module {module}, now and at every boot"),
    )
    .write(
        &format!("/etc/modules-load.d/cryptvmm-{module}.conf"),
        &format!("{module}\n"),
    )
    .run(&format!("modprobe {module}"), "")
    .optional()
}

fn for_user(user: &User, root: &KeyRoot) -> Vec<Change> {
    let (name, id, word) = (&user.name, user.uid, quoted(&user.name));
    let join = |group_name: &str, first: &str| {
        let is_in = group(group_name).is_some_and(|it| it.gid == user.gid || it.mem.contains(name));
        let what = format!("add {name} to the group {group_name}, from the next login");
        let script = format!("{first}usermod --append --groups {group_name} {word}");
        let undo = format!("gpasswd --delete {word} {group_name} >/dev/null || true");
        (!is_in).then(|| Change::new(format!("13-{id}-{group_name}"), what).run(&script, &undo))
    };
    // Debian gives the TPM to the group tss, by a rule that is in a package of its own.
    let needs_tpm = *root == KeyRoot::usual_tpm();
    let tpm = join(
        "tss",
        "getent group tss >/dev/null || apt-get install -y tpm-udev\n",
    );
    let limit = Change::new(
        format!("14-{id}"),
        format!("let {name} lock any amount of memory, from the next login"),
    )
    .write(
        &format!("/etc/security/limits.d/cryptvmm-{id}.conf"),
        &format!("{name} - memlock unlimited\n"),
    );
    [join("kvm", ""), tpm.filter(|_| needs_tpm), Some(limit)]
        .into_iter()
        .flatten()
        .collect()
}

/// The rules act only on devices that appear after them, and only where udev runs.
pub(crate) fn after_modules(loads_a_module: bool) -> Option<Change> {
    let kvm = group("kvm").map(|it| it.gid.as_raw());
    let open = |change: Change, device: &str| {
        let (mode, wanted) = if device == TUN {
            ("666", 0o6)
        } else {
            ("660", 0o60)
        };
        let script =
            format!("[ ! -e {device} ] || {{ chgrp kvm {device}; chmod {mode} {device}; }}");
        match Path::new(device).metadata() {
            Ok(now) if now.mode() & 0o6 == 0o6 => change,
            Ok(now) if now.mode() & wanted == wanted && Some(now.gid()) == kvm => change,
            Ok(now) => {
                let (group, mode) = (now.gid(), now.mode() & 0o777);
                let undo = format!(
                    "[ ! -e {device} ] || {{ chgrp {group} {device}; chmod {mode:o} {device}; }}"
                );
                change.run(&script, &undo)
            }
            Err(_) if loads_a_module => change.run(&script, ""),
            Err(_) => change,
        }
    };
    let change = Change::new("30-devices", "give the group kvm its devices now");
    FOR_THE_GROUP
        .into_iter()
        .chain([TUN])
        .fold(change, open)
        .if_any()
}
