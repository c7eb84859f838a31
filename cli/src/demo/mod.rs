//! `cryptvmm demo`: finds a place where KVM works, and runs the tour there.

mod network;
mod tour;

use std::env::current_exe;
use std::ffi::OsString;
use std::io::{stderr, stdout};
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use images::Image;
use lab::Lab;
use memory_backend::{Config, EncryptedMemory};

use crate::lab::{Host, explain};
use crate::messages::print;

#[derive(clap::Args)]
pub struct Args {
    /// Use the guest that `cryptvmm image` wrote to this folder
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    #[command(flatten)]
    host: Host,
    #[arg(long, hide = true)]
    stage: Option<Stage>,
}

/// The demo runs itself for the parts that change the process or need the lab.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Stage {
    Probe,
    Tour,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if let Some(Stage::Probe) = args.stage {
        return probe().map(|()| ExitCode::SUCCESS);
    }
    let image = match &args.image {
        Some(folder) => Image::in_folder(std::path::absolute(folder)?),
        None => images::demo_guest(false)?,
    };
    if args.host.is_chosen() {
        return in_the_lab(&image, &args.host, "--cpu or --linux asks for it");
    } else if args.stage.is_none() {
        let probe = Command::new(current_exe()?)
            .args(["demo", "--stage=probe"])
            .output()?;
        if !probe.status.success() {
            let said = String::from_utf8_lossy(&probe.stderr);
            let said = said.trim().trim_start_matches("error: ");
            let reason = format!("{said}. `cryptvmm doctor` says more");
            return in_the_lab(&image, &args.host, &reason);
        }
        print("Using this machine's hardware KVM.")?;
    }
    tour::run(&image).map(|()| ExitCode::SUCCESS)
}

/// Tries all that the tour needs from the host.
fn probe() -> Result<()> {
    vmm::kvm::check()?;
    network::isolate()?;
    network::check_tap_driver()?;
    let mut config = Config::new(tour::MEMORY);
    config.protection.key_root = doctor::root_for_a_trial()?.0;
    EncryptedMemory::new(config)?;
    Ok(())
}

fn in_the_lab(image: &Image, host: &Host, reason: &str) -> Result<ExitCode> {
    print(format_args!(
        "Using the lab, an emulated KVM host that is far slower than real hardware.\n\
         Why: {reason}.\n\
         Starting the lab..."
    ))?;
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let mut lab = Lab::new([current_exe()?]);
    lab.command
        .extend(["demo", "--stage=tour", "--image"].map(OsString::from));
    lab.command.push(image.folder().into());
    lab.environment.clear();
    lab.folder = folder.path().into();
    lab.retries = 2;
    host.apply_to(&mut lab);
    let status = lab.run(&mut stdout(), &mut stderr());
    Ok(status.map_err(explain)?.into())
}
