//! `cryptvmm doctor --self-test`

use std::process::Command;

use integration::{built, cryptvmm, in_lab, stdout_of};

const STEPS: [&str; 7] = [
    "boot",
    "evictions",
    "resizes",
    "lock",
    "snapshot",
    "bound",
    "cost",
];

/// Every step must pass for each of `subjects`. Returns the report.
pub fn passes(subjects: &[&str], arguments: &[&str]) -> String {
    let folder = std::path::absolute("private-name").unwrap();
    std::fs::create_dir_all(&folder).unwrap();
    let mut command = cryptvmm(&["doctor", "--self-test"]);
    let report = stdout_of(command.args(arguments).env("TMPDIR", &folder));
    println!("{report}");
    for (subject, step) in subjects.iter().flat_map(|it| STEPS.map(|step| (it, step))) {
        assert!(report.contains(&format!("\nok   {subject:<8}{step} ")));
    }
    assert!(report.ends_with("The self-test has passed.\n") && !report.contains("private-name"));
    assert_eq!(folder.read_dir().unwrap().count(), 0);
    report
}

pub fn passes_with_linux() -> String {
    let image = built().guest.folder().to_str().unwrap();
    passes(&["small", "linux"], &["--image", image])
}

#[test]
#[ignore = "test-lab"]
fn the_small_guest_passes_and_a_failure_names_no_folder() {
    in_lab(|| {
        assert!(passes(&["small"], &["--quick"]).contains("kvm_amd.npt="));
        let mut command = cryptvmm(&["doctor", "--self-test", "--json", "--image=/private-name"]);
        let output = command.env("TMPDIR", "/no/private-name").output().unwrap();
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(output.status.code() == Some(1) && report["passed"] == false);
        let text = report.to_string();
        assert!(
            text.contains("No such file") && !text.contains("private-name"),
            "{text}"
        );
    });
}

#[test]
#[ignore = "test-full"]
fn linux_passes() {
    in_lab(|| drop(passes_with_linux()));
}

/// The flags are hidden, so that this holds on a machine with KVM too.
#[test]
#[ignore = "test-lab"]
fn with_no_hardware_it_says_so_and_never_touches_the_device() {
    let script = r#"echo 'flags : fpu hypervisor' >cpuinfo; mount --bind cpuinfo /proc/cpuinfo
        ! strace -f -e trace=%file -o calls "$0" doctor --self-test; cat calls"#;
    in_lab(|| {
        let mut shell = Command::new("unshare");
        let said = stdout_of(shell.args(["-m", "sh", "-ec", script]).arg(&built().binary));
        assert!(said.contains("no hardware virtualisation") && said.contains("No guest was run"));
        assert!(
            said.contains("\"/proc/cpuinfo\"") && !said.contains("/dev/kvm"),
            "{said}"
        );
    });
}
