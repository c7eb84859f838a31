//! The kernel module by itself: its keys, and each hazard to its master.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::process::{Child, Command, Stdio};
use std::thread;

use images::Linux;
use integration::signer::Daemon;
use integration::{Stream, cryptvmm, eventually, lab_for, sh, stdout_of};

use super::kvm::Vendor;
use super::outside::{in_watched_lab, registers, reveal, words_in_log, words_in_ram};
use super::{DEVICE, open_device};

pub const LOST: &str = "EKEYREVOKED";
const REFUSED: &str = "ENOSPC ENOSPC";
const FTRACE_SWITCH: &str = "/proc/sys/kernel/ftrace_enabled";
/// In the part of a dump that has the debug registers, unless they are all clear.
const FULL_DUMP: &str = "CR3:";

pub fn key_user(cpu: u8, arguments: &[&str]) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", &cpu.to_string(), "./key_user"]);
    command.args(arguments);
    command
}

fn derive(cpu: u8, device: &File) -> String {
    stdout_of(key_user(cpu, &["derive", "7"]).stdin(device.try_clone().unwrap()))
}

/// A process that the module counts as a user, for as long as this lives.
pub struct User {
    process: Child,
    master: String,
}

impl User {
    pub fn join() -> Self {
        let mut user = key_user(0, &["join"]);
        let mut process = user
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let master = Stream::collect(process.stdout.take().unwrap()).until("\n");
        Self { process, master }
    }

    /// Under the master that it has found.
    pub fn derive(&self, cpu: u8) -> String {
        stdout_of(key_user(cpu, &["derive", "7", &self.master]).stdin(open_device()))
    }
}

impl Drop for User {
    fn drop(&mut self) {
        self.process.wait().unwrap();
    }
}

pub fn on_cpu(cpu: u8, action: &str) -> String {
    stdout_of(&mut key_user(cpu, &[action]))
}

fn set_online(is_online: bool) {
    let switch = "/sys/devices/system/cpu/cpu1/online";
    fs::write(switch, u8::from(is_online).to_string()).unwrap();
}

/// Derives keys on both CPUs for as long as it lives.
struct Load([Child; 2]);

impl Load {
    fn start() -> Self {
        Self([0, 1].map(|cpu| {
            let mut user = key_user(cpu, &["load"]);
            user.stdin(open_device()).spawn().unwrap()
        }))
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        for user in &mut self.0 {
            let had_ended = user.try_wait().unwrap().is_some();
            user.kill().and_then(|()| user.wait()).unwrap();
            assert!(!had_ended || thread::panicking(), "a derivation went wrong");
        }
    }
}

/// Has the kernel log the registers of a CPU that is in kernel mode, as a warning would.
fn dump_registers_to_the_log() -> String {
    sh("dmesg -c");
    eventually("a dump from kernel mode", || {
        let log = sh("echo l >/proc/sysrq-trigger; dmesg");
        let mut lines = log.lines().skip_while(|line| !line.contains("RIP: 0010:"));
        lines.any(|line| line.contains("R13:")).then_some(log)
    })
}

fn debuggers_are_refused_and_unloading_waits() {
    let device = open_device();
    assert_eq!([0, 1].map(|cpu| on_cpu(cpu, "watch")), [REFUSED; 2]);
    sh("! /run/lab/bin/rmmod cryptvmm_key");
    assert_eq!(derive(0, &device), derive(1, &device));
    assert_eq!(registers(), "AA");
}

fn an_unknown_hypervisors_guest_is_repaired_after() {
    Vendor::loaded().disguise();
    let key = derive(0, &open_device());
    // The control: nobody repairs a master that is not in use.
    eventually("damage", || {
        on_cpu(1, "guest");
        (registers() == "Ax").then_some(())
    });
    let user = User::join();
    assert_eq!(registers(), "AA");
    for cpu in [0, 1] {
        on_cpu(cpu, "guest");
        eventually("a repair, unasked", || (registers() == "AA").then_some(()));
        on_cpu(cpu, "guest");
        assert_eq!(user.derive(cpu), key);
    }
}

