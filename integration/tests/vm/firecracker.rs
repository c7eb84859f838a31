//! `cryptvmm` with no subcommand, as Firecracker's launchers use it.

use std::fs;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use control::Identity;
use integration::{Guest, built, cryptvmm, eventually, fetch, in_lab, sh, stdout_of, tiny};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::assert_refused;

pub const START: &str = r#"{"action_type": "InstanceStart"}"#;
pub const PAUSE: &str = r#"{"state": "Paused"}"#;
pub const RESUME: &str = r#"{"state": "Resumed"}"#;
pub const FLUSH: &str = r#"{"action_type": "FlushMetrics"}"#;
pub const CTRL_ALT_DEL: &str = r#"{"action_type": "SendCtrlAltDel"}"#;

/// A process in a folder with a `disk`, an `empty` one and a `kernel` that is not one.
pub fn waiting(arguments: &[&str]) -> (Guest, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    for (name, len) in [("disk", 4096), ("empty", 0), ("kernel", 100)] {
        fs::write(folder.path().join(name), "x".repeat(len)).unwrap();
    }
    let mut launch = Guest::firecracker(arguments);
    launch.command.current_dir(&folder);
    (launch.start().serving(), folder)
}

pub fn drive(id: &str, path: &str, is_root: bool) -> Value {
    json!({"drive_id": id, "path_on_host": path, "is_root_device": is_root, "is_read_only": false})
}

pub fn with(mut object: Value, field: &str, value: impl Into<Value>) -> Value {
    object[field] = value.into();
    object
}

