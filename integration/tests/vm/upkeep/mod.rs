//! A disk's years: it grows, its keys change, and it is exported and backed up.

mod commands;
mod keys;
mod kills;
mod running;
mod sealed;
mod with_cryptsetup;

use std::fs;
use std::os::unix::fs::symlink;
use std::process::{Command, Output};

use integration::{built, stdout_of};
use tempfile::TempDir;

/// Has the identities `a`, `b` and `c`, their recipients in `$A`, `$B` and `$C`, the image `raw`, and
/// on its PATH `cryptvmm` and a plugin. That has the identity `toy`, and the recipient `$TOY`.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self::at(tempfile::tempdir().unwrap())
    }

    fn at(folder: TempDir) -> Self {
        let desk = Self(folder);
        symlink(&built().binary, desk.0.path().join("cryptvmm")).unwrap();
        fs::write(
            desk.0.path().join("age-plugin-toy"),
            include_str!("age-plugin-toy.sh"),
        )
        .unwrap();
        desk.sh(r#"chmod +x age-plugin-toy; echo AGE-PLUGIN-TOY-1PPPPPPPP55N6VY >toy; echo TOY=age1toy1ppppppppkuhpz8 >names
            for it in a b c; do age-keygen -o $it; echo $(echo $it | tr a-c A-C)=$(age-keygen -y $it) >>names; done
            { seq 400000; head -c 1M /dev/zero; seq 200000; } >raw; truncate -s 5M raw"#);
        desk
    }

    fn command(&self, script: &str) -> Command {
        let mut shell = Command::new("bash");
        let start = "PATH=$PWD:$PATH:/usr/sbin; [ ! -e names ] || . ./names";
        shell
            .args(["-eo", "pipefail", "-c", &format!("{start}\n{script}")])
            .current_dir(&self.0);
        shell
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        stdout_of(&mut self.command(script))
    }

    fn outcome(&self, script: &str) -> (bool, String) {
        let Output { status, stderr, .. } = self.command(script).output().unwrap();
        (status.success(), String::from_utf8_lossy(&stderr).into())
    }

    #[track_caller]
    fn refuses(&self, script: &str, words: &str) {
        let (is_done, said) = self.outcome(script);
        assert!(!is_done && said.contains(words), "{script}: {said}");
    }

    /// Whether `disk` opens with these `flags`. It must then start with `raw`.
    #[track_caller]
    fn opens(&self, flags: &str) -> bool {
        let (is_open, _) = self.outcome(&format!(
            "rm -f seen; cryptvmm disk export disk --out seen {flags}"
        ));
        is_open
            .then(|| self.sh("cmp -n $(wc -c <raw) raw seen; rm seen"))
            .is_some()
    }

    /// Those of `a`, `b` and `c` that do.
    #[track_caller]
    fn openers(&self) -> String {
        "abc"
            .chars()
            .filter(|it| self.opens(&format!("--identity {it}")))
            .collect()
    }
}
