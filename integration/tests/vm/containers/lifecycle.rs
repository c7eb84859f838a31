//! One container from `create` to `delete`, with this test in the place of an engine.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use integration::containers::{image, with_images};
use integration::{built, cryptvmm, role, run_in_lab, sh, stdout_of};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::{assert_nothing_is_left, our_processes, outcome};
use crate::assert_refused;

const CGROUP: &str = "/sys/fs/cgroup/a.slice/a-b.slice/test-box.scope";
const SCRIPT: &str = r#"trap 'echo ended; exit 42' TERM
read -r line; echo to stderr >&2
echo "$line|$1|$WORD|$HOME|$$|$(id -u):$(id -G)|$PWD|$(hostname)|$(ulimit -n)|$(umask)|$(cat /conf/é)"
sleep 9999 & wait"#;

fn bundle() -> Value {
    let kernels = |kind, place| json!({"destination": place, "type": kind, "source": kind});
    let bind = ["CAP_NET_BIND_SERVICE"];
    let hook =
        |name| json!([{"path": "/bin/sh", "args": ["sh", "-c", format!("cat >/run/{name}")]}]);
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": image("busybox")},
        "hostname": "box",
        "process": {
            "args": ["sh", "-c", SCRIPT, "sh", "$(a) 'b'"],
            "env": ["PATH=/bin", "WORD=x=y é"],
            "cwd": "/made/here",
            "user": {"uid": 33, "gid": 7, "additionalGids": [8], "umask": 0o27},
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 321, "hard": 654}],
            "capabilities": {"bounding": bind, "permitted": bind, "effective": bind, "inheritable": bind, "ambient": bind},
            "noNewPrivileges": true,
        },
        "mounts": [
            kernels("proc", "/proc"),
            kernels("tmpfs", "/dev"),
            kernels("devpts", "/dev/pts"),
            kernels("cgroup", "/cgroup"),
            {"destination": "/conf", "type": "bind", "source": "conf", "options": ["ro"]},
        ],
        "hooks": {"createRuntime": hook("created"), "poststop": hook("stopped")},
        "annotations": {"cryptvmm.clear_pages": "9000", "cryptvmm.ephemeral": "/"},
        "linux": {
            "namespaces": [{"type": "network"}, {"type": "pid"}, {"type": "ipc"}],
            "cgroupsPath": "a-b.slice:test:box",
            "seccomp": {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["symlink"], "action": "SCMP_ACT_ERRNO"}]},
            "resources": {"memory": {"limit": 64 << 20}},
            "maskedPaths": ["/proc/version"],
        },
    })
}

fn oci(line: &str) -> String {
    stdout_of(cryptvmm(&["oci"]).args(line.split(' ')))
}

fn status() -> Value {
    serde_json::from_str::<Value>(&oci("state box")).unwrap()["status"].clone()
}

/// Engines enter the namespaces of the pid that they know, and read its cgroup.
fn assert_nothing_of_the_host_is_at(pid: &str) {
    for kind in ["cgroup", "ipc", "mnt", "net", "pid", "uts"] {
        let namespace = |pid| fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
        assert_ne!(namespace(pid), namespace("self"));
    }
    let root = format!("/proc/{pid}/root");
    for failure in [
        fs::read_dir(&root).err(),
        fs::read(format!("{root}/etc/passwd")).err(),
        fs::write(format!("{root}/new"), "").err(),
    ] {
        assert_eq!(failure.unwrap().raw_os_error(), Some(nix::libc::ESRCH));
    }
    let within_reach = sh(&format!(
        "cd /proc/{pid}; for it in cwd fd/*; do [ ! -d $it ] || ls $it/../..; done | sort -u"
    ));
    assert_eq!(within_reach, "vsock\nvsock_1024\nvsock_1025\n");
    assert_eq!(
        sh(&format!("grep CapPrm /proc/{pid}/status")),
        "CapPrm:\t0000000000000000\n"
    );
    assert!(
        sh(&format!("cat {CGROUP}/cgroup.procs"))
            .lines()
            .any(|it| it == pid)
    );
}

