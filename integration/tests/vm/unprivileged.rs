//! An ordinary user, on a host that starts out unfit. The host is the lab, so its settings are
//! ours to change.

use std::process::Command;

use integration::{Launch, built, fetch, in_lab, sh, stdout_of};

use crate::assert_refused;

/// Makes the user, gives them the program and the guest, and turns swap on.
fn set_up_host() {
    let built = built();
    sh(&format!(
        "mkdir /run/etc /run/work; mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work overlay /etc
         useradd --no-log-init --no-create-home tester
         mkdir /run/user; cp '{}' '{}'/* /run/user; chmod -R a+rX /run/user
         truncate -s 16M /run/swap; swap=$(losetup --find --show /run/swap); mkswap $swap; swapon $swap",
        built.binary.display(),
        built.guest.folder().display(),
    ));
}

/// `cryptvmm`, in a new login session of the user.
fn as_user(arguments: &[&str]) -> Command {
    let mut command = Command::new("runuser");
    command
        .args(["-u", "tester", "--", "./cryptvmm"])
        .args(arguments)
        .current_dir("/run/user");
    command
}

fn apply_the_doctors_fixes() {
    std::fs::write(
        "/run/fixes",
        stdout_of(&mut as_user(&["doctor", "--fixes"])),
    )
    .unwrap();
    // The lab's /boot is not its own.
    sh(
        "mkdir -p /run/bin; ln -sf /bin/true /run/bin/update-grub; PATH=/run/bin:$PATH sh /run/fixes",
    );
}

fn failures() -> Vec<String> {
    let output = as_user(&["doctor", "--json"]).output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["can_run"], output.status.success());
    let checks = report["readiness"].as_array().unwrap().iter();
    let failed = checks.filter(|check| check["status"] != "ok");
    failed
        .map(|check| check["name"].as_str().unwrap().into())
        .collect()
}

const RUN: [&str; 6] = [
    "run",
    "--kernel=bzImage",
    "--initrd=initrd",
    "--cmdline=quiet",
    "--tap=tap0",
    "--clear-pages=20000",
];

#[test]
#[ignore = "test-lab"]
fn each_obstacle_names_its_fix_and_after_the_doctors_a_user_boots() {
    in_lab(|| {
        set_up_host();
        sh("/run/lab/busybox rmmod kvm_amd kvm");
        assert_refused(
            &mut as_user(&RUN),
            1,
            &["/dev/kvm does not exist", "sudo modprobe kvm_amd"],
        );
        sh(
            "/run/lab/busybox sh -c 'for module in /run/lab/modules/*kvm*; do insmod $module; done'",
        );
        assert_eq!(failures(), ["kvm", "userfaultfd", "memlock", "tap"]);

        for device in ["kvm", "userfaultfd"] {
            let fix = format!("chown 'tester' /dev/{device}");
            assert_refused(&mut as_user(&RUN), 1, &["Permission denied", &fix]);
            sh(&fix);
        }
        assert_refused(
            &mut as_user(&RUN),
            1,
            &["swap", "memlock limit must be at least", "sudo prlimit"],
        );
        let generate = ["signer", "generate", "--out=/tmp/new.age"];
        assert_refused(&mut as_user(&generate), 1, &["swap", "as root"]);
        sh("swapoff /dev/loop0");
        assert_refused(
            &mut as_user(&RUN),
            1,
            &["too low to lock Clear", "sudo ip tuntap add tap0"],
        );
        sh("swapon /dev/loop0; chown root /dev/kvm /dev/userfaultfd");

        apply_the_doctors_fixes();
        sh("PATH=/run/bin:$PATH sh /run/fixes");
        assert_eq!(failures(), [""; 0]);
        let lasting =
            sh("cd /run/etc; cat udev/rules.d/* systemd/system/multi-user.target.wants/*");
        for line in [
            r#"KERNEL=="userfaultfd", GROUP="kvm", MODE="0660""#,
            "ExecStart=ip tuntap add tap0",
        ] {
            assert!(lasting.contains(line), "{lasting}");
        }

        let mut guest = Launch::new(as_user(&RUN)).start().booted();
        let owner = std::os::unix::fs::MetadataExt::uid(&guest.socket().metadata().unwrap());
        assert_ne!(owner, 0);
        guest.api().resize(1024).unwrap();
        assert!(!fetch("/").unwrap().is_empty());
        guest.send("poweroff -f\n");
        assert_eq!(guest.wait(), Some(0));
        assert_eq!(guest.messages_but_thrashing(), "");
    });
}

#[test]
#[ignore = "test-full"]
fn the_demo_uses_kvm_directly_for_a_user_who_has_it() {
    in_lab(|| {
        set_up_host();
        apply_the_doctors_fixes();
        let shown = stdout_of(&mut as_user(&["demo", "--image=."]));
        assert!(
            shown.starts_with("Using this machine's hardware KVM."),
            "{shown}"
        );
        assert!(
            shown.contains("Done.") && !shown.contains("everything"),
            "{shown}"
        );

        crate::root::unload_the_module();
        let shown = stdout_of(&mut as_user(&["demo", "--image=."]));
        assert!(shown.contains("the weaker --key-root memory"), "{shown}");
        assert!(shown.contains("would have given everything"), "{shown}");
    });
}
