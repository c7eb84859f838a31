//! Can this host run VMs, how safe is it, and what would fix it? It is only read, and not changed.
#![forbid(unsafe_code)]

mod fixes;
mod readiness;
mod root;
mod safety;
mod self_test;

use serde::Serialize;
use setup::BadTapName;

pub use fixes::quick_fix;
pub use root::root_for_a_trial;
pub use safety::is_in_a_vm;
pub use self_test::{Finding, LinuxGuest, self_test};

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
    /// A shell command for root, whose effect survives a reboot.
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

    /// `cryptvmm setup` mends it. The report fills in the command.
    fn fixable(mut self) -> Self {
        self.fix = Some(String::new());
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
        setup::check_tap_name(tap)?;
        let (mut readiness, mut safety) = (readiness::checks(tap, memory), safety::checks());
        let fixes = readiness
            .iter_mut()
            .chain(&mut safety)
            .filter_map(|check| check.fix.as_mut());
        fixes.for_each(|fix| *fix = fixes::setup(tap));
        Ok(Self {
            can_run: readiness.iter().all(|check| check.status != Verdict::Fail),
            readiness,
            safety,
        })
    }

    /// The command for root that fixes all it can, if there is anything.
    pub fn script(&self) -> Option<String> {
        let mut checks = self.readiness.iter().chain(&self.safety);
        checks.find_map(|check| check.fix.clone())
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
        let checks = self.readiness.iter().chain(&self.safety);
        let fixable = Vec::from_iter(checks.filter(|it| it.fix.is_some()).map(|it| it.name));
        let fixes = match fixable.is_empty() {
            true if control::host::is_set_up() => {
                "There is nothing that `cryptvmm setup` could fix.".into()
            }
            true => "Run `sudo cryptvmm setup`, so that one command can lock everything.".into(),
            false => format!(
                "`sudo cryptvmm setup` fixes these, from your next login: {}.",
                fixable.join(", ")
            ),
        };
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
