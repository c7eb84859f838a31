//! `cryptvmm doctor`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use doctor::{LinuxGuest, Report};

use crate::messages::print;
use crate::{Usage, forbid_core_dumps};

#[derive(clap::Args)]
pub struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Print only the command that fixes them, for `| sudo sh`
    #[arg(long, conflicts_with = "json")]
    fixes: bool,
    /// The tap that VMs will use
    #[arg(long, value_name = "NAME", default_value = "tap0")]
    tap: String,
    /// The RAM that VMs will have
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = vmm::parse_size)]
    memory: usize,
    /// Run real guests for a few minutes, and print a report that holds nothing private
    #[arg(long, conflicts_with_all = ["fixes", "tap", "memory"])]
    self_test: bool,
    /// Use the Linux guest that `cryptvmm image` wrote to this folder
    #[arg(long, value_name = "DIR", requires = "self_test")]
    image: Option<PathBuf>,
    /// Leave the Linux guest out
    #[arg(long, requires = "self_test", conflicts_with = "image")]
    quick: bool,
}

fn self_test(args: &Args) -> Result<ExitCode> {
    forbid_core_dumps()?;
    let linux = match &args.image {
        Some(folder) => LinuxGuest::Given(images::Image::in_folder(std::path::absolute(folder)?)),
        None if args.quick => LinuxGuest::Without,
        None => LinuxGuest::Demo,
    };
    let (mut findings, mut printed) = (Vec::new(), Ok(()));
    let has_passed = doctor::self_test(linux, |finding| match args.json {
        true => findings.push(finding),
        false if printed.is_ok() => printed = print(finding),
        false => {}
    });
    printed?;
    print(match (args.json, has_passed) {
        (true, _) => format!(
            "{:#}",
            serde_json::json!({"passed": has_passed, "findings": findings})
        ),
        (false, true) => "The self-test has passed.".into(),
        (false, false) => "The self-test has FAILED.".into(),
    })?;
    Ok(u8::from(!has_passed).into())
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.self_test {
        return self_test(args);
    }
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
