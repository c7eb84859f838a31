//! MMDS. A guest only ever asks in the lab, and at an address of our own.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use aho_corasick::AhoCorasick;
use control::Identity;
use integration::{Guest, built, in_lab, sh};
use serde_json::json;

use crate::firecracker::{RESUME, START, waiting, with};
use crate::snapshots::{files, make_identity, save};

pub const ADDRESS: &str = "169.254.77.7";
const CREDENTIAL: &str = "credential-7f3a91c4e2";

#[test]
fn before_the_boot_the_data_is_kept_patched_and_bounded() {
    let (vm, _folder) = waiting(&["--mmds-size-limit=30"]);
    assert_eq!(vm.get("/mmds"), json!({}));
    vm.refuses("PATCH /mmds", "{}", "PUT /mmds comes first");
    vm.ask("PUT /mmds", r#"{"a": {"socket": 1}, "b": null}"#);
    vm.ask("PATCH /mmds", r#"{"a": {"socket": null, "c": "é"}}"#);
    vm.refuses(
        "PATCH /mmds",
        json!({"d": "x".repeat(20)}),
        "--mmds-size-limit is 30",
    );
    vm.refuses("PUT /mmds", "{", "not JSON");
    assert_eq!(vm.get("/mmds"), json!({"a": {"c": "é"}, "b": null}));
    vm.refuses(
        "PUT /mmds/config",
        json!({"network_interfaces": ["a"]}),
        r#"no "a""#,
    );
    assert!(vm.get("/vm/config")["mmds-config"].is_null());
}

/// How often the credential is in the VMM's memory. Clear is left out, since a read would fault.
fn copies_in(vm: &Guest) -> usize {
    let (maps, memory) = (fs::read_to_string(vm.proc("maps")).unwrap(), vm.proc("mem"));
    let (memory, searcher) = (
        fs::File::open(memory).unwrap(),
        AhoCorasick::new([CREDENTIAL]).unwrap(),
    );
    let count = |mapping: &crate::Mapping| {
        let start = format!("{:x}-", mapping.start);
        let end = maps
            .lines()
            .find_map(|line| line.strip_prefix(&start)?.split(' ').next())?;
        let len = u64::from_str_radix(end, 16).unwrap() - mapping.start;
        let mut bytes = vec![0; len.try_into().unwrap()];
        memory.read_exact_at(&mut bytes, mapping.start).ok()?;
        Some(searcher.find_iter(&bytes).count())
    };
    let is_searched = |it: &&crate::Mapping| {
        it.resident_pages > 0 && it.flags.contains("wr") && !it.flags.contains("um")
    };
    crate::mappings(vm)
        .iter()
        .filter(is_searched)
        .filter_map(count)
        .sum()
}

fn unlock(vm: &Guest) {
    let identity = Identity::parse(&fs::read("identity").unwrap(), || unreachable!()).unwrap();
    let key = identity.unwrap(&vm.api().wrapped_key().unwrap());
    vm.api().unlock(&key.unwrap()).unwrap();
}

/// For a test in the lab, whose folder has the `tiny` guest and the `identity` of `recipient`.
pub fn check_that_it_is_sealed(recipient: &str) {
    let data = json!({"early": CREDENTIAL, "late": CREDENTIAL});
    let start = |flags: &[&str]| {
        let vm = Guest::firecracker(flags).start().serving();
        vm.ask("PUT /boot-source", json!({"kernel_image_path": "tiny"}));
        vm.ask(
            "PUT /machine-config",
            json!({"vcpu_count": 1, "mem_size_mib": 4}),
        );
        vm.ask(
            "PUT /network-interfaces/a",
            json!({"iface_id": "a", "host_dev_name": "tap0"}),
        );
        let mmds = json!({"version": "V2", "network_interfaces": ["a"], "ipv4_address": ADDRESS});
        vm.ask("PUT /mmds/config", mmds);
        vm.ask("PUT /mmds", json!({"early": CREDENTIAL}));
        vm.ask("PUT /actions", START);
        // From a client that would keep its connection, as Go's does.
        let (mut client, patch) = (
            UnixStream::connect(vm.socket()).unwrap(),
            json!({"late": CREDENTIAL}),
        );
        let len = patch.to_string().len();
        let request = format!("PATCH /mmds HTTP/1.1\r\nContent-Length: {len}\r\n\r\n{patch}");
        client.write_all(request.as_bytes()).unwrap();
        client.read_exact(&mut [0; 12]).unwrap();
        assert_eq!(vm.get("/mmds"), data);
        // The API's thread has freed the buffers of those before it answers this.
        vm.get("/");
        (vm, client)
    };
    assert_eq!(copies_in(&start(&["--encryption=off"]).0), 2, "the control");

    let (vm, _client) = start(&["--lock-to", recipient]);
    assert_eq!(copies_in(&vm), 0);
    vm.api().lock().unwrap();
    vm.refuses("GET /mmds", "", "locked");
    vm.refuses("PUT /mmds", "{}", "locked");
    unlock(&vm);
    assert_eq!(vm.get("/mmds"), data);

    save(&vm, "");
    let config = vm.get("/vm/config")["mmds-config"].clone();
    drop(vm);
    let clone = Guest::firecracker(&["--identity=identity"])
        .start()
        .serving();
    clone.ask("PUT /snapshot/load", files(""));
    assert_eq!(clone.get("/vm/config")["mmds-config"], config);
    assert_eq!(clone.get("/mmds"), json!({}));
    clone.ask("PUT /mmds", &data);
    assert_eq!(clone.get("/mmds"), data);
}

fn new_token(vm: &mut Guest) -> String {
    let request = r"PUT /latest/api/token HTTP/1.1\r\nX-metadata-token-ttl-seconds: 3600\r\n\r\n";
    vm.shell(&format!("printf '{request}' | nc {ADDRESS} 80 | tail -n1"))
}

fn wget(vm: &mut Guest, token: &str, rest: &str) -> String {
    let header = format!("--header 'X-metadata-token: {token}'");
    vm.shell(&format!("wget -qO- 2>&1 {header} http://{ADDRESS}{rest}"))
}

#[test]
#[ignore = "test-full"]
fn linux_reads_it_by_either_route_across_a_lock_and_in_a_clone() {
    in_lab(|| {
        sh(
            "ip tuntap add tap0 mode tap; ip address add 172.16.0.1/24 dev tap0; ip link set tap0 up",
        );
        let (recipient, image) = (make_identity(), &built().guest);
        let flags = [
            "--clear-pages=70000",
            "--http-api-max-payload-size=300000",
            "--identity=identity",
        ];
        let vm = Guest::firecracker(&[&flags[..], &["--lock-to", &recipient]].concat());
        let vm = vm.start().serving();
        let boot_args = "console=ttyS0 quiet reboot=k panic=1 pci=off";
        let source = json!({"kernel_image_path": image.kernel(), "initrd_path": image.initrd(), "boot_args": boot_args});
        vm.ask("PUT /boot-source", source);
        vm.ask(
            "PUT /machine-config",
            json!({"vcpu_count": 1, "mem_size_mib": 256}),
        );
        vm.ask(
            "PUT /network-interfaces/a",
            json!({"iface_id": "a", "host_dev_name": "tap0"}),
        );
        let mmds = json!({"version": "V2", "network_interfaces": ["a"], "ipv4_address": ADDRESS});
        vm.ask("PUT /mmds/config", mmds);
        let long = sh("seq 30000 | tee /run/long");
        vm.ask("PUT /mmds", json!({"key": CREDENTIAL, "long": long}));
        vm.ask("PUT /actions", START);
        let mut vm = vm.booted();

        // First by way of the gateway, and then by ARP.
        let token = new_token(&mut vm);
        assert_eq!(wget(&mut vm, &token, "/key"), CREDENTIAL);
        vm.shell(&format!("ip route add {ADDRESS} dev eth0"));
        assert_eq!(wget(&mut vm, &token, "/"), "key\nlong");
        assert!(vm.shell("cat /proc/net/arp").contains("06:01:23:45:67:01"));
        assert!(wget(&mut vm, "00", "/key").contains("401"));
        assert_eq!(
            wget(&mut vm, &token, "/long | md5sum"),
            sh("md5sum </run/long").trim()
        );
        assert!(
            !integration::fetch("/").unwrap().is_empty(),
            "the tap still works"
        );
        assert_eq!(copies_in(&vm), 0);

        vm.api().lock().unwrap();
        unlock(&vm);
        let as_json = "/key --header 'Accept: application/json'";
        assert_eq!(
            wget(&mut vm, &token, as_json),
            json!(CREDENTIAL).to_string()
        );

        save(&vm, "/run/");
        drop(vm);
        let mut clone = Guest::firecracker(&flags).start().serving();
        clone.ask(
            "PUT /snapshot/load",
            with(files("/run/"), "track_dirty_pages", true),
        );
        clone.ask("PUT /mmds", json!({"key": "the clone's"}));
        clone.ask("PATCH /vm", RESUME);
        assert!(wget(&mut clone, &token, "/key").contains("401"));
        let token = new_token(&mut clone);
        assert_eq!(wget(&mut clone, &token, "/key"), "the clone's");
    });
}
