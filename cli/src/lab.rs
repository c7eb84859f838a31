//! `cryptvmm lab`

use std::ffi::OsString;
use std::io::{stderr, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use images::Linux;
use lab::Lab;

use crate::Usage;

#[derive(clap::Args)]
pub struct Args {
    /// What the lab's clock follows
    #[arg(long, value_enum, default_value = "wall")]
    clock: Clock,
    #[command(flatten)]
    host: Host,
    /// Load this module of the lab's kernel too; repeat for more
    #[arg(long = "module", value_name = "NAME")]
    modules: Vec<String>,
    /// Give the lab a TPM, simulated outside it by swtpm
    #[arg(long)]
    tpm: bool,
    /// Do not load the kernel module of the CPU root inside the lab
    #[arg(long)]
    no_key_module: bool,
    /// Load it even if --linux is a path. Otherwise it is loaded anyway
    #[arg(long, overrides_with = "no_key_module")]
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

// What all commands that start a lab take.
#[derive(clap::Args)]
pub struct Host {
    /// Whose virtualisation the lab emulates [default: amd]
    #[arg(long, value_enum)]
    cpu: Option<Cpu>,
    /// The lab's kernel: newest (Debian's), a version such as 6.1, a package, a .deb, or a folder with
    /// packages or with a kernel and its modules [default: newest]
    #[arg(long, value_name = "KERNEL")]
    linux: Option<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Cpu {
    /// SVM, in QEMU
    Amd,
    /// VT-x, in Bochs, which is many times slower
    Intel,
}

impl Host {
    pub fn is_chosen(&self) -> bool {
        self.cpu.is_some() || self.linux.is_some()
    }

    pub fn linux(&self) -> Linux {
        self.linux.as_deref().map_or(Linux::Newest, Linux::from)
    }

    pub fn apply_to(&self, lab: &mut Lab) {
        lab.linux = self.linux();
        // The module is built against headers from apt.
        lab.key_module = !matches!(lab.linux, Linux::Path(_));
        lab.cpu = match self.cpu {
            Some(Cpu::Intel) => lab::Cpu::Intel,
            Some(Cpu::Amd) | None => lab::Cpu::Amd,
        };
    }
}

pub fn explain(error: lab::Error) -> anyhow::Error {
    match error {
        lab::Error::Usage(message) => Usage(message.into()).into(),
        lab::Error::Image(images::Error::SeveralKernels) => Usage(error.to_string()).into(),
        error => error.into(),
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut lab = Lab::new(args.command);
    lab.inherit_stdin = true;
    lab.clock = match args.clock {
        Clock::Wall => lab::Clock::Wall,
        Clock::Instructions => lab::Clock::Instructions,
    };
    args.host.apply_to(&mut lab);
    (lab.modules, lab.tpm) = (args.modules, args.tpm);
    lab.key_module = (lab.key_module || args.key_module) && !args.no_key_module;
    lab.cpus = args.cpus;
    lab.dump_ram = args.dump_ram;
    lab.memory_mib = (args.memory >> 20) as u64;
    lab.timeout = Duration::from_secs(args.timeout);
    lab.retries = args.retries.into();
    let status = lab.run(&mut stdout(), &mut stderr());
    Ok(status.map_err(explain)?.into())
}
