//! What the lab's RAM holds of a VM or a program that was killed, or whose frames the kernel wanted
//! to move. The lab has Debian's defaults.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::ops::RangeInclusive;
use std::path::Path;
use std::process::Stdio;

use images::{Linux, PatternGuest};
use integration::containers::{image, with_images};
use integration::signer::Daemon;
use integration::{Stream, built, cryptvmm, eventually, observe_in_lab, role, sh, stdout_of};
use lab::{Cgroup, Lab, request_image};
use memory_backend::WipedBy;
use nix::sys::signal::Signal;

use crate::snapshots::make_identity;

const CLEAR: usize = 512;
const RUNNING: RangeInclusive<usize> = CLEAR / 4..=CLEAR;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Sigkill,
    OutOfMemory,
    CgroupKill,
    /// Compaction, and a move to a cpuset of the other node and back. Then an orderly end.
    Moved,
}
use Fate::{CgroupKill, Moved, OutOfMemory, Sigkill};

/// The command's words, its fate, and whether that must leave plaintext, as a control.
type Case = (&'static str, Fate, bool);

#[test]
#[ignore = "test-lab"]
fn the_module_leaves_no_page_of_a_vm_or_a_program() {
    try_all(
        Linux::Newest,
        &[
            ("run", Sigkill, false),
            ("run", OutOfMemory, false),
            ("run", Moved, false),
            ("run --paging=memfd", CgroupKill, false),
            ("run --paging=memfd", Moved, false),
            ("exec", OutOfMemory, false),
            ("exec", CgroupKill, false),
            ("exec", Moved, false),
            ("run --key-root=memory", OutOfMemory, true),
            ("exec --key-root=memory", CgroupKill, true),
            ("run --key-root=memory --paging=memfd", Moved, true),
        ],
    );
}

#[test]
#[ignore = "test-full"]
fn without_it_a_wiper_and_pipes_do_what_they_can() {
    try_all(
        Linux::Newest,
        &[
            ("run --key-root=memory", Sigkill, false),
            ("run --key-root=memory --paging=memfd", Sigkill, false),
            ("run --key-root=memory", Moved, false),
            ("exec --key-root=memory", Moved, false),
            ("run --key-root=memory", CgroupKill, true),
            ("run --key-root=memory --paging=memfd", Moved, true),
        ],
    );
}

#[test]
#[ignore = "test-full: only Debian 12 has this kernel"]
fn the_module_does_the_same_on_linux_6_1() {
    try_all(
        Linux::V6_1,
        &[
            ("run", Sigkill, false),
            ("run", OutOfMemory, false),
            ("run", Moved, false),
            ("run --key-root=memory", Moved, true),
        ],
    );
}

/// Each case has a pattern of its own, and a folder that is named for its index.
fn try_all(linux: Linux, cases: &[Case]) {
    if role().is_some() {
        assert_eq!(sh("cat /proc/sys/vm/compact_unevictable_allowed"), "1\n");
        return cases.iter().enumerate().for_each(live_and_die);
    }
    let guests = Vec::from_iter(cases.iter().map(|_| PatternGuest::new(16 << 20).unwrap()));
    let prepare = |lab: &mut Lab| {
        lab.linux = linux;
        (lab.memory_mib, lab.has_two_nodes) = (512, true);
        for (index, guest) in guests.iter().enumerate() {
            let folder = lab.folder.join(index.to_string());
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("kernel"), guest.kernel()).unwrap();
            fs::write(folder.join("disk"), vec![0; PatternGuest::DISK_BYTES]).unwrap();
        }
    };
    let mut found = BTreeMap::new();
    observe_in_lab(prepare, |label, ram, _| {
        let index: usize = label.split(' ').next().unwrap().parse().unwrap();
        let scan = audit::scan(File::open(ram).unwrap(), &guests[index].pattern());
        found.insert(label.to_owned(), scan.unwrap().pages);
    });
    let pages = |index| ["alive", "ended"].map(|state| found[&format!("{index} {state}")]);
    for (index, case) in cases.iter().enumerate() {
        println!("{case:?}: {:?} pages alive and ended", pages(index));
    }
    for (index, case @ &(_, _, is_a_control)) in cases.iter().enumerate() {
        let [alive, ended] = pages(index);
        match is_a_control {
            true => assert!(ended > 0, "{case:?}"),
            false => assert!(RUNNING.contains(&alive) && ended == 0, "{case:?}"),
        }
    }
}

