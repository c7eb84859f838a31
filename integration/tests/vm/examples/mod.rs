//! The manual's examples, run as they are written. A page's script sets the scene, calls
//! `example N` for the page's Nth block of shell, and checks what the page says will happen.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use integration::{built, cryptvmm, in_lab, role, run_in_lab, stdout_of, tiny};

/// The blocks that need more than a script can set up, each with the tests that do the same.
const ELSEWHERE: &[(&str, &[usize], &str)] = &[
    ("README", &[1, 2, 3], "host::package, install and audit"),
    ("audit", &[1], "audit"),
    ("containers", &[1, 2], "containers"),
    ("database", &[1, 2, 3, 4, 5, 6, 7, 8], "containers::guide"),
    ("debian", &[1], "debian"),
    ("devices", &[1, 2], "devices"),
    ("keys", &[2], "lock"),
    ("kubernetes", &[1], "containers::kubernetes"),
    ("lab", &[1], "lab_command"),
    ("laptop", &[1, 2, 3], "host"),
    ("mmds", &[2], "metadata"),
    ("programs", &[2], "exec::qemu"),
    ("server", &[1, 2, 3, 4, 5, 6], "host"),
    ("sizing", &[1], "sizing"),
];

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Each page's name, and its blocks of shell.
pub fn pages() -> Vec<(String, Vec<String>)> {
    let docs = fs::read_dir(in_project("docs")).unwrap();
    let docs = docs.map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|end| end == "md"));
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let blocks = text.split("```sh\n").skip(1);
        let blocks = blocks.map(|rest| rest.split("```").next().unwrap().to_owned());
        let name = path.file_stem().unwrap().to_str().unwrap();
        (name.to_owned(), blocks.collect())
    };
    pages.chain([in_project("README.md")]).map(read).collect()
}

fn script_for(page: &str) -> PathBuf {
    in_project(&format!("integration/tests/vm/examples/pages/{page}.sh"))
}

fn run(pages_to_run: &[&str]) {
    for (page, blocks) in pages() {
        if !pages_to_run.contains(&&*page) {
            continue;
        }
        let folder = tempfile::tempdir_in("/run").unwrap();
        let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
        for (number, block) in (1..).zip(&blocks) {
            write(&format!("block{number}"), block.as_bytes());
        }
        write("bzImage", &tiny::kernel());
        write("initrd", b"initrd");
        let mut bash = Command::new("bash");
        bash.arg(script_for("../scene")).arg(script_for(&page));
        bash.env("BINARY", &built().binary);
        stdout_of(bash.env("PROJECT", in_project("")).current_dir(&folder));
    }
}

#[test]
#[ignore = "test-lab"]
fn those_with_a_vm() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            lab.modules = ["dm_crypt", "ecb", "xts"].map(String::from).into();
        });
    }
    run(&[
        "api",
        "disks",
        "firecracker",
        "keys",
        "mmds",
        "snapshots",
        "usage",
    ]);
}

#[test]
#[ignore = "test-full"]
fn those_with_none() {
    in_lab(|| run(&["audit", "programs", "signer"]));
}

#[test]
fn each_is_run_by_a_script_or_has_its_tests_named() {
    let mut count = 0;
    for (page, blocks) in pages() {
        let script = fs::read_to_string(script_for(&page)).unwrap_or_default();
        let elsewhere = ELSEWHERE.iter().find(|(name, ..)| *name == page);
        for number in 1..=blocks.len() {
            let is_run = script.contains(&format!("example {number}"));
            let is_elsewhere = elsewhere.is_some_and(|(_, all, _)| all.contains(&number));
            assert!(is_run != is_elsewhere, "block {number} of {page}");
            count += 1;
        }
    }
    assert!(count > 25, "{count}");
}

#[test]
fn every_command_and_flag_in_them_exists() {
    let is_understood = |line: &str| {
        let end = |word: &&str| ["#", "|", "&", "--", "…"].contains(word);
        let words = line.split_whitespace().take_while(|word| !end(word));
        let (commands, flags): (Vec<_>, Vec<_>) = words.partition(|word| !word.starts_with("--"));
        // A word that names no command is an argument, which is left out.
        let help_for = |path: &[&str]| cryptvmm(&["help"]).args(path).output().unwrap();
        let (mut path, mut help) = (Vec::new(), cryptvmm(&["--help"]).output().unwrap().stdout);
        for word in commands {
            let found = help_for(&[&path[..], &[word]].concat());
            if found.status.success() {
                path.push(word);
                help.extend(found.stdout);
            }
        }
        let help = String::from_utf8(help).unwrap();
        let has = |flag: &&str| help.split([' ', ',', '\n', '[']).any(|word| word == *flag);
        (line.starts_with("--") || !path.is_empty()) && flags.iter().all(has)
    };
    assert!(!is_understood("run --kernal bzImage") && !is_understood("walk"));
    for (page, blocks) in pages() {
        for line in blocks.concat().replace("\\\n", "").lines() {
            let command = line.trim_start_matches("sudo ").strip_prefix("cryptvmm ");
            assert!(command.is_none_or(is_understood), "{page}: {line}");
        }
    }
}
