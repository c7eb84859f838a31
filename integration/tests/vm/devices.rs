//! The devices under Linux's own drivers, for a user with no privileges.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::{fs, thread};

use integration::{Guest, Launch, PATIENCE, built, cryptvmm, eventually, in_lab, sh, stdout_of};
use serde_json::json;

use crate::assert_refused;

/// An address of the lab's that is not a loopback one.
const OUTER: &str = "10.9.9.9";

pub fn ctl(guest: &Guest, arguments: &[&str]) -> Command {
    let mut command = cryptvmm(&["ctl", "--api-sock"]);
    command.arg(guest.socket()).args(arguments);
    command
}

#[test]
#[ignore = "test-lab"]
fn linux_uses_each_device_and_shuts_down_when_asked() {
    in_lab(|| {
        let recipient = sh(&format!(
            "mkdir -m 777 /run/vm; cd /run/vm; cp '{}' '{}'/* .; : >empty; yes | head -c 1M >full
             chmod a+rwX * /dev/kvm /dev/userfaultfd; ip address add {OUTER}/32 dev lo
             mkdir -m 777 shared fixed; echo old >fixed/file; ln -s /run/vm/key shared/link
             age-keygen -o key; age-keygen -y key",
            built().binary.display(),
            built().guest.folder().display(),
        ));
        let mut command = Command::new("setpriv");
        let arguments = "--reuid=65534 --regid=65534 --clear-groups ./cryptvmm run --kernel=bzImage \
            --initrd=initrd --cmdline=quiet --clear-pages=65536 --drop-keys-after=1h --disk=empty \
            --key-root=memory --publish=8080:80 --vsock=v.sock,cid=7 --entropy --balloon \
            --share=shared --share=fixed,ro,tag=fixed --lock-to";
        command.args(arguments.split(' ')).arg(recipient.trim());
        command.current_dir("/run/vm");
        let mut guest = Launch::new(command).start().booted();

        a_port_is_published_on_the_loopback_only();
        vsock_carries_streams_both_ways_and_through_a_lock(&mut guest);
        entropy_comes_from_the_host(&mut guest);
        folders_are_shared_and_cannot_be_saved(&mut guest);
        an_empty_drive_gets_a_disk(&mut guest);
        freed_memory_loses_its_ciphertext_and_its_keys(&mut guest);
        the_balloon_follows_its_target(&mut guest);
        the_hosts_loopback_is_hidden(&mut guest);

        stdout_of(&mut ctl(&guest, &["shutdown", "--timeout=15m"]));
        assert!(guest.api().status().is_err());
        assert_eq!(guest.wait(), Some(0));
        assert!(guest.console.text().contains("The system is going down"));
        assert!(!fs::exists("/run/vm/v.sock").unwrap());
        eventually("passt to end", || TcpListener::bind("127.0.0.1:8080").ok());
    });
}

fn folders_are_shared_and_cannot_be_saved(guest: &mut Guest) {
    guest.shell("mkdir /a /b; mount -t virtiofs share0 /a; mount -t virtiofs fixed /b");
    guest.shell(
        "seq 99999 >/a/long; mkdir /a/folder; mv /a/long /a/folder; chmod 640 /a/folder/long",
    );
    let seen = sh("cd /run/vm/shared/folder; stat -c %u:%a long; md5sum <long");
    assert_eq!(seen, format!("65534:640\n{}", sh("seq 99999 | md5sum")));
    assert_eq!(
        guest.shell("umount /b; mount -t virtiofs fixed /b; cat /b/file"),
        "old"
    );
    assert!(guest.shell("touch /b/file").contains("Read-only"));
    assert!(guest.shell("cat /a/link").contains("No such file"));
    assert!(
        stdout_of(&mut ctl(guest, &["status"]))
            .contains("writes to \"/run/vm/shared\" is plaintext")
    );
    stdout_of(&mut ctl(guest, &["pause"]));
    assert_refused(
        &mut ctl(guest, &["snapshot", "/run/vm/saved"]),
        1,
        &["shared folder"],
    );
    stdout_of(&mut ctl(guest, &["resume"]));
}