fn live_and_die((index, &(words, fate, _)): (usize, &Case)) {
    let cgroup = Cgroup::named(&index.to_string()).unwrap();
    cgroup.set("cpuset.mems", "0").unwrap();
    let socket = format!("/run/{index}.sock");
    let mut command = cryptvmm(&Vec::from_iter(words.split(' ')));
    command.args([&format!("--clear-pages={CLEAR}"), "--api-sock", &socket]);
    // A wiper spares a write to a plain disk, which may still be on its way there.
    if words.starts_with("run --key-root") && fate == Sigkill {
        let (to, disk) = (make_identity(), format!("{index}/disk"));
        fs::remove_file(&disk).unwrap();
        stdout_of(cryptvmm(&["disk", "create", &disk, "--size=1M"]).args(["--to", &to]));
        command.arg("--identity=../identity");
    }
    match words.starts_with("run") {
        true => command.args(["--kernel=kernel", "--disk=disk", "--memory=16M"]),
        false => command
            .arg(&built().binary)
            .args(["audit", "--as-the-program"]),
    };
    command.current_dir(Path::new(&index.to_string()));
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut subject = cgroup.around(|| Daemon::start(&mut command)).unwrap();
    let mut said = Stream::collect(subject.child.stdout.take().unwrap());
    said.until("........");

    let custody = control::Client::new(&socket).status().unwrap().custody;
    let expected = match words {
        _ if !words.contains("--key-root") => (WipedBy::Module, true),
        // Before Linux 6.8 it pages through a memfd in any case.
        "run --key-root=memory" => (WipedBy::Wiper, !sh("uname -r").starts_with("6.1.")),
        _ => (WipedBy::Wiper, false),
    };
    assert_eq!((custody.wiped_by, custody.held_in_place), expected);

    if fate == Moved {
        // This has the pool give its frames back, and take new ones.
        control::Client::new(&socket).seal().unwrap();
        let before = said.text().len();
        eventually("more work", || {
            (said.text().len() > before + 16).then_some(())
        });
        try_to_move(&cgroup);
    }
    request_image(&format!("{index} alive")).unwrap();
    match fate {
        Sigkill => subject.signal(Signal::SIGKILL),
        CgroupKill => cgroup.kill().unwrap(),
        OutOfMemory => cgroup.set("memory.max", "0").unwrap(),
        Moved => (subject.child.stdin.take().unwrap().write_all(b"p")).unwrap(),
    }
    let status = subject.child.wait().unwrap();
    assert_eq!(
        status.success(),
        fate == Moved,
        "{}",
        subject.messages.text()
    );
    cgroup.wait_until_empty().unwrap();
    lab::wait_for_the_key_module().unwrap();
    request_image(&format!("{index} ended")).unwrap();
    let events = cgroup.get("memory.events").unwrap();
    assert_eq!(events.contains("\noom_kill 0"), fate != OutOfMemory);
    assert!(!said.text().contains('!'), "it read wrong data");
}

fn try_to_move(cgroup: &Cgroup) {
    lab::compact_memory().unwrap();
    for node in ["1", "0"] {
        cgroup.set("cpuset.mems", node).unwrap();
    }
    lab::compact_memory().unwrap();
}

#[test]
#[ignore = "test-full"]
fn the_module_leaves_no_page_of_a_container_which_needs_a_root_too() {
    /// Only the container and the observer run it.
    const SECRET: &str = "echo ours | md5sum | cut -c-31";
    const CLEAR: usize = 4096;
    if role().is_none() {
        let prepare = |lab: &mut Lab| {
            with_images(lab);
            (lab.key_module, lab.has_two_nodes) = (true, true);
        };
        let (pattern, mut found) = (sh(SECRET), BTreeMap::new());
        observe_in_lab(prepare, |label, ram, _| {
            let scan = audit::scan(File::open(ram).unwrap(), pattern.as_bytes());
            found.insert(label.to_owned(), scan.unwrap().pages);
        });
        println!("{found:?}");
        return assert!((CLEAR / 8..=CLEAR).contains(&found["moved"]) && found["killed"] == 0);
    }
    let script = format!("yes $({SECRET}) | head -c 32m >/dev/shm/file; echo ready; sleep 9999");
    let bundle = serde_json::json!({
        "ociVersion": "1.0.2",
        "root": {"path": image("busybox"), "readonly": true},
        "process": {"args": ["sh", "-c", script], "env": ["PATH=/bin"], "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "mounts": [{"destination": "/dev/shm", "type": "tmpfs", "source": "tmpfs"}],
        "annotations": {"cryptvmm.clear_pages": CLEAR.to_string(), "cryptvmm.memory": "256M", "cryptvmm.seal_idle_after": "off"},
        "linux": {"namespaces": [{"type": "network"}, {"type": "pid"}, {"type": "ipc"}]},
    });
    fs::write("config.json", bundle.to_string()).unwrap();
    sh("mount -t tmpfs tmpfs /var/tmp");
    let (cgroup, mut create) = (
        Cgroup::named("box").unwrap(),
        cryptvmm(&["oci", "create", "box"]),
    );
    cgroup.set("cpuset.mems", "0").unwrap();
    create.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut container = cgroup.around(|| Daemon::start(&mut create)).unwrap();
    assert!(container.child.wait().unwrap().success());
    stdout_of(&mut cryptvmm(&["oci", "start", "box"]));
    Stream::collect(container.child.stdout.take().unwrap()).until("ready");
    try_to_move(&cgroup);
    request_image("moved").unwrap();
    cgroup.kill().unwrap();
    cgroup.wait_until_empty().unwrap();
    lab::wait_for_the_key_module().unwrap();
    request_image("killed").unwrap();

    crate::root::unload_the_module();
    let mut another = cryptvmm(&["oci", "create", "another"]);
    crate::assert_refused(&mut another, 1, &["cryptvmm setup", "host.json"]);
}
