//! `cryptvmm doctor`

use std::process::ExitCode;

use anyhow::Result;
use doctor::Report;

use crate::Usage;
use crate::messages::print;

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

pub fn run(args: &Args) -> Result<ExitCode> {
    let report = Report::of(&args.tap, args.memory).map_err(|error| Usage(error.to_string()))?;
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
