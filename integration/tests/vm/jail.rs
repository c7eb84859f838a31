//! A chroot as the jailer leaves it: three device nodes, no privilege and no environment.

use std::fs;
use std::path::Path;
use std::process::Command;

use integration::{Launch, built, cryptvmm, role, run_in_lab, sh, tiny};
use memory_backend::KeyRoot;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::firecracker::{drive, with};

#[test]
#[ignore = "test-lab"]
fn this_build_works_there_with_its_libraries() {
    if role().is_none() {
        return run_in_lab("lab", |lab| lab.key_module = true);
    }
    let libraries = "$(ldd firecracker-cryptvmm | grep -o '/[^ ]*')";
    boot_save_and_restore(&built().binary, libraries);
}

#[test]
#[ignore = "test-full"]
fn the_static_binary_of_make_dist_works_there_alone() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            lab.key_module = true;
            crate::install::unpack_dist(&lab.folder);
        });
    }
    boot_save_and_restore("firecracker-cryptvmm".as_ref(), "");
}

/// `libraries` are shell words for the other files that the jail gets.
fn boot_save_and_restore(binary: &Path, libraries: &str) {
    let recipient = crate::snapshots::make_identity();
    fs::write("tiny", tiny::kernel()).unwrap();
    let config = json!({
        "boot-source": {"kernel_image_path": "tiny", "boot_args": format!("cryptvmm.lock_to={recipient}")},
        "drives": [drive("root", "disk", true)],
        "network-interfaces": [{"iface_id": "a", "host_dev_name": "tap0"}],
        "vsock": {"guest_cid": 3, "uds_path": "v.sock"},
        "clear": {"pages": 400},
    });
    fs::write("vm.json", config.to_string()).unwrap();
    sh(&format!(
        "mkdir -p /run/jail/dev/net /run/jail/run; cp tiny vm.json identity /run/jail
         cp '{}' /run/jail/firecracker-cryptvmm; cd /run/jail
         truncate -s 1M disk; touch /run/namespace
         unshare --net=/run/namespace ip tuntap add tap0 mode tap user 123
         cp -aL --parents /dev/kvm /dev/userfaultfd /dev/net/tun {libraries} .; chown -R 123:123 .",
        binary.display()
    ));
    let jailed = |arguments: &[&str]| {
        let mut command = Command::new("/usr/bin/nsenter");
        command.args([
            // As with the jailer's --netns.
            "--net=/run/namespace",
            "/usr/sbin/chroot",
            "--userspec=123:123",
            "/run/jail",
            "/firecracker-cryptvmm",
            "--id=x",
        ]);
        command.args([
            "--start-time-us=1",
            "--start-time-cpu-us=1",
            "--parent-cpu-time-us=1",
        ]);
        command.args(arguments).env_clear();
        Launch::at(command, "/run/jail/run/firecracker.socket".as_ref())
            .start()
            .serving()
    };
    let mut vm = jailed(&["--config-file=vm.json"]);
    vm.order('w');
    let status = vm.status();
    assert_eq!((status.pages, status.key_root), (400, KeyRoot::Cpu));
    crate::snapshots::save(&vm, "");
    vm.signal(Signal::SIGTERM);
    vm.wait();

    let mut vm = jailed(&["--identity=identity"]);
    vm.ask(
        "PUT /snapshot/load",
        with(crate::snapshots::files(""), "resume_vm", true),
    );
    vm.send("cp");
    assert_eq!((vm.wait(), &*vm.console.text()), (Some(0), "c"));

    let mut vm = Launch::at(
        cryptvmm(&["--no-api", "--config-file=vm.json"]),
        "/run/firecracker.socket".as_ref(),
    );
    vm.command.current_dir("/run/jail");
    let mut vm = vm.start();
    vm.order('w');
    assert!(!vm.socket().exists());
    vm.send("r");
    assert_eq!(vm.wait(), Some(0));
}
