//! Can this host run VMs, how safe is it, and what would fix it? It is only read, and not changed.
#![forbid(unsafe_code)]

mod fixes;
mod readiness;
mod root;
mod safety;
mod self_test;

use serde::Serialize;

pub use fixes::quick_fix;
pub use root::root_for_a_trial;
pub use safety::is_in_a_vm;
pub use self_test::{Finding, LinuxGuest, self_test};

/// The name could not go into a script and a systemd unit as it is.
#[derive(Debug, thiserror::Error)]
#[error("--tap takes 1 to 15 letters, digits, '-', '_' or '.'")]
pub struct BadTapName;

/// How one check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// All is well.
    Ok,
    /// Something is slower, less safe or not to be had.
    Warn,
    /// No VM will start.
    Fail,
}

impl Verdict {
    fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warn => "WARN",
            Self::Fail => "FAIL",
        }
    }
}

/// One finding.
#[derive(Clone, Debug, Serialize)]
pub struct Check {
    /// What was checked.
    pub name: &'static str,
    /// How it came out.
    pub status: Verdict,
    /// What was found, for people.
    pub detail: String,
    /// Shell commands for root, whose effect survives a reboot.
    pub fix: Option<String>,
}

impl Check {
    fn new(name: &'static str, status: Verdict, detail: impl ToString) -> Self {
        Self {
            name,
            status,
            detail: detail.to_string(),
            fix: None,
        }
    }

    fn fixed_by(mut self, fix: String) -> Self {
        self.fix = Some(fix);
        self
    }
}

/// All findings, for the calling user.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Whether a VM would start.
    pub can_run: bool,
    /// What a VM needs.
    pub readiness: Vec<Check>,
    /// Where the host could leave plaintext.
    pub safety: Vec<Check>,
}

impl Report {
    /// Checks the host for VMs with `memory` bytes of RAM on the tap of that name.
    pub fn of(tap: &str, memory: usize) -> Result<Self, BadTapName> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if !(1..16).contains(&tap.len()) || !tap.chars().all(is_plain) {
            return Err(BadTapName);
        }
        let readiness = readiness::checks(tap, memory);
        Ok(Self {
            can_run: readiness.iter().all(|check| check.status != Verdict::Fail),
            readiness,
            safety: safety::checks(),
        })
    }

    /// Every fix as one script for root, if there is any.
    pub fn script(&self) -> Option<String> {
        let checks = self.readiness.iter().chain(&self.safety);
        let steps = checks
            .filter_map(|check| Some(format!("\n\n# {}\n{}", check.name, check.fix.as_ref()?)));
        let steps: String = steps.collect();
        (!steps.is_empty()).then(|| format!("set -e{steps}"))
    }

    /// As `cryptvmm doctor` prints it.
    pub fn text(&self) -> String {
        let rows = |checks: &[Check]| -> String {
            let row = |check: &Check| {
                let status = check.status.word();
                let detail = check.detail.replace('\n', &format!("\n{:23}", ""));
                format!("  {status:<5}{:<15} {detail}\n", check.name)
            };
            checks.iter().map(row).collect()
        };
        let answer = if self.can_run {
            "Yes."
        } else {
            "No, but `cryptvmm demo` and `cryptvmm lab` work without that."
        };
        let fixes = self.script().map_or_else(
            || "There is nothing that a script could fix.".into(),
            |script| {
                format!(
                    "These fixes survive a reboot. Read them, apply them with\n\
                     `cryptvmm doctor --fixes | sudo sh`, and log in again.\n\n{script}"
                )
            },
        );
        let (user, readiness, safety) = (fixes::user(), rows(&self.readiness), rows(&self.safety));
        format!(
            "Can {user} run a VM on this host? {answer}\n{readiness}\nHow safe is this host?\n{safety}\n{fixes}"
        )
    }
}

/// A small file of the kernel's, trimmed; empty if there is none.
fn read(path: impl AsRef<std::path::Path>) -> String {
    std::fs::read_to_string(path)
        .unwrap_or_default()
        .trim()
        .into()
}
