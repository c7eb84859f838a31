//! Other monitors' guests beside the master.

use std::io::Write;
use std::process::Stdio;

use images::Linux;
use integration::signer::Daemon;
use integration::{Stream, eventually, role, run_in_lab, sh};
use lab::Cpu;
use nix::sys::signal::Signal;

use super::kvm::Vendor;
use super::module::{LOST, User, key_user, on_cpu};
use super::neighbour::{Debugger, Neighbour};
use super::outside::{equip, in_watched_lab, registers, words_in_ram};

const DAMAGE: &str = "were overwritten";
/// The real DR7, of a guest that has armed a breakpoint and of one whose debugger has.
const DISARMED: &str = "400 400";
const ARMED: &str = "402 402";

fn cpus() -> std::ops::Range<u8> {
    0..sh("nproc").trim_end().parse().unwrap()
}

/// Uses the module, so that the module logs any damage, even if it can repair it.
struct Master {
    user: User,
    key: String,
}

impl Master {
    fn open() -> Self {
        let user = User::join();
        let key = user.derive(0);
        assert_eq!(key.len(), 64);
        Self { user, key }
    }

    fn is_unharmed(&self) -> bool {
        cpus().all(|cpu| self.user.derive(cpu) == self.key) && !sh("dmesg").contains(DAMAGE)
    }
}

fn on_each_cpu(neighbour: &mut Neighbour) {
    for cpu in cpus() {
        neighbour.move_to(cpu);
        neighbour.arm();
    }
}

fn a_guest_and_its_debugger_arm_breakpoints(neighbour: &mut Neighbour, master: &Master) {
    on_each_cpu(neighbour);
    assert!(master.is_unharmed());
    assert!(sh("dmesg").contains("hardware breakpoints, which do not fire"));

    let mut debugger = Debugger::attach();
    debugger.ask("Z1,7000,1", "OK");
    debugger.ask("Z2,7100,4", "OK");
    debugger.ask("s", "T05");
    debugger.send("c");
    on_each_cpu(neighbour);
    debugger.interrupt();
    debugger.ask("D", "OK");
    on_each_cpu(neighbour);
    assert_eq!(on_cpu(0, "armed"), DISARMED);
    assert!(master.is_unharmed());
}

/// Unloads the module, and has KVM lend the real registers to the guest again.
fn unload_beside(neighbour: &mut Neighbour) {
    sh("/run/lab/bin/rmmod cryptvmm_key");
    let mut debugger = Debugger::attach();
    debugger.ask("Z1,7000,1", "OK");
    debugger.ask("D", "OK");
    neighbour.check();
}

fn the_module_arrives_beside_a_running_guest(neighbour: &mut Neighbour) {
    unload_beside(neighbour);
    sh("/run/lab/bin/insmod real.ko");
    let master = Master::open();
    on_each_cpu(neighbour);
    assert!(master.is_unharmed());
    drop(master);

    eventually("a vCPU that had just been promised the registers", || {
        unload_beside(neighbour);
        neighbour.qemu.signal(Signal::SIGSTOP);
        sh("dmesg -c; /run/lab/bin/insmod real.ko dyndbg=+p");
        let master = Master::open();
        neighbour.qemu.signal(Signal::SIGCONT);
        neighbour.arm();
        assert!(master.is_unharmed());
        let was_promised = sh("dmesg").contains("took the debug registers back");
        was_promised.then_some(())
    });
}

fn kvm_arrives_after_the_module(vendor: &Vendor) {
    let assert_guarded = |master: &Master| {
        for cpu in cpus() {
            on_cpu(cpu, "guest");
            assert_eq!(on_cpu(cpu, "armed"), DISARMED);
        }
        assert!(master.is_unharmed());
    };
    vendor.unload();
    sh("/run/lab/bin/rmmod cryptvmm_key; /run/lab/bin/insmod real.ko");
    let master = Master::open();
    vendor.load();
    assert_guarded(&master);
    vendor.unload();
    vendor.load();
    assert_guarded(&master);
}

fn a_kvm_that_cannot_be_guarded_is_refused_in_either_order(vendor: &Vendor) {
    let assert_said_why = || assert!(sh("dmesg -c").contains("cannot keep its guests off"));
    assert!(!vendor.reload_as_unguardable());
    assert_said_why();
    sh("/run/lab/bin/rmmod cryptvmm_key");
    assert!(vendor.reload_as_unguardable());
    sh("! /run/lab/bin/insmod real.ko");
    assert_said_why();
    vendor.unload();
    vendor.load();
}

