//! A command to run in the lab, and the settings of the lab that runs it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use images::Linux;

/// What the lab's clock follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Clock {
    /// Real time.
    #[default]
    Wall,
    /// One nanosecond for each instruction, whatever the load outside: the clock for timing.
    Instructions,
}

/// Whose virtualisation the lab emulates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cpu {
    /// SVM, in QEMU.
    #[default]
    Amd,
    /// VT-x, in Bochs. It is many times slower, and has no TPM, no monitor and no real time.
    Intel,
}

/// The TCP ports that join the AMD lab to this machine's loopback. Nothing else gets in or out.
#[derive(Clone, Debug)]
pub struct Ports {
    /// The lab reaches these at [`Self::OUTSIDE`].
    pub outward: Vec<u16>,
    /// These lead to the same ports at [`Self::INSIDE`], once the command has given that to `eth0`.
    pub inward: Vec<u16>,
}

impl Ports {
    #[allow(missing_docs)]
    pub const INSIDE: &str = "10.0.2.15";
    #[allow(missing_docs)]
    pub const OUTSIDE: &str = "10.0.2.100";
}

/// A command, run as root in a fresh emulated KVM host.
#[derive(Clone, Debug)]
pub struct Lab {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Its environment: by default, this process's.
    pub environment: Vec<(OsString, OsString)>,
    /// Where it starts, and the one folder in which its writes last.
    pub folder: PathBuf,
    /// Whether it reads this process's standard input, and not an empty one.
    pub inherit_stdin: bool,
    /// What the clock follows.
    pub clock: Clock,
    /// The lab's kernel.
    pub linux: Linux,
    /// More of its modules to load, such as `dm_crypt`.
    pub modules: Vec<String>,
    /// The kind of its CPUs.
    pub cpu: Cpu,
    /// Whether the lab has a TPM, as `/dev/tpmrm0`. It is simulated outside, so its seeds are not in
    /// the lab's RAM.
    pub tpm: bool,
    /// Whether the lab loads the kernel module of the CPU root.
    pub key_module: bool,
    /// The lab's CPUs. They take turns on one thread.
    pub cpus: u8,
    /// Whether the AMD lab's RAM is two NUMA nodes, between which a cpuset can move a process.
    pub has_two_nodes: bool,
    /// Where QEMU's monitor listens, for [`debug_registers`](crate::debug_registers).
    pub monitor: Option<PathBuf>,
    /// Its network, if it has one. That needs the module `virtio_net`.
    pub ports: Option<Ports>,
    /// The lab's RAM.
    pub memory_mib: u64,
    /// Where to put an image of the lab's whole physical RAM once the command has ended.
    pub dump_ram: Option<PathBuf>,
    /// How long the command may take, in real time.
    pub timeout: Duration,
    /// How often to start the command again if the lab itself dies under it.
    pub retries: u32,
}

impl Lab {
    /// The defaults for `command`, in the current folder.
    pub fn new(command: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self {
            command: command.into_iter().map(Into::into).collect(),
            environment: std::env::vars_os().collect(),
            folder: ".".into(),
            inherit_stdin: false,
            clock: Clock::Wall,
            linux: Linux::Newest,
            modules: Vec::new(),
            cpu: Cpu::Amd,
            tpm: false,
            key_module: true,
            cpus: 1,
            has_two_nodes: false,
            monitor: None,
            ports: None,
            memory_mib: 1536,
            dump_ram: None,
            timeout: Duration::from_secs(3600),
            retries: 0,
        }
    }
}
