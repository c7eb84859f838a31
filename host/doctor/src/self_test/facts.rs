//! What a bug report should say of the host. Only what all machines of a kind share goes in.

use crate::{is_in_a_vm, read};

const KVM_PARAMETERS: [(&str, &str); 6] = [
    ("kvm_intel", "ept"),
    ("kvm_intel", "pml"),
    ("kvm_intel", "enable_apicv"),
    ("kvm_amd", "npt"),
    ("kvm_amd", "avic"),
    ("kvm", "tdp_mmu"),
];

pub(super) fn of_this_host() -> Vec<(&'static str, String)> {
    let (cpuinfo, system) = (read("/proc/cpuinfo"), read("/etc/os-release"));
    let model = field(&cpuinfo, "model name", ':');
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let nesting = match is_in_a_vm() {
        true => ", under a hypervisor",
        false => "",
    };
    let (release, system) = (
        read("/proc/sys/kernel/osrelease"),
        field(&system, "PRETTY_NAME", '='),
    );
    let parameters = KVM_PARAMETERS.iter().filter_map(|(module, name)| {
        let value = read(format!("/sys/module/{module}/parameters/{name}"));
        (!value.is_empty()).then(|| format!("{module}.{name}={value}"))
    });
    let mut facts = vec![
        ("cryptvmm", env!("CARGO_PKG_VERSION").into()),
        ("linux", format!("{}, {system}", version_of(&release))),
        ("cpu", format!("{cores} of {model}{nesting}")),
        ("kvm", Vec::from_iter(parameters).join(" ")),
    ];
    facts.retain(|(_, detail)| !detail.is_empty());
    facts
}

fn field<'text>(text: &'text str, name: &str, separator: char) -> &'text str {
    let mut pairs = text.lines().filter_map(|line| line.split_once(separator));
    let value = pairs.find(|(key, _)| key.trim() == name);
    value.map_or("unknown", |(_, value)| value.trim().trim_matches('"'))
}

/// The rest of a release's name is its builder's to choose.
fn version_of(release: &str) -> &str {
    let end = release.find(|c: char| !c.is_ascii_digit() && c != '.');
    &release[..end.unwrap_or(release.len())]
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_kernels_local_name_is_left_out() {
        let releases = ["6.12.57+deb12-amd64", "7.3.0-laptop", "6.8"];
        assert_eq!(releases.map(super::version_of), ["6.12.57", "7.3.0", "6.8"]);
    }
}