fn a_cpu_leaves_empty_and_comes_back_reserved() {
    let device = open_device();
    let key = derive(1, &device);
    set_online(false);
    assert_eq!(registers(), "A0");
    set_online(true);
    assert_eq!(registers(), "AA");
    assert_eq!(on_cpu(1, "watch"), REFUSED);
    assert_eq!(derive(1, &device), key);
}

fn no_word_is_in_ram_or_the_log_under_load() {
    let _load = Load::start();
    for _ in 0..3 {
        dump_registers_to_the_log();
        assert_eq!((words_in_log(), words_in_ram()), (0, 0));
    }
}

fn sleep_is_refused_while_the_master_is_in_use() {
    // The kernel then turns back once it has frozen all processes.
    sh("echo freezer >/sys/power/pm_test; echo 0 >/sys/module/suspend/parameters/pm_test_delay");
    let user = User::join();
    let key = user.derive(0);
    assert_eq!(
        sh("cat /proc/cryptvmm-key"),
        format!("{}\n", user.process.id())
    );
    assert_eq!(sh("setpriv --reuid=65534 cat /proc/cryptvmm-key"), "");
    let refusal = fs::write("/sys/power/state", "freeze").unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ResourceBusy);
    assert!(sh("dmesg").contains("refusing to sleep"));
    assert_eq!(user.derive(0), key);

    // An open device alone keeps nothing awake.
    let _device = open_device();
    drop(user);
    fs::write("/sys/power/state", "freeze").unwrap();
    assert_eq!(registers(), "00");
    assert_ne!(derive(0, &open_device()), key);
    assert_eq!(registers(), "BB");
}

fn a_lost_master_gives_errors_and_never_another_key() {
    let old = User::join();
    let key = old.derive(0);
    set_online(false);
    on_cpu(0, "guest");
    assert_eq!(old.derive(0), LOST);
    assert!(sh("dmesg").contains("the master is lost"));
    set_online(true);
    let new_key = derive(1, &open_device());
    assert!(new_key.len() == 64 && new_key != key);
    assert_eq!(registers(), "CC");
    assert_eq!(old.derive(0), LOST);
}

fn no_switch_lets_the_master_into_the_log() {
    let refusal = fs::write(FTRACE_SWITCH, "0").unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ResourceBusy);
    sh("mount -t debugfs none /sys/kernel/debug; echo 0 >/sys/kernel/debug/kprobes/enabled");
    let _load = Load::start();
    assert!(!dump_registers_to_the_log().contains(FULL_DUMP));
    assert_eq!((words_in_log(), words_in_ram()), (0, 0));

    // The control for both searches.
    fs::write("/dev/kmsg", reveal() + "\n").unwrap();
    assert!(words_in_log() == 4 && words_in_ram() >= 4);
}

/// The longest that a CPU may take to wake, in microseconds.
fn idle_limit() -> i32 {
    let mut limit = [0; 4];
    let mut device = File::open("/dev/cpu_dma_latency").unwrap();
    device.read_exact(&mut limit).unwrap();
    i32::from_ne_bytes(limit)
}

fn unloading_clears_the_registers_and_gives_all_back() {
    assert_eq!(idle_limit(), 10);
    crate::root::unload_the_module();
    assert_eq!(registers(), "00");
    let report = stdout_of(&mut cryptvmm(&["doctor", "--fixes"]));
    assert!(report.contains("setup --minimal"), "{report}");
    assert_eq!(on_cpu(1, "watch"), "set set");
    assert!(idle_limit() > 1_000_000);
    let mut busy = Command::new("taskset");
    let _busy = Daemon::start(busy.args(["-c", "1", "dd", "if=/dev/zero", "of=/dev/null"]));
    sh("dmesg -c");
    eventually("a full dump", || {
        let log = sh("echo l >/proc/sysrq-trigger; dmesg");
        log.contains(FULL_DUMP).then_some(())
    });
}

fn it_does_not_load_without_its_hooks() {
    fs::write(FTRACE_SWITCH, "0").unwrap();
    sh("! /run/lab/bin/insmod real.ko");
    assert!(sh("dmesg").contains("Set kernel.ftrace_enabled=1"));
    fs::write(FTRACE_SWITCH, "1").unwrap();
}

