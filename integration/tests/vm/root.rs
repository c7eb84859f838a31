//! Which root each way in gets: the CPU's, or the one that was named, and never another.

use std::fs;
use std::process::Command;

use integration::exec::under;
use integration::signer::Keyring;
use integration::{Guest, Launch, built, cryptvmm, eventually, role, run_in_lab, sh, stdout_of};
use memory_backend::KeyRoot;
use memory_backend::host::{HOST_FILE, KEY_ROOT_VARIABLE};
use memory_backend::{Config, EncryptedMemory, SetupError};
use serde_json::json;

use crate::assert_refused;
use crate::snapshots::filled;

const BOTH_WAYS_ON: [&str; 5] = [
    "not loaded",
    "cryptvmm setup",
    "--key-root",
    "tpm     a cold boot",
    "memory  a flawless image",
];
const OVERLAY: &str = "overlay() { mkdir -p /run/over$1/up /run/over$1/work
    mount -t overlay -o lowerdir=$1,upperdir=/run/over$1/up,workdir=/run/over$1/work overlay $1; }";

#[test]
#[ignore = "test-lab"]
fn the_cpu_is_the_default_and_any_other_root_is_chosen_by_name() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            (lab.key_module, lab.tpm) = (true, true);
            let prefix = ["library", "--prefix=."];
            stdout_of(cryptvmm(&prefix).current_dir(&lab.folder));
            let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../process/capi/examples");
            let mut cc = Command::new("cc");
            cc.arg(format!("{example}/secret.c"));
            cc.args(["-Iinclude", "-Llib", "-lcryptvmm", "-Wl,-rpath,lib"]);
            stdout_of(cc.args(["-o", "secret"]).current_dir(&lab.folder));
        });
    }
    sh(&format!("{OVERLAY}; overlay /etc; overlay /usr/src"));
    let mut vm = filled(&[]);
    assert_eq!(vm.status().key_root, KeyRoot::Cpu);
    stdout_of(cryptvmm(&["ctl", "snapshot", "/run/saved", "--api-sock"]).arg(vm.socket()));
    vm.api().wipe().unwrap();
    vm.wait();
    assert_eq!(doctors_verdict(), "ok");
    a_child_of_exec_never_gets_a_weaker_root();

    unload_the_module();
    with_no_module_and_no_choice_nothing_starts();
    a_flag_overrides_the_variable_and_that_the_file();
    the_doctors_fix_installs_the_module();
}

/// Its last user may take a moment to let go of it.
pub fn unload_the_module() {
    eventually("the module to go", || {
        let mut rmmod = Command::new("/run/lab/busybox");
        let ended = rmmod.args(["rmmod", "cryptvmm_key"]).output().unwrap();
        ended.status.success().then_some(())
    });
}

fn doctors_verdict() -> String {
    let report = cryptvmm(&["doctor", "--json"]).output().unwrap().stdout;
    let report: serde_json::Value = serde_json::from_slice(&report).unwrap();
    let mut checks = report["readiness"].as_array().unwrap().iter();
    let status = &checks.find(|check| check["name"] == "key root").unwrap()["status"];
    assert_eq!(report["can_run"], status != "fail");
    status.as_str().unwrap().into()
}