/// The test build takes the vCPU of `key_user protected` for one of SEV-ES or TDX.
fn a_protected_guest_never_runs_beside_a_master() {
    let mut command = key_user(0, &["protected"]);
    let mut first = Daemon::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
    let mut output = Stream::collect(first.child.stdout.take().unwrap());
    assert_eq!(output.until("\n"), "ran");
    sh("! /run/lab/bin/insmod test.ko");
    let refusal = format!("process {} has an SEV-ES or TDX guest", first.child.id());
    assert!(sh("dmesg").contains(&refusal));
    first.child.stdin.take().unwrap().write_all(b".").unwrap();
    assert_eq!(output.until("\n"), "ran");
    assert!(first.child.wait().unwrap().success());

    sh("/run/lab/bin/insmod test.ko");
    let master = Master::open();
    assert_eq!(on_cpu(0, "protected"), "EIO\n");
    assert!(sh("dmesg").contains("refusing to run the SEV-ES or TDX guest"));
    on_cpu(0, "guest");
    assert!(master.is_unharmed());
}

/// The control.
fn unguarded_the_same_guest_does_harm(vendor: Vendor) {
    vendor.disguise();
    let master = Master::open();
    assert!(master.is_unharmed());
    let _neighbour = Neighbour::start();
    assert!(!master.is_unharmed());
    if cpus().len() == 1 {
        assert_eq!(master.user.derive(0), LOST);
    }
    assert_eq!(on_cpu(0, "armed"), ARMED);
}

/// `look` is called once the guests have done their worst.
fn in_any_order(look: impl Fn()) {
    let (vendor, master) = (Vendor::loaded(), Master::open());
    let mut neighbour = Neighbour::start();
    a_guest_and_its_debugger_arm_breakpoints(&mut neighbour, &master);
    look();
    drop(master);
    the_module_arrives_beside_a_running_guest(&mut neighbour);
    look();
    drop(neighbour);
    kvm_arrives_after_the_module(&vendor);
    a_kvm_that_cannot_be_guarded_is_refused_in_either_order(&vendor);
    a_protected_guest_never_runs_beside_a_master();
    unguarded_the_same_guest_does_harm(vendor);
}

fn on_amd(cpus: u8, linux: Linux) {
    in_watched_lab(
        |lab| (lab.cpus, lab.linux) = (cpus, linux),
        || in_any_order(|| assert_eq!(words_in_ram(), 0)),
    );
}

fn on_intel(cpus: u8) {
    if role().is_some() {
        return in_any_order(|| {});
    }
    run_in_lab("lab", |lab| {
        (lab.cpu, lab.cpus, lab.memory_mib) = (Cpu::Intel, cpus, 512);
        lab.timeout *= 3;
        equip(lab);
    });
}

#[test]
#[ignore = "test-lab"]
fn qemus_guest_and_its_debugger_leave_the_only_copy_of_the_master_alone() {
    in_watched_lab(
        |_| {},
        || {
            assert_eq!(registers(), "A");
            a_guest_and_its_debugger_arm_breakpoints(&mut Neighbour::start(), &Master::open());
            assert_eq!((registers(), words_in_ram()), ("A".into(), 0));
            unguarded_the_same_guest_does_harm(Vendor::loaded());
        },
    );
}

#[test]
#[ignore = "test-full"]
fn in_any_order_of_arrival_on_one_cpu() {
    on_amd(1, Linux::Newest);
}

#[test]
#[ignore = "test-full"]
fn in_any_order_of_arrival_on_two_cpus() {
    on_amd(2, Linux::Newest);
}

#[test]
#[ignore = "test-full"]
fn in_any_order_of_arrival_on_linux_6_1() {
    on_amd(1, Linux::V6_1);
}

#[test]
#[ignore = "test-full: Bochs"]
fn in_any_order_of_arrival_on_one_intel_cpu() {
    on_intel(1);
}

#[test]
#[ignore = "test-full: Bochs"]
fn in_any_order_of_arrival_on_two_intel_cpus() {
    on_intel(2);
}

#[test]
#[ignore = "test-full"]
fn linux_boots_under_qemu_beside_one_of_our_vms_on_one_cpu() {
    let body = || {
        let mut ours = crate::snapshots::filled(&["--clear-pages=256"]);
        let guest = &integration::built().guest;
        let mut qemu = std::process::Command::new("qemu-system-x86_64");
        qemu.args("-accel kvm -m 256 -nodefaults -display none -serial stdio".split(' '));
        qemu.args(["-append", "console=ttyS0 quiet"]);
        qemu.arg("-kernel").arg(guest.kernel());
        qemu.arg("-initrd").arg(guest.initrd());
        let mut qemu = Daemon::start(qemu.stdin(Stdio::piped()).stdout(Stdio::piped()));
        Stream::collect(qemu.child.stdout.take().unwrap()).until("The demo guest is ready");
        crate::snapshots::assert_intact(&mut ours);
        assert_eq!((registers(), words_in_ram()), ("A".into(), 0));
    };
    in_watched_lab(|lab| lab.memory_mib = 1024, body);
}
