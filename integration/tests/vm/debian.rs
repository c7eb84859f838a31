//! The recipe of docs/debian.md.

use std::process::Command;

use integration::{Launch, built, cryptvmm, eventually, role, run_in_lab, sh, stdout_of};

use crate::devices::{ctl, published_page};
use crate::encrypted_disks::secret_of;

#[test]
#[ignore = "test-full: debootstrap, which needs root, and a boot of systemd"]
fn an_encrypted_disk_from_debootstrap_boots_serves_a_published_port_and_shuts_down_cleanly() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/debian-disk.sh");
            stdout_of(Command::new(script).arg(lab.folder.join("debian")));
            let encrypt = "cd debian; age-keygen -o identity
                \"$0\" disk create root.luks --from root.ext4 --to $(age-keygen -y identity); rm root.ext4";
            let mut shell = Command::new("sh");
            shell.args(["-ec", encrypt]).arg(&built().binary);
            stdout_of(shell.current_dir(&lab.folder));
            lab.modules = ["dm_crypt", "ecb", "xts"].map(String::from).into();
        });
    }
    let mut command = cryptvmm(&["run", "--kernel=bzImage", "--initrd=initrd"]);
    command.args([
        "--disk=root.luks",
        "--identity=identity",
        "--memory=512M",
        "--publish=8080:80",
    ]);
    command.args(["--entropy", "--balloon", "--clear-pages=65536"]);
    command.current_dir("debian");
    let mut guest = Launch::new(command).start();
    guest.console.until("root@debian:~#");
    guest.shell("bind 'set enable-bracketed-paste off'; stty -echo; PS1=");
    assert_eq!(guest.shell("systemctl is-system-running --wait"), "running");
    eventually("DHCP", || {
        (guest.shell("ip -4 address").contains("172.16.0.2/24")).then_some(())
    });
    assert!(guest.shell("lsmod").contains("virtio_balloon"));

    let server =
        "systemd-socket-activate -l 80 -a --inetd sh -c 'read -r a; read -r b; cat /etc/hostname'";
    guest.send(format!("{server} &\n"));
    guest.console.until("Listening on");
    assert_eq!(published_page(), "debian\n");

    guest.shell("echo kept >/root/note");
    stdout_of(&mut ctl(&guest, &["shutdown", "--timeout=15m"]));
    assert_eq!(guest.wait(), Some(0));
    std::env::set_current_dir("debian").unwrap();
    // cryptsetup cannot read a file in the shared folder.
    let device = sh("losetup --find --show root.luks");
    let (device, secret) = (device.trim(), secret_of(device.trim()));
    sh(&format!(
        "{secret} | DM_DISABLE_UDEV=1 cryptsetup open --key-file - {device} root"
    ));
    assert_eq!(sh("debugfs -R 'cat /root/note' /dev/mapper/root"), "kept\n");
    assert!(!sh("dumpe2fs -h /dev/mapper/root").contains("needs_recovery"));
}
