//! Images of the lab's whole physical RAM, under load and with disk I/O, through `cryptvmm audit`.

use std::process::Command;

use integration::{built, cryptvmm, stdout_of};
use serde_json::Value;

use crate::assert_refused;

/// Holds the figures against the bounds itself, and does not take the audit's word.
pub fn assert_audit(clear: u64, more: &[&str]) -> Value {
    assert_audit_of(32, clear, more)
}

fn assert_audit_of(mib: u64, clear: u64, more: &[&str]) -> Value {
    let sizes = [format!("--memory={mib}M"), format!("--clear-pages={clear}")];
    let report = stdout_of(cryptvmm(&["audit", "--json"]).args(sizes).args(more));
    println!("{report}");
    let report: Value = serde_json::from_str(&report).unwrap();
    for state in ["running", "just after a shrink", "unlocked"] {
        // The lower bound shows that these images were searched in earnest.
        assert!(
            (clear / 4..=clear).contains(&pages(&report, state)),
            "{state}"
        );
    }
    for state in ["locked", "wiped", "powered off"] {
        assert_eq!(figure(&report, state, "recovered"), 0, "{state}");
    }
    let has_module = more.contains(&"--key-root=cpu");
    let is_memfd = more.contains(&"--paging=memfd") || more.contains(&"--linux=6.1");
    if has_module || !(is_memfd || more.contains(&"--exec")) {
        assert!((clear / 4..=clear).contains(&pages(&report, "compacted")));
        let what = if has_module { "recovered" } else { "pages" };
        assert_eq!(figure(&report, "killed", what), 0);
    }
    let filled = (mib - 2) * 256;
    assert!(pages(&report, "control, unencrypted") >= filled * 99 / 100);
    let has_other_root = more.contains(&"--key-root=cpu") || more.contains(&"--key-root=tpm");
    let with_the_root = ["running", "control, root in memory"][usize::from(has_other_root)];
    assert!(figure(&report, with_the_root, "recovered") >= filled * 99 / 100);
    assert!(figure(&report, with_the_root, "decrypted") >= (filled - clear) * 99 / 100);
    if !more.contains(&"--exec") {
        let states = [with_the_root, "control, unencrypted", "locked", "wiped"];
        let found = states.map(|state| image(&report, state)["disk_key"]["found"].as_bool());
        assert_eq!(found, [true, true, false, false].map(Some));
    }
    assert_eq!(report["ok"], true);
    report
}

fn pages(report: &Value, state: &str) -> u64 {
    figure(report, state, "pages")
}

pub fn figure(report: &Value, state: &str, name: &str) -> u64 {
    image(report, state)[name].as_u64().unwrap()
}

fn image<'a>(report: &'a Value, state: &str) -> &'a Value {
    let mut images = report["images"].as_array().unwrap().iter();
    images.find(|image| image["state"] == state).unwrap()
}

#[test]
#[ignore = "test-full"]
fn a_clear_of_256_pages() {
    assert_audit(256, &["--key-root=memory"]);
}

#[test]
#[ignore = "test-full"]
fn a_clear_of_512_pages() {
    assert_audit(512, &["--key-root=memory", "--cpus=2", "--rekey-after=1s"]);
}

#[test]
#[ignore = "test-lab"]
fn a_clear_of_1024_pages_and_the_root_in_the_cpu() {
    let report = assert_audit(1024, &["--key-root=cpu"]);
    assert!(figure(&report, "running", "recovered") <= 1536);
}

#[test]
#[ignore = "test-full"]
fn what_each_root_gives_up_of_64_mib() {
    let recovered = |root| {
        let report = assert_audit_of(64, 1024, &[root, "--drop-keys-after=1h"]);
        figure(&report, "running", "recovered")
    };
    assert!(recovered("--key-root=cpu") <= 1536);
    assert!((4096..=1536 + 64 * 128).contains(&recovered("--key-root=tpm")));
    assert!(recovered("--key-root=memory") >= 15_800);
}

#[test]
#[ignore = "test-full"]
fn a_program_with_the_root_in_the_cpu() {
    let report = assert_audit_of(64, 1024, &["--exec", "--key-root=cpu"]);
    assert!(figure(&report, "running", "recovered") <= 1536);
}

#[test]
#[ignore = "test-lab"]
fn a_tpm_an_arena_file_and_memfd_paging() {
    let settings = [
        "--key-root=tpm",
        "--tpm=/not/used",
        "--warm-keys=8",
        "--arena-file=/not/used",
        "--paging=memfd",
    ];
    let report = assert_audit(512, &settings);
    assert_eq!(figure(&report, "the arena file", "recovered"), 0);
    // What the warm keys open, and no more.
    assert!((128..=12 * 128).contains(&figure(&report, "running", "decrypted")));
}

#[test]
#[ignore = "test-full: only Debian 12 has this kernel"]
fn linux_6_1() {
    assert_audit(512, &["--key-root=cpu", "--linux=6.1"]);
}

#[test]
fn any_dump_is_scanned_and_fails_past_the_bound() {
    let folder = tempfile::tempdir().unwrap();
    let dump = [b"\xde\xad\xbe\xef".repeat(3 * 1024 + 1), vec![0; 9000]].concat();
    std::fs::write(folder.path().join("a dump, é"), dump).unwrap();
    std::fs::write(folder.path().join("empty"), "").unwrap();
    let audit = |arguments: &[&str]| {
        let mut command = cryptvmm(&["audit"]);
        command.args(arguments).current_dir(&folder);
        command
    };
    let search = ["--image=a dump, é", "--pattern=DEADBEEF"];

    let table = stdout_of(audit(&search).arg("--clear-pages=3"));
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row[3..], ["3", "<=", "3", "1", "ok"], "{table}");
    let over = audit(&search)
        .args(["--clear-pages=2", "--json"])
        .output()
        .unwrap();
    let report: Value = serde_json::from_slice(&over.stdout).unwrap();
    assert_eq!(
        (over.status.code(), &report["ok"]),
        (Some(1), &false.into())
    );
    assert_eq!(figure(&report, "a dump, é", "recovered"), 3);
    let mut piped = Command::new("sh");
    let line = "cat a* | \"$0\" audit --image=/dev/stdin --pattern=deadbeef --json";
    piped.args(["-c", line]).arg(&built().binary);
    let report = serde_json::from_str(&stdout_of(piped.current_dir(&folder))).unwrap();
    assert_eq!(pages(&report, "/dev/stdin"), 3);

    for (arguments, status, words) in [
        (
            &["--image=none", "--pattern=00"][..],
            1,
            "image none: No such file",
        ),
        (&["--image=empty", "--pattern=00"], 1, "it is empty"),
        (&["--image=.", "--pattern=00"], 1, "Is a directory"),
        (&["--image=empty", "--pattern=xyz"], 2, "hexadecimal"),
        (&["--image=empty"], 2, "--pattern"),
        (&["--clear-pages=0"], 2, "at least 128"),
        (&["--memory=8G"], 2, "8M to 3G"),
        (&["--exec", "--paging=memfd"], 2, "only for VMs"),
        (&["--exec", "--linux=6.1"], 2, "Linux 6.8"),
        (&["--exec", "--cpus=2"], 2, "cannot be used with"),
    ] {
        assert_refused(&mut audit(arguments), status, &[words]);
    }
}