#[test]
#[ignore = "test-lab"]
fn a_container_gets_all_that_its_bundle_asks_for_and_leaves_nothing() {
    if role().is_none() {
        return run_in_lab("lab", with_images);
    }
    nix::sys::prctl::set_child_subreaper(true).unwrap();
    sh("mount -t tmpfs tmpfs /var/tmp; mount -t cgroup2 cgroup2 /sys/fs/cgroup");
    sh("mkdir -m 777 conf; echo setting >conf/é; chmod 644 conf/é");
    fs::write("config.json", bundle().to_string()).unwrap();
    let mut create = cryptvmm(&["oci", "create", "--pid-file=pid", "box"]);
    create.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut create = create
        .stderr(File::create("/run/errors").unwrap())
        .spawn()
        .unwrap();
    let (mut input, output) = (create.stdin.take().unwrap(), create.stdout.take().unwrap());
    assert!(
        create.wait().unwrap().success(),
        "{}",
        sh("cat /run/errors")
    );
    let pid = fs::read_to_string("pid").unwrap();
    assert!(status() == "created" && sh("cat /run/created").contains(&format!("\"pid\":{pid},")));
    assert_refused(
        &mut cryptvmm(&["oci", "create", "box"]),
        1,
        &["exists already"],
    );

    oci("start box");
    input.write_all(b"from stdin\n").unwrap();
    let mut lines = BufReader::new(output).lines().map(Result::unwrap);
    let expected = "from stdin|$(a) 'b'|x=y é|/srv|1|33:7 8|/made/here|box|321|0027|setting";
    let line = lines.next().unwrap();
    assert_eq!(line, expected, "{}", sh("cat /run/errors"));
    assert!(status() == "running" && our_processes().len() == 2);
    assert!(sh("cat /run/cryptvmm-oci/box/log").contains("Clear of 9000 pages"));
    let clear = stdout_of(&mut cryptvmm(&[
        "ctl",
        "--container=bo",
        "status",
        "--json",
    ]));
    assert_eq!(
        serde_json::from_str::<Value>(&clear).unwrap()["pages"],
        9000
    );
    assert_nothing_of_the_host_is_at(&pid);
    assert_eq!(sh(&format!("wc -l <{CGROUP}/cgroup.procs")), "2\n");
    assert!(oci("ps box").contains("33       1        sh"));
    assert_eq!(oci("ps --format json box"), format!("[{pid}]\n"));

    let exec = format!("'{}' oci exec", built().binary.display());
    let inside = |script: &str| outcome(&format!("{exec} box sh -c '{script}'"));
    let privileges = inside(
        "grep -E \"^(CapEff|CapBnd|NoNew)\" /proc/self/status | cut -f2; cat /proc/version /cgroup/memory.max",
    );
    assert_eq!(
        privileges.1,
        "0000000000000400\n0000000000000400\n1\n67108864\n"
    );
    let written = inside("echo new >/tmp/new; cat /tmp/new; echo >/conf/new");
    assert!(
        written.1 == "new\n" && written.2.contains("Read-only"),
        "{written:?}"
    );
    assert!(!image("busybox").join("tmp/new").exists());
    assert!(inside("ln -s a /tmp/link").2.contains("not permitted"));
    assert_eq!(inside("sleep 9999 & kill -9 $$").0, 137);
    assert_eq!(outcome(&format!("{exec} box absent")).0, 127);
    let through = sh(&format!("seq 100000 | {exec} box cat | md5sum"));
    assert_eq!(through, sh("seq 100000 | md5sum"));

    sh(&format!(
        "{exec} --detach --pid-file second box sleep 9999 >/dev/null 2>&1"
    ));
    let second = fs::read_to_string("second").unwrap();
    assert_nothing_of_the_host_is_at(&second);

    oci("pause box");
    assert_eq!(status(), "paused");
    assert_refused(&mut cryptvmm(&["oci", "delete", "box"]), 1, &["--force"]);
    oci("kill box TERM");
    oci("resume box");
    let pid = Pid::from_raw(pid.parse().unwrap());
    assert_eq!(waitpid(pid, None).unwrap(), WaitStatus::Exited(pid, 42));
    let second = Pid::from_raw(second.parse().unwrap());
    assert_eq!(
        waitpid(second, None).unwrap(),
        WaitStatus::Exited(second, 137)
    );
    assert_eq!(Vec::from_iter(lines), ["ended"]);
    assert_eq!(outcome("cat /run/errors >&2").2, "to stderr\n");
    assert!(status() == "stopped" && our_processes().is_empty());
    assert_refused(
        &mut cryptvmm(&["oci", "kill", "box"]),
        1,
        &["container not running"],
    );
    oci("delete box");
    assert!(sh("cat /run/stopped").contains("\"stopped\"") && sh("ls -A /var/tmp").is_empty());
    assert!(!fs::exists(CGROUP).unwrap());
    assert_nothing_is_left();
}
