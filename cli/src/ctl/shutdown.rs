//! `cryptvmm ctl shutdown`

use std::time::Duration;

use anyhow::{Result, bail};
use control::Client;

use crate::settings::duration;

#[derive(clap::Args)]
pub struct Args {
    /// Give up waiting after this long, and leave the guest running
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "90s")]
    timeout: Duration,
}

pub fn run(args: &Args, client: &Client) -> Result<()> {
    if !client.shut_down(args.timeout)? {
        bail!(
            "the guest is still running after {}. It needs an init that acts on Ctrl-Alt-Del. \
             Give it a longer --timeout, or cut its power with `ctl wipe`.",
            humantime::format_duration(args.timeout)
        );
    }
    Ok(())
}
