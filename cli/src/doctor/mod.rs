//! `cryptvmm doctor`: reads the host and changes nothing.

mod cpu_root;
mod fixes;
mod readiness;
mod safety;

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use crate::Usage;
use crate::messages::print;
pub use fixes::quick_fix;

#[derive(clap::Args)]
pub struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Print only the script of fixes, for `| sudo sh`
    #[arg(long, conflicts_with = "json")]
    fixes: bool,
    /// The tap that VMs will use
    #[arg(long, value_name = "NAME", default_value = "tap0")]
    tap: String,
    /// The RAM that VMs will have
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = vmm::parse_size)]
    memory: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warn,
    /// No VM will start.
    Fail,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Verdict,
    detail: String,
    /// Shell commands for root, whose effect survives a reboot.
    fix: Option<String>,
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

#[derive(Serialize)]
struct Report {
    can_run: bool,
    readiness: Vec<Check>,
    safety: Vec<Check>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // The name goes into a script and a systemd unit.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if !(1..16).contains(&args.tap.len()) || !args.tap.chars().all(is_plain) {
        return Err(Usage("--tap takes 1 to 15 letters, digits, '-', '_' or '.'".into()).into());
    }
    let readiness = readiness::checks(&args.tap, args.memory);
    let report = Report {
        can_run: readiness.iter().all(|check| check.status != Verdict::Fail),
        readiness,
        safety: safety::checks(),
    };
    if args.fixes {
        print(
            report
                .script()
                .unwrap_or_else(|| "# Nothing to fix.".into()),
        )?;
        return Ok(ExitCode::SUCCESS);
    } else if args.json {
        print(serde_json::to_string_pretty(&report)?)?;
    } else {
        print(report.text())?;
    }
    Ok(if report.can_run {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

impl Report {
    fn script(&self) -> Option<String> {
        let checks = self.readiness.iter().chain(&self.safety);
        let steps = checks
            .filter_map(|check| Some(format!("\n\n# {}\n{}", check.name, check.fix.as_ref()?)));
        let steps: String = steps.collect();
        (!steps.is_empty()).then(|| format!("set -e{steps}"))
    }

    fn text(&self) -> String {
        let rows = |checks: &[Check]| -> String {
            let row = |check: &Check| {
                let status = match check.status {
                    Verdict::Ok => "ok",
                    Verdict::Warn => "WARN",
                    Verdict::Fail => "FAIL",
                };
                let detail = check.detail.replace('\n', &format!("\n{:21}", ""));
                format!("  {status:<5}{:<14}{detail}\n", check.name)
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
