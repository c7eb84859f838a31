//! The package, as users meet it: on a Debian with systemd, from its installation to its purge.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use images::Image;
use integration::{built, cryptvmm, eventually, stdout_of};
use lab::DebianHost;

use super::assert_has;

const CONTAINER: &str = "sudo podman --runtime cryptvmm-oci run --rm --network none \
                         --annotation cryptvmm.volume.db=/data";
const PAGE: &str = "curl -sS --retry 500 --retry-all-errors --retry-delay 2 http://172.16.0.2/";

/// Runs `make deb`, and returns the package.
fn build(folder: &Path) -> PathBuf {
    let mut make = Command::new("make");
    make.arg("deb").arg(format!("DIST={}", folder.display()));
    stdout_of(make.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")));
    folder.join(concat!(
        "cryptvmm_",
        env!("CARGO_PKG_VERSION"),
        "_amd64.deb"
    ))
}

struct Host(DebianHost);

impl Host {
    /// As `alice`, in a new login.
    fn ssh(&self, script: &str) -> Command {
        let mut ssh = Command::new(self.0.ssh());
        ssh.arg(DebianHost::NAME)
            .arg(format!("set -e; exec 2>&1; {script}"));
        ssh
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let start = std::time::Instant::now();
        let said = stdout_of(&mut self.ssh(script));
        println!("$ {script}    # {:.0?}\n{said}", start.elapsed());
        said
    }

    #[track_caller]
    fn fails(&self, script: &str, words: &[&str]) {
        assert_has(&self.sh(&format!("! {{ {script}; }}")), words);
    }

    fn put(&self, file: &Path, name: &str) {
        stdout_of(
            self.ssh(&format!("cat >{name}"))
                .stdin(File::open(file).unwrap()),
        );
    }

    fn until(&mut self, script: &str) {
        eventually(script, || {
            assert!(self.0.is_running());
            self.ssh(script)
                .output()
                .unwrap()
                .status
                .success()
                .then_some(())
        });
    }

    fn boot(&mut self, kernel: &Image) {
        if self.0.is_running() {
            // Its end may come before the answer.
            drop(self.ssh("sudo systemctl reboot").output());
            eventually("its end", || (!self.0.is_running()).then_some(()));
        }
        self.0.switch_on(kernel).unwrap();
        self.until("true");
        self.sh("systemctl is-system-running --wait");
    }

    /// From this machine, which alone has the identity.
    fn unlock(&self) -> String {
        let mut unlock = cryptvmm(&["unlock", "--ssh", DebianHost::NAME, "--sudo", "--identity"]);
        stdout_of(
            unlock
                .arg(self.0.folder().join("identity"))
                .env("PATH", self.0.folder()),
        )
    }

    fn beside(&self, script: &str) -> String {
        stdout_of(
            Command::new("sh")
                .args(["-ec", script])
                .current_dir(self.0.folder()),
        )
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}",
                fs::read_to_string(self.0.console()).unwrap_or_default()
            );
        }
    }
}

#[test]
#[ignore = "test-full"]
fn lintian_finds_no_error_and_all_parts_are_there() {
    let folder = tempfile::tempdir().unwrap();
    let package = build(folder.path());
    stdout_of(
        Command::new("lintian")
            .args(["--allow-root", "--fail-on=error"])
            .arg(&package),
    );
    let parts = [
        "bin/cryptvmm-oci",
        "bin/containerd-shim-cryptvmm-v2",
        "libcryptvmm.so.0",
        "cryptvmm-pkcs11.so",
        "dkms.conf",
        "70-cryptvmm.rules",
        "containers.conf.d/cryptvmm.conf",
        "conf.d/cryptvmm.toml",
        "cryptvmm-setup.1.gz",
        "completions/cryptvmm",
    ];
    assert_has(
        &stdout_of(Command::new("dpkg-deb").arg("-c").arg(&package)),
        &parts,
    );
}

#[test]
#[ignore = "test-full: debootstrap, which needs root, and several builds by DKMS"]
fn a_debian_host_goes_through_its_whole_life() {
    let mut host = Host(DebianHost::new().unwrap());
    let (package, kernel) = (build(host.0.folder()), host.0.first_kernel.clone());
    host.boot(&kernel);
    install_and_set_up(&mut host, &package);
    run_a_vm_and_a_container(&host);
    sleep_and_wake(&mut host);
    upgrade_under_the_vm(&host, &package);

    host.boot(&kernel);
    the_data_is_there_after_an_unlock(&host);
    follow_an_update_of_the_containers_kernel(&host);
    add_a_service(&host);
    let second = install_a_second_kernel(&host);
    host.boot(&second);
    host.until("sudo journalctl -b -u cryptvmm@web | grep -q 'this host is locked'");
    the_data_is_there_after_an_unlock(&host);
    host.sh(&format!(
        "{PAGE}; sudo cryptvmm status | grep '^web '; sudo systemctl disable --now cryptvmm@web"
    ));
    host.sh("sudo rm -r /var/lib/cryptvmm/web /etc/cryptvmm/web.conf");
    secure_boot_is_explained(&host);
    purge(&host);
}