fn kdf(key: &str, label: &str, context: &str) -> String {
    let derived = sh(&format!(
        "openssl kdf -binary -keylen 32 -kdfopt mac:CMAC -kdfopt cipher:AES-256-CBC \
         -kdfopt hexkey:{key} -kdfopt salt:{label} -kdfopt hexinfo:{context} KBKDF | od -vAn -tx1"
    ));
    derived.replace([' ', '\n'], "")
}

fn keys_are_openssls_for_each_user_and_secret() {
    // Each build has passed NIST's vector by the time that it is loaded.
    sh("dmesg -c; /run/lab/bin/insmod test.ko; dmesg | grep 'WARNING.*cryptvmm_key'");
    assert_eq!(registers(), "DD");
    assert!(!sh("dmesg").contains("DR0"), "a real warning shows them");
    sh(&format!("chmod 666 {DEVICE}; cp key_user /dev/shm"));
    let rising = |count: u8| hex::encode(Vec::from_iter(0..count));
    for (user, byte) in [(0_u32, 0_u8), (0, 201), (65534, 201)] {
        let zeros = |count| "00".repeat(count);
        let context = format!("{user:08x}{}{}", hex::encode([byte; 32]), zeros(16));
        let pad = kdf(&rising(32), "pad", &context);
        let unwrapped = Vec::from_iter(hex::decode(pad).unwrap().iter().map(|byte| !byte));
        let expected = kdf(&hex::encode(unwrapped), "key", &(zeros(36) + &rising(16)));
        let key = sh(&format!(
            "setpriv --reuid={user} sh -c '/dev/shm/key_user derive {byte} <{DEVICE}'"
        ));
        assert_eq!(key, expected);
    }
    let after_dropping = format!("setpriv --reuid=65534 /dev/shm/key_user derive 7 <{DEVICE}");
    assert_eq!(sh(&after_dropping), derive(0, &open_device()));
}

fn survives_each_hazard(linux: Linux) {
    in_watched_lab(
        |lab| (lab.cpus, lab.linux) = (2, linux),
        || {
            assert_eq!(registers(), "AA");
            let report = stdout_of(&mut cryptvmm(&["doctor"]));
            assert!(report.contains("the key module is usable"), "{report}");
            debuggers_are_refused_and_unloading_waits();
            an_unknown_hypervisors_guest_is_repaired_after();
            a_cpu_leaves_empty_and_comes_back_reserved();
            no_word_is_in_ram_or_the_log_under_load();
            sleep_is_refused_while_the_master_is_in_use();
            a_lost_master_gives_errors_and_never_another_key();
            no_switch_lets_the_master_into_the_log();
            unloading_clears_the_registers_and_gives_all_back();
            it_does_not_load_without_its_hooks();
            keys_are_openssls_for_each_user_and_secret();
        },
    );
}

#[test]
#[ignore = "test-full"]
fn the_master_survives_each_hazard_and_is_never_in_ram() {
    survives_each_hazard(Linux::Newest);
}

#[test]
#[ignore = "test-full"]
fn the_same_holds_on_linux_6_1() {
    survives_each_hazard(Linux::V6_1);
}

#[test]
#[ignore = "test-full"]
fn a_panic_clears_every_cpu() {
    let folder = tempfile::tempdir().unwrap();
    let monitor = folder.path().join("monitor");
    // With no reboot, which would clear them anyway.
    let crash = "echo 0 >/proc/sys/kernel/panic; touch ready
        until [ -e seen ]; do sleep 1; done; echo c >/proc/sysrq-trigger";
    let mut lab = lab_for(["sh", "-c", crash].map(Into::into).into(), "lab");
    (lab.key_module, lab.cpus, lab.retries) = (true, 2, 0);
    (lab.folder, lab.monitor) = (folder.path().into(), Some(monitor.clone()));
    let running = thread::spawn(move || lab.run(&mut Vec::new(), &mut Vec::new()));
    let cpus = || lab::debug_registers(&monitor).unwrap();

    eventually("the lab", || {
        assert!(!running.is_finished());
        folder.path().join("ready").exists().then_some(())
    });
    assert!(!cpus().as_flattened().contains(&0), "the control");
    fs::write(folder.path().join("seen"), "").unwrap();
    eventually("zeros", || (cpus() == [[0; 4]; 2]).then_some(()));
    let end = running.join().unwrap().unwrap_err().to_string();
    assert!(end.contains("Kernel panic"), "{end}");
}
