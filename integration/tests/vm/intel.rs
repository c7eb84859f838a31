//! The real `kvm_intel`, in Bochs, with two CPUs. All of it is too slow for `make test`.

use std::fs;

use integration::{Guest, Launch, cryptvmm, eventually, fetch, role, run_in_lab, stdout_of};
use lab::{Cpu, Lab};
use memory_backend::KeyRoot;

use crate::audit::{assert_audit, figure};
use crate::devices::ctl;
use crate::snapshots::{assert_intact, filled, make_identity};

const PAGE: &[u8] = include_bytes!("../../../images/guest/index.html");

fn on_intel(configure: impl FnOnce(&mut Lab), body: impl FnOnce()) {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            (lab.cpu, lab.cpus, lab.memory_mib) = (Cpu::Intel, 2, 1024);
            lab.timeout *= 3;
            configure(lab);
        });
    }
    for feature in ["ept", "pml"] {
        let value = fs::read_to_string(format!("/sys/module/kvm_intel/parameters/{feature}"));
        assert_eq!(value.unwrap(), "Y\n", "{feature}");
    }
    assert_eq!(std::thread::available_parallelism().unwrap().get(), 2);
    std::env::set_current_dir("/run").unwrap();
    body();
}

#[test]
#[ignore = "test-full: Bochs"]
fn a_command_has_its_files_its_output_and_its_status() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in, é"), "given").unwrap();
    let script = "nproc; ls /sys/module | grep ^kvm_; cp in* out; echo aside >&2; exit 7";
    let mut lab = cryptvmm(&["lab", "--cpu=intel", "--cpus=2", "--", "sh", "-c", script]);
    let output = lab.current_dir(&folder).output().unwrap();
    assert!(output.stderr.ends_with(b"aside\n"), "{output:?}");
    assert_eq!(output.stdout, b"2\nkvm_intel\n");
    assert_eq!(output.status.code(), Some(7));
    assert_eq!(fs::read(folder.path().join("out")).unwrap(), b"given");
}

#[test]
#[ignore = "test-full: Bochs"]
fn linux_serves_from_1024_pages_through_resizes_a_lock_and_a_restore() {
    let body = || {
        let lock_to = format!("--lock-to={}", make_identity());
        let launch = Guest::linux(&["--cpus=2", "--clear-pages=1024", &lock_to]);
        let guest = launch.with_tap().start();
        for line in ["nginx serves", "is ready"] {
            // While it still faults it is only slow.
            let mut faults = eventually("the API", || guest.api().status().ok()).faults;
            while !guest.console.text().contains(line) {
                let has_moved = |now: &u64| *now > faults || guest.console.text().contains(line);
                faults = eventually(line, || Some(guest.status().faults).filter(has_moved));
            }
        }
        let mut guest = guest.booted();
        assert_eq!(fetch("/").unwrap(), PAGE);
        assert!(guest.status().peak <= 1024 && guest.status().crypt > 5000);

        guest.api().resize(4096).unwrap();
        let sum = guest.shell("nproc; head -c 4m /dev/urandom | tee /tmp/data | md5sum");
        assert!(sum.starts_with("2\n") && sum.len() > 32, "{sum}");
        let assert_kept = |guest: &mut Guest, cpu: u8| {
            let script = format!("nproc; taskset {} md5sum </tmp/data", 1 << cpu);
            assert_eq!(guest.shell(&script), sum);
            assert_eq!(fetch("/").unwrap(), PAGE);
        };
        for (pages, cpu) in [(768, 0), (2048, 1)] {
            guest.api().resize(pages).unwrap();
            assert_kept(&mut guest, cpu);
            assert!(guest.status().peak <= pages);
        }

        guest.api().lock().unwrap();
        assert_eq!((guest.status().resident, guest.status().locked), (0, true));
        stdout_of(&mut ctl(&guest, &["unlock", "--identity=identity"]));
        assert_kept(&mut guest, 0);

        stdout_of(&mut ctl(&guest, &["snapshot", "saved"]));
        drop(guest);
        let mut restore = cryptvmm(&["run", "--restore=saved", "--identity=identity"]);
        restore.arg("--clear-pages=2048");
        assert_kept(&mut Launch::new(restore).with_tap().start(), 1);
    };
    on_intel(|_| {}, body);
}

#[test]
#[ignore = "test-full: Bochs"]
fn the_dirty_log_the_cpu_root_and_the_self_test() {
    let body = || {
        crate::integrity::assert_hits_are_seen();

        let mut vm = filled(&["--cpus=2", "--clear-pages=256"]);
        assert_eq!(
            (vm.status().key_root, vm.status().warm_keys),
            (KeyRoot::Cpu, 0)
        );
        // It writes its own debug registers, on each CPU. The master must outlast that.
        for cpu in ["0", "1"] {
            let mut run = std::process::Command::new("taskset");
            run.args(["-c", cpu]).arg(&integration::built().binary);
            assert_eq!(
                stdout_of(run.args(crate::cpu_root::stepping_guest())),
                "rs."
            );
        }
        vm.api().rekey().unwrap();
        assert_intact(&mut vm);
        drop(vm);

        let report = crate::self_test::passes(&["small"], &["--quick"]);
        assert!(report.contains("kvm_intel.pml=Y"), "{report}");
    };
    on_intel(|lab| lab.key_module = true, body);
}

#[test]
#[ignore = "test-full: Bochs"]
fn the_audit_with_the_root_in_the_cpu() {
    let report = assert_audit(1024, &["--cpu=intel", "--cpus=2", "--key-root=cpu"]);
    assert!(figure(&report, "running", "recovered") <= 1536);
}
