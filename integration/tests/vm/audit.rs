//! Images of the lab's whole physical RAM, under load and with disk I/O, through `cryptvmm audit`.

use integration::{cryptvmm, stdout_of};
use serde_json::Value;

use crate::assert_refused;

/// Holds the figures against the bounds itself, and does not take the audit's word.
fn assert_audit(clear: u64, more: &[&str]) -> Value {
    let mut audit = cryptvmm(&["audit", "--json", "--memory=32M", "--clear-pages"]);
    let report = stdout_of(audit.arg(clear.to_string()).args(more));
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
        assert_eq!(pages(&report, state), 0, "{state}");
    }
    assert!(pages(&report, "control, unencrypted") >= 30 * 256 * 99 / 100);
    assert_eq!(report["ok"], true);
    report
}

fn pages(report: &Value, state: &str) -> u64 {
    let mut images = report["images"].as_array().unwrap().iter();
    let image = images.find(|image| image["state"] == state).unwrap();
    image["pages"].as_u64().unwrap()
}

#[test]
fn a_clear_of_256_pages() {
    assert_audit(256, &[]);
}

#[test]
#[ignore = "slow"]
fn a_clear_of_512_pages() {
    assert_audit(512, &["--cpus=2", "--rekey-after=1s"]);
}

#[test]
fn a_clear_of_1024_pages() {
    assert_audit(1024, &[]);
}

#[test]
fn a_tpm_an_arena_file_and_memfd_paging() {
    let settings = [
        "--key-root=tpm",
        "--tpm=/not/used",
        "--warm-keys=8",
        "--arena-file=/not/used",
        "--paging=memfd",
    ];
    assert_eq!(pages(&assert_audit(512, &settings), "the arena file"), 0);
}

#[test]
#[ignore = "slow, and only Debian 12 has this kernel"]
fn linux_6_1() {
    assert_audit(512, &["--linux=6.1"]);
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
    assert_eq!(pages(&report, "a dump, é"), 3);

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
    ] {
        assert_refused(&mut audit(arguments), status, &[words]);
    }
}