fn a_child_of_exec_never_gets_a_weaker_root() {
    // A pager has the device open exactly if its root is in the CPU.
    let count = "ls -l /proc/$$/task/*/fd | grep -c cryptvmm-key || true";
    let devices_after = |flag, prefix: &str| {
        let mut shell = under(&[flag], "sh");
        stdout_of(shell.args(["-c", &format!("{prefix} sh -c \"$0\""), count]))
    };
    assert_eq!(devices_after("--key-root=memory", ""), "0\n", "the control");
    let weaker = stdout_of(under(&["--key-root=memory"], "printenv").arg("CRYPTVMM_EXEC_SETTINGS"));
    let binary = built().binary.display();
    for prefix in [
        "env -i".into(),
        "CRYPTVMM_EXEC_SETTINGS=".into(),
        format!("CRYPTVMM_EXEC_SETTINGS='{}'", weaker.trim()),
        format!("{KEY_ROOT_VARIABLE}=memory '{binary}' exec --"),
    ] {
        let devices = devices_after("--clear-pages=4096", &prefix);
        assert_eq!(devices, "1\n", "{prefix}");
    }
    let mut nested = under(&["--clear-pages=4096"], &built().binary);
    nested.args(["exec", "--key-root=memory", "true"]);
    assert_refused(&mut nested, 2, &["weaker than the root"]);

    // Neither another user nor a changed root has the device, unless it has /dev/kvm.
    sh("chmod 600 /dev/cryptvmm-key; chmod 666 /dev/userfaultfd
        mkdir /run/jail; mount --rbind / /run/jail; mount --make-rprivate /run/jail
        mount -t tmpfs tmpfs /run/jail/dev");
    let run = |prefix: &[&str]| {
        let mut command = under(&["--clear-pages=4096"], prefix[0]);
        command.args(&prefix[1..]).args(["echo", "ran"]);
        command
    };
    let prefixes = [["setpriv", "--reuid=1234"], ["chroot", "/run/jail"]];
    for prefix in &prefixes {
        assert_refused(&mut run(prefix), 1, &["can open neither"]);
    }
    sh("chmod 666 /dev/kvm; cp -a /dev/kvm /run/jail/dev");
    for prefix in &prefixes {
        assert_eq!(stdout_of(&mut run(prefix)), "ran\n");
    }
}

fn with_no_module_and_no_choice_nothing_starts() {
    let config = json!({"boot-source": {"kernel_image_path": "/run/tiny"}, "drives": []});
    fs::write("vm.json", config.to_string()).unwrap();
    fs::write("/run/tiny", integration::tiny::kernel()).unwrap();
    sh("mkdir /run/keys");
    let keyring = Keyring::new("/run/keys".as_ref());
    for mut command in [
        Guest::tiny(&[]).command,
        cryptvmm(&["run", "--restore=/run/saved", "--identity=identity"]),
        cryptvmm(&["--no-api", "--config-file=vm.json"]),
        cryptvmm(&["exec", "true"]),
        keyring.signer(&["serve", "--socket=s", "--api-sock=api"]),
        Command::new("./secret"),
    ] {
        assert_refused(&mut command, 1, &BOTH_WAYS_ON);
    }
    let memory = EncryptedMemory::new(Config::new(1 << 20));
    assert!(matches!(memory, Err(SetupError::NoRoot(_))));
    assert_eq!(doctors_verdict(), "fail");

    let mut plain = Guest::tiny(&["--encryption=off"]).start();
    let refusal = integration::eventually("the API", || match plain.api().resize(512) {
        Err(control::ClientError::Unreachable { .. }) => None,
        answer => Some(answer.unwrap_err().to_string()),
    });
    assert!(refusal.contains("--encryption off"), "{refusal}");
    plain.send("p");
    assert_eq!(plain.wait(), Some(0));
}

fn a_flag_overrides_the_variable_and_that_the_file() {
    let root_of = |mut launch: Launch, variable: &str| {
        launch.command.env(KEY_ROOT_VARIABLE, variable);
        launch.start().serving().status().key_root
    };
    let restore = || {
        Launch::new(cryptvmm(&[
            "run",
            "--restore=/run/saved",
            "--identity=identity",
        ]))
    };
    assert_eq!(root_of(restore(), "memory"), KeyRoot::Memory);
    let mut misspelt = cryptvmm(&["exec", "true"]);
    assert_refused(misspelt.env(KEY_ROOT_VARIABLE, "ram"), 1, &["not a root"]);

    sh("mkdir /etc/cryptvmm");
    fs::write(HOST_FILE, "\u{feff}{\r\n\"key_root\": \"tpm\"\r\n}\r\n").unwrap();
    assert_eq!(root_of(Guest::tiny(&[]), ""), KeyRoot::usual_tpm());
    assert_eq!(root_of(Guest::tiny(&[]), "memory"), KeyRoot::Memory);
    assert_eq!(
        root_of(Guest::tiny(&["--key-root=tpm"]), "memory"),
        KeyRoot::usual_tpm()
    );
    assert_eq!(sh("printf 12 | ./secret"), "2 bytes, 2 digits\n");
    stdout_of(&mut cryptvmm(&["exec", "true"]));
    assert_eq!(doctors_verdict(), "warn");
    fs::remove_file(HOST_FILE).unwrap();
}

/// The lab has no network and no compiler that is quick enough, so apt and DKMS only take notes.
fn the_doctors_fix_installs_the_module() {
    let fixes = stdout_of(&mut cryptvmm(&["doctor", "--fixes"]));
    sh(&format!(
        r#"mkdir /run/bin; cd /run/bin
        for tool in apt-get dkms; do echo "echo $tool \$* >>/run/calls" >$tool; done
        echo '/run/lab/busybox insmod /run/lab/modules/$1.ko' >modprobe
        chmod +x *; PATH=/run/bin:$PATH {}"#,
        fixes.trim()
    ));
    let (calls, version) = (sh("cat /run/calls"), env!("CARGO_PKG_VERSION"));
    assert!(
        calls.contains("apt-get install -y dkms linux-headers-"),
        "{calls}"
    );
    assert!(calls.ends_with(&format!("dkms install cryptvmm-key/{version}\n")));
    assert!(fs::exists(format!("/usr/src/cryptvmm-key-{version}/dkms.conf")).unwrap());
    assert_eq!(
        sh("cat /etc/modules-load.d/cryptvmm-key.conf"),
        "cryptvmm_key\n"
    );
    assert_eq!(doctors_verdict(), "ok");
}