#[test]
fn the_version_is_firecrackers_only_under_that_name() {
    let version = |name| stdout_of(cryptvmm(&["--version"]).arg0(name));
    let ours = format!("cryptvmm {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(version("/opt/firecracker/cryptvmm"), ours);
    assert_eq!(
        version("/firecracker-cryptvmm"),
        format!("Firecracker v1.12.0\n\n{ours}")
    );
    assert!(stdout_of(&mut cryptvmm(&["--help"])).contains("/run/firecracker.socket"));
}

#[test]
fn bad_flags_variables_and_files_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let command = |arguments: &[&str]| {
        let mut command = cryptvmm(&["--api-sock=vm.sock"]);
        command.args(arguments).current_dir(&folder);
        command
    };
    for (argument, status, named) in [
        ("--no-api", 2, "--config-file"),
        ("--id=a/b", 2, "letters, digits"),
        ("--level=loud", 2, "Warning"),
        ("--metadata=none", 1, "--metadata none"),
        ("--metadata=/dev/zero", 1, "it is over"),
        ("--mmds-size-limit=99999999", 2, "at most"),
        ("--enable-pci", 2, "no PCI"),
        ("--seccomp-filter=x", 2, "no custom seccomp"),
        ("--clear-pages=5", 2, "at least 128"),
        ("--identity=AGE-SECRET-KEY-1Q", 2, "takes a file"),
        ("--log-path=no/log", 1, "no/log"),
        ("--config-file=none", 1, "config file none"),
    ] {
        assert_refused(&mut command(&[argument]), status, &[named]);
    }
    assert_refused(
        command(&[]).env("CRYPTVMM_CLEAR_PAGES", "few"),
        2,
        &["CRYPTVMM_CLEAR_PAGES"],
    );
    let kernel = r#""boot-source": {"kernel_image_path": "vm.json"}"#;
    for (fields, status, named) in [
        (r#""drives": null"#, 1, "boot-source"),
        (r#""drivers": []"#, 1, "drivers"),
        (r#""mmds-config": {}"#, 1, "no MMDS"),
        (r#""clear": {"pgaes": 1}"#, 2, "clear.pgaes"),
        (
            &format!(r#"{kernel}, "clear": {{"pages": 5}}"#),
            1,
            "at least 128",
        ),
        (
            &format!(r#"{kernel}, "mmds-config": null"#),
            1,
            "looks like",
        ),
    ] {
        fs::write(
            folder.path().join("vm.json"),
            format!("\u{feff}{{\r\n{fields}}}\r\n"),
        )
        .unwrap();
        assert_refused(&mut command(&["--config-file=vm.json"]), status, &[named]);
    }
    assert!(!folder.path().join("vm.sock").exists());
}

#[test]
fn before_the_boot_a_request_is_kept_whole_or_refused_by_name() {
    let (mut vm, _folder) = waiting(&["--id=a-1", "--no-seccomp", "--start-time-us=1"]);
    let info = json!({"app_name": "Firecracker", "id": "a-1", "state": "Not started", "vmm_version": "1.12.0"});
    assert_eq!(vm.get("/"), info);
    let machine = json!({"vcpu_count": 1, "mem_size_mib": 128, "smt": false, "track_dirty_pages": false, "huge_pages": "None"});
    assert_eq!(vm.get("/machine-config"), machine);
    vm.refuses("PUT /actions", START, "boot-source");

    vm.ask(
        "PUT /machine-config",
        with(machine.clone(), "cpu_template", "None"),
    );
    vm.ask("PATCH /machine-config", r#"{"vcpu_count": 2, "smt": true}"#);
    let source = json!({"kernel_image_path": "kernel", "initrd_path": null});
    vm.ask("PUT /boot-source", &source);
    vm.ask("PUT /drives/spare", drive("spare", "disk", false));
    vm.ask("PUT /drives/spare", drive("spare", "empty", false));
    let root = with(drive("root", "disk", true), "io_engine", "Async");
    vm.ask("PUT /drives/root", with(root.clone(), "partuuid", "0e-01"));
    vm.ask(
        "PUT /balloon",
        r#"{"amount_mib": 64, "deflate_on_oom": true}"#,
    );
    let config = vm.get("/vm/config");
    assert_eq!(config["machine-config"]["vcpu_count"], 2);
    assert_eq!(config["drives"].as_array().unwrap().len(), 2);
    assert_eq!(config["drives"][0]["path_on_host"], "empty");
    assert_eq!(config["drives"][1]["cache_type"], "Unsafe");

    let sized = |field, value: Value| ("PUT /machine-config", with(machine.clone(), field, value));
    let rooted = |field, value: Value| ("PUT /drives/root", with(root.clone(), field, value));
    let booted = |field, value: &str| ("PUT /boot-source", with(source.clone(), field, value));
    let tap = json!({"iface_id": "a", "host_dev_name": "no/such"});
    let files = json!({"snapshot_path": "a", "mem_file_path": "b"});
    for ((route, body), named) in [
        (sized("vcpu_count", json!(33)), "vcpu_count 33"),
        (sized("vcpu_count", json!(-1)), "vcpu_count"),
        (sized("mem_size_mib", json!(u64::MAX)), "mem_size_mib"),
        (sized("mem_size_mib", json!(32)), "balloon"),
        (sized("cpu_template", json!("T2")), "no CPU templates"),
        (sized("huge_pages", json!("2M")), "no huge pages"),
        (sized("vcpus", json!(1)), "vcpus"),
        (
            ("PATCH /machine-config", json!({"vcpu_count": 3})),
            "1 or even",
        ),
        (booted("initrd_path", "none"), "initrd_path none"),
        (
            booted("boot_args", "cryptvmm.clear_pages=200"),
            "at least 256",
        ),
        (
            booted("boot_args", "cryptvmm.lock_to=me"),
            "not an age recipient",
        ),
        (rooted("drive_id", json!("other")), "the path has"),
        (rooted("path_on_host", json!("none")), "none"),
        (rooted("socket", json!("s")), "no vhost-user"),
        (rooted("cache_type", json!("Fast")), "Writeback"),
        (
            rooted("rate_limiter", json!({"ops": {"size": 1}})),
            "refill_time",
        ),
        (
            ("PUT /drives/spare", drive("spare", "empty", true)),
            "only one drive",
        ),
        (("PUT /drives/a.b", drive("a.b", "empty", false)), "letters"),
        (
            (
                "PUT /network-interfaces/a",
                with(tap.clone(), "guest_mac", "6:0"),
            ),
            "guest_mac",
        ),
        (("PUT /network-interfaces/a", tap), "no/such"),
        (
            ("PUT /vsock", json!({"guest_cid": 2, "uds_path": "v"})),
            "3",
        ),
        (
            ("PUT /vsock", json!({"guest_cid": 3, "uds_path": "disk"})),
            "vsock socket disk",
        ),
        (("PUT /mmds/config", json!({})), "no MMDS"),
        (("PUT /cpu-config", json!({})), "no CPU templates"),
        (("PUT /snapshot/load", files.clone()), "has been configured"),
        (("PUT /snapshot/create", files.clone()), "before starting"),
        (
            ("PUT /snapshot/create", with(files, "snapshot_type", "Diff")),
            "no diff snapshots",
        ),
        (("PATCH /vm", json!({"state": "Paused"})), "before starting"),
        (
            ("PATCH /drives/root", json!({"drive_id": "root"})),
            "before starting",
        ),
        (
            ("PATCH /clear", json!({"pages": 500})),
            "before the microVM",
        ),
        (
            ("PUT /actions", json!({"action_type": "SendCtrlAltDel"})),
            "before starting",
        ),
        (
            ("PUT /actions", json!({"action_type": "InstanceStart"})),
            "looks like",
        ),
        (("DELETE /drives/root", json!({})), "no DELETE /drives/root"),
    ] {
        vm.refuses(route, body, named);
        assert_eq!(
            (vm.get("/vm/config"), vm.get("/")),
            (config.clone(), info.clone())
        );
    }
    vm.refuses(
        "PATCH /machine-config",
        r#"{"smt": true, "smt": false}"#,
        "duplicate",
    );

    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait(), Some(1));
    assert!(!vm.socket().exists());
}

#[test]
fn a_log_fifo_that_nobody_reads_holds_up_nothing() {
    let (vm, folder) = waiting(&["--id=vm7"]);
    let path = folder.path().join("log");
    stdout_of(Command::new("mkfifo").arg(&path));
    vm.ask(
        "PUT /logger",
        r#"{"log_path": "log", "level": "dEbUg", "show_level": true}"#,
    );
    for _ in 0..100 {
        vm.refuses(&format!("GET /{}", "x".repeat(1000)), "", "there is no");
    }
    let metrics = vm.expect(200, "GET /metrics", "");
    assert!(
        metrics.contains("\ncryptvmm_logger_missed_log_total "),
        "{metrics}"
    );
    assert!(!metrics.contains("missed_log_total 0"), "{metrics}");

    let mut fifo = fs::File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path)
        .unwrap();
    let mut lines = Vec::new();
    // Each read ends when the FIFO is empty.
    fifo.read_to_end(&mut lines).unwrap_err();
    vm.get("/version");
    fifo.read_to_end(&mut lines).unwrap_err();
    let lines = String::from_utf8(lines).unwrap();
    assert!(lines.lines().all(|line| line.contains(" [vm7:")), "{lines}");
    assert!(lines.ends_with(":DEBUG] GET /version is done\n"), "{lines}");
    assert_eq!(vm.messages.text(), "");
}

#[test]
#[ignore = "test-lab"]
fn after_the_boot_the_vm_pauses_locks_and_changes_only_what_may_change() {
    in_lab(|| {
        fs::write("tiny", tiny::kernel()).unwrap();
        sh("truncate -s 0 /run/empty; truncate -s 1M /run/disk; mkfifo /run/unread");
        let (identity, recipient) = Identity::generate();
        let mut launch =
            Guest::firecracker(&["--metrics-path=/run/metrics", "--log-path=/run/unread"]);
        launch.command.env("CRYPTVMM_LOCK_TO", &recipient);
        let mut vm = launch.start().serving();
        let source = json!({"kernel_image_path": "tiny", "boot_args": "cryptvmm.clear_pages=300"});
        vm.ask("PUT /boot-source", &source);
        vm.ask("PUT /drives/a", drive("a", "/run/empty", false));
        vm.ask("PUT /actions", START);
        vm.order('w');
        assert_eq!(
            (&vm.get("/")["state"], vm.status().pages),
            (&json!("Running"), 300)
        );
        vm.refuses("PUT /boot-source", &source, "after starting");
        vm.refuses("PUT /actions", START, "after starting");

        let swap = |path| json!({"drive_id": "a", "path_on_host": path});
        vm.ask("PATCH /drives/a", swap("/run/disk"));
        vm.refuses("PATCH /drives/a", swap("/run/none"), "/run/none");
        vm.refuses(
            "PATCH /drives/b",
            with(swap("/run/disk"), "drive_id", "b"),
            "no drive",
        );
        assert_eq!(
            vm.get("/vm/config")["drives"][0]["path_on_host"],
            "/run/disk"
        );

        let unlock = |vm: &Guest| {
            let key = identity.unwrap(&vm.api().wrapped_key().unwrap());
            vm.api().unlock(&key.unwrap()).unwrap();
        };
        vm.order('x');
        (0..2).for_each(|_| vm.ask("PATCH /vm", PAUSE));
        vm.refuses("PUT /actions", CTRL_ALT_DEL, "paused");
        let (before, faults) = (vm.console.text(), vm.status().faults);
        vm.send("c");
        vm.api().lock().unwrap();
        vm.refuses("PATCH /vm", RESUME, "locked");
        unlock(&vm);
        vm.until_at_rest();
        assert_eq!(vm.get("/")["state"], "Paused");
        assert_eq!((vm.console.text(), vm.status().faults), (before, faults));
        (0..2).for_each(|_| vm.ask("PATCH /vm", RESUME));
        assert_eq!(vm.console.until("c"), "");
        vm.order('y');

        (0..2).for_each(|_| vm.ask("PUT /actions", FLUSH));
        let lines = fs::read_to_string("/run/metrics").unwrap();
        let faults =
            |line| serde_json::from_str::<Value>(line).unwrap()["clear"]["faults"].as_u64();
        let each: Vec<_> = lines.lines().map(|line| faults(line).unwrap()).collect();
        assert_eq!(
            (each.iter().sum::<u64>(), each.last()),
            (vm.status().faults, Some(&0))
        );
        let text = vm.expect(200, "GET /metrics", "");
        for line in [
            "\ncryptvmm_clear_pages 300\n",
            "\ncryptvmm_block_read_bytes_total{id=\"a\"} 0\n",
        ] {
            assert!(text.contains(line), "{text}");
        }

        vm.ask("PATCH /vm", PAUSE);
        vm.signal(Signal::SIGTERM);
        assert_eq!((vm.wait(), vm.socket().exists()), (Some(1), false));
    });
}

/// The demo guest, with a tap and a drive that is empty.
fn linux(kernel: &std::path::Path, boot_args: &str, cpus: usize) -> Guest {
    sh("truncate -s 0 /run/empty; ip tuntap add tap0 mode tap
        ip address add 172.16.0.1/24 dev tap0; ip link set tap0 up");
    let vm = Guest::firecracker(&["--clear-pages=70000"])
        .start()
        .serving();
    vm.ask(
        "PUT /machine-config",
        json!({"vcpu_count": cpus, "mem_size_mib": 256, "smt": true}),
    );
    let initrd = built().guest.initrd();
    vm.ask(
        "PUT /boot-source",
        json!({"kernel_image_path": kernel, "initrd_path": initrd, "boot_args": boot_args}),
    );
    vm.ask("PUT /drives/a", drive("a", "/run/empty", false));
    let net = json!({"iface_id": "a", "host_dev_name": "tap0", "guest_mac": "06:00:AC:10:00:02"});
    vm.ask("PUT /network-interfaces/a", net);
    vm.ask("PUT /entropy", "{}");
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 1});
    vm.ask("PUT /balloon", balloon);
    vm.ask("PUT /actions", START);
    vm.booted()
}

#[test]
#[ignore = "test-full"]
fn linux_boots_with_noapic_and_its_devices_follow_the_api() {
    in_lab(|| {
        let args = "console=ttyS0 quiet noapic reboot=k panic=1 pci=off i8042.noaux i8042.nopnp";
        let mut vm = linux(&built().guest.kernel(), args, 1);
        assert!(vm.shell("grep virtio1 /proc/interrupts").contains("XT-PIC"));
        let devices = format!("{args} virtio_mmio.device=4K@0xd0000000:5 ");
        assert!(vm.shell("cat /proc/cmdline").starts_with(&devices));
        assert_eq!(vm.shell("dmesg | grep -i 'acpi.*error'"), "");
        assert_eq!(
            vm.shell("cat /sys/class/net/eth0/address"),
            "06:00:ac:10:00:02"
        );
        assert_eq!(vm.shell("head -c 64 /dev/hwrng | wc -c"), "64");

        sh("echo swapped >/run/disk; truncate -s 1M /run/disk");
        vm.ask(
            "PATCH /drives/a",
            r#"{"drive_id": "a", "path_on_host": "/run/disk"}"#,
        );
        eventually("the new disk", || {
            (vm.shell("head -n1 /dev/vda") == "swapped").then_some(())
        });
        vm.ask("PATCH /balloon", r#"{"amount_mib": 8}"#);
        eventually("the balloon", || {
            let statistics = vm.get("/balloon/statistics");
            (statistics["actual_mib"] == 8 && statistics["free_memory"].is_u64()).then_some(())
        });
        vm.ask("PATCH /vm", PAUSE);
        vm.ask("PATCH /vm", RESUME);
        assert!(!fetch("/").unwrap().is_empty());

        // Two packets an hour, and then no limit.
        let limit = |size| json!({"iface_id": "a", "tx_rate_limiter": {"ops": {"size": size, "refill_time": 3_600_000}}});
        let pings = "ping -A -c 5 -w 3 172.16.0.1 | grep -o '. packets received'";
        vm.ask("PATCH /network-interfaces/a", limit(2));
        assert!(vm.shell(pings).starts_with(['0', '1', '2']));
        vm.ask("PATCH /network-interfaces/a", limit(0));
        assert!(!fetch("/").unwrap().is_empty());
        vm.send("poweroff -f\n");
        assert_eq!(vm.wait(), Some(0));
    });
}

/// The lab's own kernel reads an MP table, as the demo guest's does not.
#[test]
#[ignore = "test-full"]
fn with_acpi_off_linux_finds_its_cpus_and_its_keyboard() {
    if integration::role().is_none() {
        let kernel = lab::host_image(&images::Linux::Newest).unwrap().kernel();
        return integration::run_in_lab(kernel.to_str().unwrap(), |_| {});
    }
    let kernel = integration::role().unwrap();
    let mut vm = linux(
        kernel.as_ref(),
        "console=ttyS0 quiet acpi=off reboot=k panic=1 pci=off",
        2,
    );
    assert!(vm.shell("grep ttyS0 /proc/interrupts").contains("IO-APIC"));
    assert_eq!(
        vm.shell("cat /sys/devices/system/cpu/cpu1/topology/thread_siblings_list"),
        "0-1"
    );
    vm.ask("PUT /actions", CTRL_ALT_DEL);
    assert_eq!(vm.wait(), Some(0));
}
