//! What each launcher sends and expects, as its source has it, with the tiny guest. The launchers
//! themselves do not run here. All share one lab, since its boot takes longer than they do.

use std::fs;
use std::io::Read;
use std::os::unix::net::UnixStream;

use integration::{Guest, in_lab, sh, tiny};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::firecracker::{CTRL_ALT_DEL, FLUSH, RESUME, START, drive, with};
use crate::metadata::{self, ADDRESS};
use crate::snapshots::{files, make_identity, save};

#[test]
#[ignore = "test-lab"]
fn each_launchers_sequence_starts_drives_and_ends_a_vm() {
    in_lab(|| {
        std::env::set_current_dir("/run").unwrap();
        fs::write("tiny", tiny::kernel()).unwrap();
        sh("truncate -s 1M root.img var.img copy.img third.img");
        let recipient = make_identity();
        microvm_nix();
        flintlock();
        e2b();
        kata_in_go();
        kata_in_rust();
        clones_side_by_side(&recipient);
        metadata::check_that_it_is_sealed(&recipient);
    });
}

fn from_file(config: &Value, flags: &[&str]) -> Guest {
    fs::write("vm.json", config.to_string()).unwrap();
    Guest::firecracker(&[&["--config-file=vm.json"], flags].concat()).start()
}

fn last_line_of_metrics() -> Value {
    let lines = fs::read_to_string("metrics").unwrap();
    serde_json::from_str(lines.lines().last().unwrap()).unwrap()
}

