//! Builds what tests need, and carries a test into the lab.

use std::env::{current_exe, var, var_os};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use images::{Image, Linux};
use lab::Lab;
use memory_backend::host::KEY_ROOT_VARIABLE;

use crate::stdout_of;

const ROLE: &str = "CRYPTVMM_TEST_ROLE";
const BINARY: &str = "CRYPTVMM_TEST_BINARY";
const GUEST: &str = "CRYPTVMM_TEST_GUEST";
/// As `cryptvmm lab --linux`, for every test that does not choose its own kernel.
const LINUX: &str = "CRYPTVMM_TEST_LINUX";

/// The things under test.
pub struct Built {
    /// The release binary, built as users build it: without test hooks.
    pub binary: PathBuf,
    /// The demo guest.
    pub guest: Image,
}

impl Built {
    /// The variables that give a relaunched program its `role`, and spare it the building.
    pub fn environment(&self, role: &str) -> Vec<(OsString, OsString)> {
        vec![
            (ROLE.into(), role.into()),
            (BINARY.into(), self.binary.clone().into()),
            (GUEST.into(), self.guest.folder().into()),
            ("PATH".into(), "/usr/sbin:/usr/bin:/sbin:/bin".into()),
        ]
    }
}

/// Builds on first use, so that no test meets a stale binary.
pub fn built() -> &'static Built {
    static BUILT: OnceLock<Built> = OnceLock::new();
    BUILT.get_or_init(|| {
        // Shows the progress of downloads, and any retry of a lab that died.
        let _ = tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .try_init();
        Built {
            binary: var_os(BINARY).map_or_else(build_binary, PathBuf::from),
            guest: var_os(GUEST).map_or_else(
                || images::demo_guest(false).expect("the demo guest"),
                Image::in_folder,
            ),
        }
    })
}

fn build_binary() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    // What cargo tells the running test would make the build scripts look changed.
    for (name, _) in std::env::vars()
        .filter(|(n, _)| n.starts_with("CARGO_PKG") || n.starts_with("CARGO_MANIFEST"))
    {
        cargo.env_remove(name);
    }
    cargo.args([
        "build",
        "--release",
        "--package=cryptvmm",
        "--message-format=json",
    ]);
    let executable = |line: &str| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    stdout_of(&mut cargo)
        .lines()
        .find_map(executable)
        .expect("cargo names the binary")
}

/// The binary, with `arguments`. A lab that it starts does not get the root that cargo has chosen.
pub fn cryptvmm(arguments: &[&str]) -> Command {
    let mut command = Command::new(&built().binary);
    command.args(arguments);
    if let ["audit" | "demo" | "lab", ..] = arguments {
        command.env_remove(KEY_ROOT_VARIABLE);
    }
    command
}

/// What this process was relaunched as, if it was.
pub fn role() -> Option<String> {
    var(ROLE).ok()
}

/// The command that runs the calling test alone.
pub fn this_test() -> Vec<OsString> {
    let name = std::thread::current()
        .name()
        .expect("a test's thread has its name")
        .to_owned();
    let arguments = [
        "--exact",
        &name,
        "--include-ignored",
        "--nocapture",
        "--test-threads=2",
    ];
    let program = current_exe().expect("own path").into_os_string();
    [program]
        .into_iter()
        .chain(arguments.map(OsString::from))
        .collect()
}

/// A lab that runs `command` as `role`, and starts again if the lab itself dies.
pub fn lab_for(command: Vec<OsString>, role: &str) -> Lab {
    let mut lab = Lab::new(command);
    lab.environment = built().environment(role);
    lab.retries = 2;
    lab
}

/// Runs the calling test in a lab, as `role`, in an empty folder. It must pass there.
pub fn run_in_lab(role: &str, configure: impl FnOnce(&mut Lab)) {
    relaunch(role, configure, |lab, stdout, stderr| {
        lab.run(stdout, stderr)
    });
}

/// The same, and `observer` gets the label of each image, the lab's RAM and the test's folder.
pub fn observe_in_lab(
    configure: impl FnOnce(&mut Lab),
    mut observer: impl FnMut(&str, &Path, &Path),
) {
    relaunch("observed", configure, |lab, stdout, stderr| {
        lab.run_observed(stdout, stderr, &mut |label, ram| {
            observer(label, ram, &lab.folder)
        })
    });
}

fn relaunch(
    role: &str,
    configure: impl FnOnce(&mut Lab),
    run: impl FnOnce(&Lab, &mut Vec<u8>, &mut Vec<u8>) -> Result<u8, lab::Error>,
) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let mut lab = lab_for(this_test(), role);
    lab.folder = folder.path().into();
    // The key module needs headers from apt, so a test that asks for it keeps its kernel.
    let other_linux = var_os(LINUX).as_deref().map(Linux::from);
    lab.key_module = other_linux.is_none();
    configure(&mut lab);
    let keeps_its_kernel = lab.linux != Linux::Newest || lab.key_module;
    if other_linux.is_some() && !lab.key_module {
        lab.environment
            .push((KEY_ROOT_VARIABLE.into(), "memory".into()));
    }
    if let Some(linux) = other_linux.filter(|_| !keeps_its_kernel) {
        lab.linux = linux;
    }
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let status = run(&lab, &mut stdout, &mut stderr);
    let [stdout, stderr] = [&stdout, &stderr].map(|bytes| String::from_utf8_lossy(bytes));
    println!("{stdout}{stderr}");
    assert!(matches!(status, Ok(0)), "in the lab: {status:?}");
    assert!(
        stdout.contains("1 passed"),
        "the test did not run in the lab"
    );
}

/// Runs `body` in the lab.
pub fn in_lab(body: impl FnOnce()) {
    match role() {
        Some(_) => body(),
        None => run_in_lab("lab", |_| {}),
    }
}