/// The reply of whatever serves HTTP on the host's port 8080.
pub fn published_page() -> String {
    let (mut stream, mut page) = (TcpStream::connect("127.0.0.1:8080").unwrap(), String::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    page
}

fn a_port_is_published_on_the_loopback_only() {
    assert!(published_page().contains("Hello from the cryptvmm demo guest"));
    assert!(TcpStream::connect((OUTER, 8080)).is_err());
}

/// It leaves the guest without a loopback of its own.
fn the_hosts_loopback_is_hidden(guest: &mut Guest) {
    // One server on all addresses, which tells the one that was used.
    let server = TcpListener::bind("0.0.0.0:7000").unwrap();
    thread::spawn(move || {
        for mut stream in server.incoming().flatten() {
            let _ = write!(stream, "reached {}", stream.local_addr().unwrap().ip());
        }
    });
    let mut on_the_host = String::new();
    let mut stream = TcpStream::connect("127.0.0.1:7000").unwrap();
    stream.read_to_string(&mut on_the_host).unwrap();
    assert_eq!(on_the_host, "reached 127.0.0.1");

    let setting = "ip address flush dev lo; echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet";
    assert_eq!(guest.shell(setting), "");
    let route = guest.shell("ip route get 127.0.0.1");
    assert!(route.contains("via 172.16.0.1 dev eth0"), "{route}");
    let mut reach = |address: &str, seconds: u32| {
        guest.shell(&format!(
            "socat -u TCP:{address}:7000,connect-timeout={seconds} - 2>/dev/null"
        ))
    };
    assert_eq!(reach("172.16.0.1", 2), "");
    assert_eq!(reach("127.0.0.1", 2), "");
    assert_eq!(reach(OUTER, 600), format!("reached {OUTER}"));
}

fn vsock_connect(port: u32) -> Option<BufReader<UnixStream>> {
    let mut stream = UnixStream::connect("/run/vm/v.sock").unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    (stream.write_all(format!("CONNECT {port}\n").as_bytes())).unwrap();
    let (mut stream, mut line) = (BufReader::new(stream), String::new());
    stream.read_line(&mut line).unwrap();
    line.starts_with("OK ").then_some(stream)
}

fn vsock_carries_streams_both_ways_and_through_a_lock(guest: &mut Guest) {
    assert!(vsock_connect(52).is_none());
    guest.shell("socat -t 600 VSOCK-LISTEN:52,fork EXEC:cat & true");
    let mut stream = eventually("socat", || vsock_connect(52));
    // More than both windows and the sockets' buffers hold.
    let mut data = vec![0; 2 << 20];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let (mut writer, mut back) = (stream.get_ref().try_clone().unwrap(), vec![0; 100_000]);
    thread::scope(|scope| {
        scope.spawn(|| {
            writer.write_all(&data).unwrap();
            writer.shutdown(Shutdown::Write).unwrap();
        });
        stream.read_exact(&mut back).unwrap();

        // While that one is stuck, the guest makes another.
        let listener = UnixListener::bind("/run/vm/v.sock_53").unwrap();
        sh("chmod 777 /run/vm/v.sock_53");
        assert_eq!(guest.shell("echo hi | socat -u - VSOCK-CONNECT:2:53"), "");
        let mut said = String::new();
        let (mut from_guest, _) = listener.accept().unwrap();
        from_guest.read_to_string(&mut said).unwrap();
        assert_eq!(said, "hi\n");

        stdout_of(&mut ctl(guest, &["lock"]));
        assert_refused(&mut ctl(guest, &["shutdown"]), 1, &["locked"]);
        stdout_of(&mut ctl(guest, &["unlock", "--identity=/run/vm/key"]));
        stream.read_to_end(&mut back).unwrap();
    });
    assert!(back == data);
}

fn entropy_comes_from_the_host(guest: &mut Guest) {
    let source = guest.shell("cat /sys/class/misc/hw_random/rng_current");
    assert_eq!(source, "virtio_rng.0");
    let [first, second] = [(); 2].map(|()| guest.shell("xxd -p -l 24 /dev/hwrng"));
    assert!(first.len() == 48 && second.len() == 48 && first != second);
}

fn an_empty_drive_gets_a_disk(guest: &mut Guest) {
    assert_eq!(
        guest.shell("cat /sys/block/vda/size /sys/block/vda/serial"),
        "0\nvda"
    );
    let drive = json!({"drive_id": "vda", "path_on_host": "full"});
    guest.ask("PATCH /drives/vda", drive);
    eventually("the new size", || {
        (guest.shell("cat /sys/block/vda/size") == "2048").then_some(())
    });
    assert_eq!(
        guest.shell("md5sum </dev/vda"),
        sh("md5sum </run/vm/full").trim()
    );
}

fn freed_memory_loses_its_ciphertext_and_its_keys(guest: &mut Guest) {
    /// Half of what is freed.
    const PAGES: usize = 8192;
    // By one process and from a file, so that nothing else takes pages in between: only whole blocks
    // of 2 MiB are reported.
    guest.shell("cp /dev/vda /tmp/one; cat $(yes /tmp/one | head -n 64) >/tmp/big");
    guest.api().seal().unwrap();
    let before = guest.status();
    // It wakes the shell, whose pages then leave Crypt as well. So Clear is counted too.
    guest.shell("rm /tmp/big");
    eventually("the guest to report its free pages", || {
        let now = guest.status();
        let in_use = now.crypt + now.resident + PAGES / 2;
        (in_use < before.crypt + before.resident).then_some(())
    });
    guest.api().seal().unwrap();
    let after = guest.status();
    let figures = [before, after].map(|status| (status.crypt, status.warm_keys));
    println!("pages in Crypt, and keys: {figures:?}");
    let [(crypt, keys), (crypt_after, keys_after)] = figures;
    assert!(crypt_after + PAGES / 3 < crypt && keys_after + PAGES / 3 / 128 < keys);
}

fn the_balloon_follows_its_target(guest: &mut Guest) {
    for mib in [8, 0] {
        guest.ask("PATCH /balloon", json!({"amount_mib": mib}));
        eventually("the balloon", || {
            (guest.get("/balloon/statistics")["actual_mib"] == mib).then_some(())
        });
    }
    let total = guest.get("/balloon/statistics")["total_memory"].as_u64();
    assert!((128 << 20..256 << 20).contains(&total.unwrap()));
}

#[test]
#[ignore = "test-lab"]
fn shutdown_gives_up_on_a_guest_that_ignores_it_and_leaves_it_running() {
    in_lab(|| {
        let mut guest = Guest::tiny(&[]).start().serving();
        let words = ["still running after 1s", "--timeout"];
        assert_refused(&mut ctl(&guest, &["shutdown", "--timeout=1"]), 1, &words);
        stdout_of(&mut ctl(&guest, &["wipe"]));
        guest.wait();
        assert_refused(&mut ctl(&guest, &["shutdown"]), 1, &["nothing answers"]);
    });
}

#[test]
fn ports_that_cannot_be_published_are_refused_with_the_cause() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = format!("{}:80", taken.local_addr().unwrap().port());
    // The socket is impossible, so that none of these can get as far as KVM.
    let run = |ports: &[&str]| {
        let mut command = cryptvmm(&["run", "--api-sock=/dev/null", "--kernel"]);
        command.arg(built().guest.kernel());
        command.args(ports.iter().flat_map(|port| ["--publish", port]));
        command
    };
    assert_refused(&mut run(&["80"]), 2, &["such as 8080:80"]);
    assert_refused(&mut run(&[&port, &port]), 2, &["published twice"]);
    assert_refused(
        &mut run(&[&port]),
        1,
        &["cannot publish on 127.0.0.1", "in use"],
    );
    assert_refused(
        run(&[&port]).env("PATH", "/none"),
        1,
        &["apt install passt"],
    );
}
