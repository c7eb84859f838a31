//! `cryptvmm ctl shutdown`

use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use control::{Client, ClientError};

use crate::settings::duration;

#[derive(clap::Args)]
pub struct Args {
    /// Give up waiting after this long, and leave the guest running
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "90s")]
    timeout: Duration,
}

pub fn run(args: &Args, socket: &Path) -> Result<()> {
    // The server closes it only after the wipe. Polling could find a new VM at the same path.
    let mut witness = UnixStream::connect(socket).map_err(|cause| ClientError::Unreachable {
        path: socket.into(),
        cause,
    })?;
    witness.set_read_timeout(Some(args.timeout))?;
    Client::new(socket).send_ctrl_alt_del()?;
    match witness.read_to_end(&mut Vec::new()) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => bail!(
            "the guest is still running after {}. It needs an init that acts on Ctrl-Alt-Del. \
             Give it a longer --timeout, or cut its power with `ctl wipe`.",
            humantime::format_duration(args.timeout)
        ),
        Err(error) if error.kind() != ErrorKind::ConnectionReset => Err(error.into()),
        _ => Ok(()),
    }
}
