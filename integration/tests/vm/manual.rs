//! Completions, man pages and the example unit.

use std::fs;
use std::process::Command;

use integration::{built, cryptvmm, stdout_of};

use crate::assert_refused;

#[test]
fn bash_completes_commands_and_flags() {
    let complete = |line: &str| {
        let script = format!(
            "source <(\"$0\" completions bash); COMP_WORDS=({line}); COMP_CWORD=2
             _cryptvmm cryptvmm \"${{COMP_WORDS[2]}}\" \"${{COMP_WORDS[1]}}\"; echo \"${{COMPREPLY[@]}}\""
        );
        stdout_of(
            Command::new("bash")
                .args(["-c", &script])
                .arg(&built().binary),
        )
    };
    assert_eq!(complete("cryptvmm ctl shu"), "shutdown\n");
    assert_eq!(complete("cryptvmm run --pub"), "--publish --public-pages\n");
    for shell in ["zsh", "fish"] {
        assert!(stdout_of(&mut cryptvmm(&["completions", shell])).contains("clear-pages"));
    }
    assert_refused(&mut cryptvmm(&["completions", "csh"]), 2, &["bash"]);
}

#[test]
fn each_command_has_a_man_page() {
    let page = stdout_of(&mut cryptvmm(&["man"]));
    assert!(page.contains(".TH cryptvmm 1") && page.contains("cryptvmm\\-run(1)"));
    let folder = tempfile::tempdir().unwrap();
    stdout_of(cryptvmm(&["man", "--out=a/b"]).current_dir(&folder));
    for (page, words) in [("run", "\\-\\-publish"), ("ctl-shutdown", "\\-\\-timeout")] {
        let page = folder.path().join(format!("a/b/cryptvmm-{page}.1"));
        assert!(fs::read_to_string(page).unwrap().contains(words));
    }
}

#[test]
fn the_commands_of_the_example_unit_are_understood() {
    let unit = include_str!("../../../packaging/cryptvmm@.service");
    let folder = tempfile::tempdir().unwrap();
    // In an empty folder, each fails only for want of its first file.
    for (key, missing) in [("ExecStart=", "bzImage"), ("ExecStop=", "nothing answers")] {
        let line = unit.lines().find(|line| line.starts_with(key)).unwrap();
        let words = line.split(' ').skip(1).filter(|word| *word != "$OPTIONS");
        let mut command = cryptvmm(&words.collect::<Vec<_>>());
        assert_refused(command.current_dir(&folder), 1, &[missing]);
    }
}