/// Its IDs are the names of files and taps, and it waits for the end on an idle connection.
fn microvm_nix() {
    let volume = |path| with(drive(path, path, false), "io_engine", "Async");
    let boot_args = "console=ttyS0 noapic acpi=off reboot=k panic=1 i8042.noaux i8042.nomux \
                     i8042.nopnp i8042.dumbkbd init=/nix/store/init";
    let config = json!({
        "boot-source": {"kernel_image_path": "tiny", "initrd_path": "root.img", "boot_args": boot_args},
        "machine-config": {"vcpu_count": 2, "mem_size_mib": 64, "smt": true},
        "drives": [
            with(volume("root.img"), "is_read_only", true),
            volume("var.img"),
            with(volume("copy.img"), "drive_id", "/a \"b\"\\\n"),
        ],
        "network-interfaces": [{"iface_id": "vm-a1", "host_dev_name": "vm-a1", "guest_mac": "02:00:00:00:00:01"}],
        "vsock": null,
        "cpu-config": {},
        "generated-by": "a later release",
    });
    let mut vm = from_file(&config, &[]).serving();
    vm.order('x');
    assert!(vm.messages.text().contains(r#""generated-by" is unknown"#));
    let limit = json!({"ops": {"size": 10, "refill_time": 1}});
    vm.ask(
        "PATCH /drives/var.img",
        json!({"drive_id": "var.img", "rate_limiter": limit}),
    );
    let text = vm.expect(200, "GET /metrics", "");
    assert!(
        text.contains(r#"read_bytes_total{id="/a \"b\"\\\n"} 0"#),
        "{text}"
    );

    vm.ask("PUT /actions", CTRL_ALT_DEL);
    let mut idle = UnixStream::connect(vm.socket()).unwrap();
    vm.get("/");
    vm.send("r");
    assert_eq!((idle.read(&mut [0]).unwrap(), vm.wait()), (0, Some(0)));
}

/// It gives cloud-init's data in a file, always asks for the boot timer, and reads the log.
fn flintlock() {
    // mov eax, 0xD0000000; twice mov byte [rax], 123
    let ready = [0xB8, 0, 0, 0, 0xD0, 0xC6, 0, 123, 0xC6, 0, 123];
    // mov dx, 0x3F8; mov al, '>'; out dx, al; hlt
    let prompt = [0x66, 0xBA, 0xF8, 0x03, 0xB0, b'>', 0xEE, 0xF4];
    fs::write("ready", images::elf_kernel(&[&ready[..], &prompt].concat())).unwrap();
    let data = json!({"latest": {"meta-data": "instance_id: a", "user-data": "#cloud-config\n"}});
    fs::write("metadata.json", format!("\u{feff}{data:#}\r\n")).unwrap();
    let boot_args = format!("console=ttyS0 pci=off ds=nocloud-net;s=http://{ADDRESS}/latest/");
    let config = json!({
        "boot-source": {"kernel_image_path": "ready", "boot_args": boot_args},
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 64, "smt": true, "track_dirty_pages": true},
        "drives": [with(drive("root-1", "root.img", true), "cache_type", "Unsafe")],
        "network-interfaces": [{"iface_id": "eth0", "host_dev_name": "tap0"}],
        "mmds-config": {"version": "V1", "network_interfaces": ["eth0"], "ipv4_address": ADDRESS},
        "vsock": {"vsock_id": "guest-agent", "guest_cid": 3, "uds_path": "agent.vsock"},
        "logger": {"log_path": "log", "level": "Debug", "show_level": true, "show_log_origin": true},
        "metrics": {"metrics_path": "metrics"},
    });
    let flags = ["--id=01HZX", "--boot-timer", "--metadata=metadata.json"];
    let mut vm = from_file(&config, &flags).serving();
    vm.console.until(">");
    let log = fs::read_to_string("log").unwrap();
    assert_eq!(log.matches("Guest-boot-time = ").count(), 1, "{log}");
    assert_eq!(vm.get("/mmds"), data);
    assert_eq!(vm.get("/machine-config")["track_dirty_pages"], true);
    let diff = with(files(""), "snapshot_type", "Diff");
    vm.refuses("PUT /snapshot/create", diff, "no diff snapshots");
    vm.signal(Signal::SIGHUP);
    vm.wait();
    assert!(!fs::read_to_string("log").unwrap().contains("cloud-config"));
}

/// Its first boot of a template. It resumes one only through routes of its own fork.
fn e2b() {
    let mut vm = Guest::firecracker(&[]).start().serving();
    let boot_args = "quiet init=/init ip=169.254.0.21::169.254.0.22:255.255.255.252:instance:eth0:off \
                     panic=1 reboot=k pci=off i8042.nokbd i8042.noaux random.trust_cpu=on";
    vm.ask(
        "PUT /boot-source",
        json!({"kernel_image_path": "tiny", "boot_args": boot_args}),
    );
    sh("ln -s root.img rootfs.link");
    let root = json!({"drive_id": "rootfs", "path_on_host": "rootfs.link", "is_root_device": true, "io_engine": "Async"});
    vm.ask("PUT /drives/rootfs", root);
    let net =
        json!({"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "02:FC:00:00:00:05"});
    vm.ask("PUT /network-interfaces/eth0", net);
    let mmds = json!({"version": "V2", "network_interfaces": ["eth0"]});
    vm.ask("PUT /mmds/config", &mmds);
    // The default is only read back. The guest starts with an address of our own.
    let address = || vm.get("/vm/config")["mmds-config"]["ipv4_address"].clone();
    assert_eq!(address(), "169.254.169.254");
    for wrong in ["10.0.0.1", "169.254.0.9", "169.254.255.1"] {
        vm.refuses(
            "PUT /mmds/config",
            with(mmds.clone(), "ipv4_address", wrong),
            "link-local",
        );
    }
    vm.ask("PUT /mmds/config", with(mmds, "ipv4_address", ADDRESS));
    assert_eq!(address(), ADDRESS);
    let machine =
        json!({"vcpu_count": 2, "mem_size_mib": 64, "smt": true, "track_dirty_pages": false});
    vm.ask("PUT /machine-config", machine);
    let bucket = json!({"size": 1024, "one_time_burst": 0, "refill_time": 100});
    vm.ask(
        "PUT /entropy",
        json!({"rate_limiter": {"bandwidth": bucket}}),
    );
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true});
    vm.ask("PUT /balloon", balloon);
    vm.ask("PUT /actions", START);
    vm.order('x');
    let data = json!({"instanceID": "i1", "envID": "e1", "accessTokenHash": "00ff"});
    vm.ask("PUT /mmds", &data);
    assert_eq!(vm.get("/mmds"), data);
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait(), Some(1));
}

/// It has empty drives to swap containers into, finds the vCPUs by name and reads typed metrics.
fn kata_in_go() {
    let pool = (0..8).map(|index| format!("drive_{index}"));
    let pool = pool.map(|id| fs::write(&id, "").map(|()| drive(&id, &id, false)).unwrap());
    let root = with(drive("rootfs", "root.img", false), "is_read_only", true);
    let drives: Value = [root].into_iter().chain(pool).collect();
    let config = json!({
        "boot-source": {"kernel_image_path": "tiny", "boot_args": "pci=off root=/dev/vda1 8250.nr_uarts=0"},
        "machine-config": {"vcpu_count": 2, "mem_size_mib": 64, "smt": false},
        "drives": drives,
        "network-interfaces": [{"iface_id": "eth0", "host_dev_name": "tap0_kata", "rx_rate_limiter": {}, "tx_rate_limiter": {}}],
        "vsock": {"vsock_id": "root", "guest_cid": 3, "uds_path": "kata.hvsock"},
        "logger": {"level": "Error", "log_path": "log"},
        "metrics": {"metrics_path": "metrics"},
    });
    let mut vm = from_file(&config, &[]).serving();
    vm.order('x');
    assert_eq!(vm.get("/")["state"], "Running");
    sh("chmod 640 kata.hvsock");
    integration::eventually("both vCPUs", || {
        let names: Vec<_> = vm
            .threads()
            .iter()
            .map(|it| it.field("Name").to_owned())
            .collect();
        ["fc_vcpu 0", "fc_vcpu 1"]
            .iter()
            .all(|name| names.iter().any(|it| it == name))
            .then_some(())
    });
    let swap = |path| json!({"drive_id": "drive_0", "path_on_host": path});
    vm.ask("PATCH /drives/drive_0", swap("var.img"));
    vm.refuses("PATCH /drives/drive_0", swap("none"), "none");
    vm.ask("PATCH /drives/drive_0", swap("drive_0"));

    vm.ask("PUT /actions", FLUSH);
    let line = last_line_of_metrics();
    for (field, value) in [
        ("/patch_api_requests/drive_count", 3),
        ("/patch_api_requests/drive_fails", 1),
        ("/block_drive_7/write_agg/sum_us", 0),
        ("/net_eth0/tx_spoofed_mac_count", 0),
        ("/balloon/inflate_count", 0),
        ("/vcpu/exit_io_in_agg/max_us", 0),
        ("/latencies_us/vmm_pause_vm", 0),
        ("/signals/sigbus", 0),
    ] {
        assert_eq!(line.pointer(field), Some(&json!(value)), "{field}");
    }
    let names = |group: &str| line[group].as_object().unwrap().keys().collect::<Vec<_>>();
    assert_eq!(
        (names("block"), names("net")),
        (names("block_rootfs"), names("net_eth0"))
    );
    vm.signal(Signal::SIGTERM);
    vm.wait();
}

/// runtime-rs uses the API, with nulls for what is not set. It ends the VM with SIGKILL.
fn kata_in_rust() {
    let mut vm = Guest::firecracker(&[]).start().serving();
    vm.ask(
        "PUT /boot-source",
        json!({"kernel_image_path": "tiny", "boot_args": "pci=off iommu=off"}),
    );
    vm.ask(
        "PUT /machine-config",
        json!({"mem_size_mib": 64, "vcpu_count": 1}),
    );
    vm.ask("PUT /drives/drive1", drive("drive1", "drive_1", false));
    vm.ask(
        "PUT /vsock",
        json!({"guest_cid": 3, "uds_path": "kata.hvsock", "vsock_id": "root"}),
    );
    let net = json!({"iface_id": "9f3c", "guest_mac": null, "host_dev_name": "tap0_kata"});
    vm.ask("PUT /network-interfaces/9f3c", net);
    vm.ask("PUT /actions", START);
    vm.order('x');
    let container = json!({"drive_id": "drive1", "path_on_host": "var.img", "rate_limiter": null});
    vm.ask("PATCH /drives/drive1", container);
    vm.signal(Signal::SIGKILL);
    assert_eq!(vm.wait(), None);
}

/// Both ways to give a clone its own drive, while the source still has the first.
fn clones_side_by_side(recipient: &str) {
    let config = json!({
        "boot-source": {"kernel_image_path": "tiny"},
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 32},
        "drives": [drive("a", "var.img", false)],
    });
    let mut source = from_file(&config, &["--lock-to", recipient]).serving();
    source.order('x');
    save(&source, "");
    source.ask("PATCH /vm", RESUME);
    let [mut first, mut second] = [(); 2].map(|()| {
        Guest::firecracker(&["--identity=identity"])
            .start()
            .serving()
    });
    let with_path = |path| json!({"drive_id": "a", "path_on_host": path});

    first.ask(
        "PUT /snapshot/load",
        with(files(""), "enable_diff_snapshots", true),
    );
    first.ask("PATCH /drives/a", with_path("var.img"));
    first.refuses("PATCH /vm", RESUME, "in use by another VM");
    assert_eq!(first.get("/")["state"], "Paused");
    first.ask("PATCH /drives/a", with_path("copy.img"));
    first.ask("PATCH /vm", RESUME);

    let overridden = |path| with(files(""), "drive_overrides", json!([with_path(path)]));
    let at_once = with(overridden("copy.img"), "resume_vm", true);
    second.refuses("PUT /snapshot/load", at_once, "in use by another VM");
    second.ask("PUT /snapshot/load", overridden("third.img"));
    let is_free = || fs::File::open("third.img").unwrap().try_lock().is_ok();
    assert!(is_free());
    second.ask("PATCH /vm", RESUME);
    assert!(!is_free());
    for vm in [&mut source, &mut first, &mut second] {
        vm.order('y');
    }
}
