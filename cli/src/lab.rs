//! `cryptvmm lab`

use std::ffi::OsString;
use std::io::{stderr, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use lab::Lab;

use crate::Usage;

#[derive(clap::Args)]
pub struct Args {
    /// What the lab's clock follows
    #[arg(long, value_enum, default_value = "wall")]
    clock: Clock,
    /// The lab's kernel
    #[arg(long, value_enum, value_name = "VERSION", default_value = "newest")]
    linux: Linux,
    /// Give the lab a TPM, simulated outside it by swtpm
    #[arg(long)]
    tpm: bool,
    /// Build the kernel module of the CPU root, and load it inside the lab
    #[arg(long)]
    key_module: bool,
    /// The lab's CPUs, which take turns
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=16))]
    cpus: u8,
    /// Write the lab's whole physical RAM to this file when the command has ended
    #[arg(long, value_name = "FILE")]
    dump_ram: Option<PathBuf>,
    /// The lab's RAM
    #[arg(long, value_name = "SIZE", default_value = "1536M", value_parser = vmm::parse_size)]
    memory: usize,
    /// Give up on the command after this much real time
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    timeout: u64,
    /// Run the command again, up to this often, if the lab itself dies under it
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u8,
    /// The command. It runs as root, and can write to the current folder
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Clock {
    /// Real time
    Wall,
    /// A nanosecond for each instruction, whatever the machine's load: use it for timing
    Instructions,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Linux {
    /// Debian's newest
    Newest,
    /// Debian 12's own, which has no UFFDIO_MOVE
    #[value(name = "6.1")]
    Old,
}

impl From<Linux> for lab::Kernel {
    fn from(linux: Linux) -> Self {
        match linux {
            Linux::Newest => Self::Newest,
            Linux::Old => Self::Linux6_1,
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut lab = Lab::new(args.command);
    lab.inherit_stdin = true;
    lab.clock = match args.clock {
        Clock::Wall => lab::Clock::Wall,
        Clock::Instructions => lab::Clock::Instructions,
    };
    (lab.kernel, lab.tpm) = (args.linux.into(), args.tpm);
    (lab.key_module, lab.cpus) = (args.key_module, args.cpus);
    lab.dump_ram = args.dump_ram;
    lab.memory_mib = (args.memory >> 20) as u64;
    lab.timeout = Duration::from_secs(args.timeout);
    lab.retries = args.retries.into();
    match lab.run(&mut stdout(), &mut stderr()) {
        Err(lab::Error::Usage(message)) => Err(Usage(message.into()).into()),
        result => Ok(result?.into()),
    }
}