fn install_and_set_up(host: &mut Host, package: &Path) {
    host.put(package, "cryptvmm.deb");
    host.sh(
        "sudo apt-get install -y ./cryptvmm.deb; sudo modinfo -F signer cryptvmm_key | grep DKMS",
    );
    let recipient = host.beside("age-keygen -o identity; age-keygen -y identity");
    let setup = format!("sudo cryptvmm setup --to {}", recipient.trim());
    let said = host.sh(&setup);
    assert!(said.contains("set up, and unlocked") && !said.contains("warning"));
    assert_has(&host.sh(&setup), &["nothing to change"]);
    host.sh("cryptvmm doctor");
}

fn run_a_vm_and_a_container(host: &Host) {
    host.put(&built().guest.kernel(), "bzImage");
    host.put(&built().guest.initrd(), "initrd");
    host.sh(&format!(
        "nohup cryptvmm run --clear-pages 1024 --kernel bzImage --initrd initrd --tap tap0 >vm.log 2>&1 </dev/null &
         {PAGE}"
    ));
    let busybox = lab::container_images().unwrap().join("busybox");
    host.beside(&format!("tar -C '{}' -cf busybox.tar .", busybox.display()));
    host.put(&host.0.folder().join("busybox.tar"), "busybox.tar");
    host.sh(&format!(
        "sudo podman import -q busybox.tar busybox; sudo cryptvmm disk create /var/lib/cryptvmm/volumes/db.img --size 64M
         {CONTAINER} -d --name shop busybox sh -c 'echo kept >/data/note; sync; exec sleep 99999'
         until sudo podman exec shop cat /data/note; do sleep 1; done
         nohup cryptvmm exec -- sleep 99999 >/dev/null 2>&1 </dev/null &
         until cryptvmm status | grep -q program; do sleep 1; done"
    ));
    // podman has systemd's cgroup driver here.
    host.sh(r#"sudo systemctl daemon-reload; vm=$(sudo cryptvmm status | awk '/^shop / {print $3}')
        grep -x "0::/machine.slice/libpod-$(sudo podman inspect -f '{{.Id}}' shop).scope" /proc/$vm/cgroup
        sudo podman top shop args | grep 'sleep 99999'; sudo podman stats --no-stream shop | grep MB"#);
    assert_has(
        &host.sh("sudo cryptvmm status"),
        &["bzImage  VM", "shop     container", "sleep    program"],
    );
}

fn sleep_and_wake(host: &mut Host) {
    const COUNT: &str = "cat /sys/power/suspend_stats/success";
    // One that cannot be locked keeps the host awake.
    host.sh(
        "kill -STOP $(pgrep -x sleep -u alice); ! sudo systemctl start systemd-suspend.service",
    );
    assert_has(
        &host.sh("sudo journalctl -u cryptvmm-lock"),
        &["program sleep", "is stopped"],
    );
    assert_eq!(
        host.sh(&format!("kill -CONT $(pgrep -x sleep -u alice); {COUNT}")),
        "0\n"
    );

    // The clock wakes it, and is set only once all is locked.
    host.sh(r#"sudo mkdir -p /usr/lib/systemd/system-sleep; alarm=/usr/lib/systemd/system-sleep/alarm
        printf '#!/bin/sh\n[ "$1" = post ] || echo +30 >/sys/class/rtc/rtc0/wakealarm\n' | sudo tee $alarm
        sudo chmod +x $alarm; grep -F '[deep]' /sys/power/mem_sleep"#);
    for round in 1..=2 {
        drop(
            host.ssh("sudo systemctl start systemd-suspend.service")
                .output(),
        );
        host.until(&format!("[ $({COUNT}) = {round} ]"));
        assert_eq!(
            host.sh("sudo cryptvmm status").matches(" locked").count(),
            4
        );
    }
    host.fails(
        &format!("{CONTAINER}:ro busybox true"),
        &["this host is locked"],
    );
    assert_has(
        &host.unlock(),
        &[
            "the keyring: unlocked",
            "VM bzImage: unlocked",
            "container shop: unlocked",
        ],
    );
    assert_has(
        &host.sh(&format!("{PAGE}; sudo podman exec shop cat /data/note")),
        &["Hello", "kept"],
    );
}

fn upgrade_under_the_vm(host: &Host, package: &Path) {
    host.beside(&format!(
        "dpkg-deb -R '{}' newer; sed -i 's/^Version: .*/&+1/' newer/DEBIAN/control; dpkg-deb -Znone -b newer newer.deb",
        package.display()
    ));
    host.put(&host.0.folder().join("newer.deb"), "newer.deb");
    let status = host.sh(&format!(
        "sudo apt-get install -y ./newer.deb; {PAGE}; sudo cryptvmm status"
    ));
    assert!(status.matches(" running").count() == 3 && status.contains("The host is unlocked"));
    host.sh("sudo cryptvmm lock; sudo modprobe -r cryptvmm_key; sudo modprobe cryptvmm_key");
    host.unlock();
    assert_has(
        &host.sh(&format!("{PAGE}; sudo podman exec shop cat /data/note")),
        &["Hello", "kept"],
    );
    // It ends while it is locked.
    host.sh("sudo cryptvmm lock");
}

fn the_data_is_there_after_an_unlock(host: &Host) {
    let read = format!("{CONTAINER} busybox cat /data/note");
    assert_has(
        &host.sh("sudo cryptvmm status; ls -d /sys/class/net/tap0"),
        &["The host is locked: no disk"],
    );
    host.fails(&read, &["this host is locked"]);
    host.unlock();
    assert!(host.sh(&read).ends_with("kept\n"));
}

fn follow_an_update_of_the_containers_kernel(host: &Host) {
    let show = "cd /var/lib/cryptvmm/container-guest; readlink newest; cat newest/recipe";
    let refresh = &format!("sudo systemctl start cryptvmm-guest.service; {show}");
    let before = host.sh(&format!(
        "systemctl is-active --quiet cryptvmm-guest.timer; {show}"
    ));
    assert_eq!(host.sh(refresh), before);
    host.sh("cd /srv/mirror; sudo cp ../update/*.deb .; apt-ftparchive packages . | sudo tee Packages >/dev/null");
    let kernel = |text: &str| {
        text.lines()
            .find(|it| it.contains("linux-image"))
            .unwrap()
            .to_owned()
    };
    assert_ne!(kernel(&host.sh(refresh)), kernel(&before));
}

/// As the unit's comment says.
fn add_a_service(host: &Host) {
    host.sh("sudo mkdir -p /var/lib/cryptvmm/web; sudo cp bzImage initrd /var/lib/cryptvmm/web
        sudo cryptvmm disk create /var/lib/cryptvmm/web/root.luks --size 1M
        echo 'OPTIONS=--disk root.luks --tap tap0 --clear-pages 16384' | sudo tee /etc/cryptvmm/web.conf
        sudo sed -i \"s/user [0-9]*/user $(id -u cryptvmm)/\" /etc/systemd/system/cryptvmm-tap0.service
        sudo chown -R cryptvmm /var/lib/cryptvmm/web; sudo systemctl enable cryptvmm@web");
}

fn install_a_second_kernel(host: &Host) -> Image {
    let (release, image) = (&host.0.second_kernel, Image::in_folder(host.0.folder()));
    host.sh(&format!("sudo apt-get install -y --no-install-recommends linux-image-{release} linux-headers-{release}"));
    for (name, to) in [("vmlinuz", image.kernel()), ("initrd.img", image.initrd())] {
        let mut cat = host.ssh(&format!("sudo cat /boot/{name}-{release}"));
        stdout_of(cat.stdout(File::create(to).unwrap()));
    }
    image
}

/// Secure Boot has the kernel take only modules whose key it trusts, as this parameter does.
fn secure_boot_is_explained(host: &Host) {
    host.sh(
        "sudo cryptvmm lock; until sudo modprobe -r cryptvmm_key; do sleep 1; done
        echo 1 | sudo tee /sys/module/module/parameters/sig_enforce; ls /var/lib/dkms/mok.pub",
    );
    host.fails(
        "sudo cryptvmm setup",
        &["Secure Boot", "mokutil --import /var/lib/dkms/mok.pub"],
    );
}

fn purge(host: &Host) {
    assert_has(
        &host.sh("sudo apt-get purge -y cryptvmm"),
        &["identity is kept"],
    );
    let left = host.sh("sudo find /etc /usr /var /sys/class/net -xdev -path '*cryptvmm*' ! -path '/var/lib/containers/*' ! -type d -o -name tap0 | sort; groups alice");
    assert_eq!(
        left,
        "/var/lib/cryptvmm/identity.age.old\n/var/lib/cryptvmm/volumes/db.img\nalice : alice\n"
    );
}
