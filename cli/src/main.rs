//! The `cryptvmm` command.

#[forbid(unsafe_code)]
mod advise;
#[forbid(unsafe_code)]
mod audit;
#[forbid(unsafe_code)]
mod ctl;
#[forbid(unsafe_code)]
mod demo;
#[forbid(unsafe_code)]
mod disk;
#[forbid(unsafe_code)]
mod doctor;
mod exec;
#[forbid(unsafe_code)]
mod files;
#[forbid(unsafe_code)]
mod firecracker;
#[forbid(unsafe_code)]
mod host;
#[forbid(unsafe_code)]
mod identity;
#[forbid(unsafe_code)]
mod image;
#[forbid(unsafe_code)]
mod key_module;
#[forbid(unsafe_code)]
mod lab;
#[forbid(unsafe_code)]
mod library;
#[forbid(unsafe_code)]
mod manual;
#[forbid(unsafe_code)]
mod messages;
#[forbid(unsafe_code)]
mod oci;
#[forbid(unsafe_code)]
mod progress;
#[forbid(unsafe_code)]
mod run;
#[forbid(unsafe_code)]
mod settings;
mod signer;
mod sys;

use std::alloc::System;
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use vmm::api::Log;
use zeroizing_alloc::ZeroAlloc;

/// Keys pass through the heap in age, and the guest's addresses do in the devices.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<System> = ZeroAlloc(System);

/// Runs virtual machines whose RAM stays encrypted, but for a small working set called Clear.
///
/// With no command it takes Firecracker's flags, and serves Firecracker's API.
#[derive(Parser)]
#[command(name = "cryptvmm", version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    firecracker: firecracker::Args,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make this host ready: the key module, its identity and keyring, and the containers' kernel
    Setup(host::setup::Args),
    /// List your VMs, containers, programs and signers, or as root all, and say what an image of RAM would give
    Status(host::status::Args),
    /// Print or serve Prometheus metrics for all of those
    Metrics(host::metrics::Args),
    /// Keep a Kubernetes node tainted while this host is locked
    #[command(hide = true)]
    TaintNode(host::taint::Args),
    /// Lock all of those, and as root the host. It needs no secret, and a VM then leaves no page and no key in RAM
    Lock(host::Patience),
    /// Undo a lock, or unlock the host after a boot; also from another machine
    Unlock(host::unlock::Args),
    /// Destroy the keys and Clear of all of those, and end them. Disks stay as they are
    Wipe(host::Patience),
    /// As root, put off the lock of `setup --lock-unless-pinged`
    Ping,
    #[command(hide = true)]
    Keyring,
    /// Boot a Linux guest on encrypted RAM
    Run(Box<run::Args>),
    /// Make an encrypted disk, grow or export one, or change its keys
    #[command(subcommand)]
    Disk(disk::Action),
    /// Run an ordinary program, QEMU for one, with its memory encrypted
    Exec(exec::Args),
    /// Run containers on encrypted RAM, as the runtime of podman or containerd
    Oci(oci::Args),
    /// Reach the encrypted files of a container or a volume, or encrypt a folder as a volume
    Files(files::Args),
    /// Install the C library with which a program encrypts only its secrets
    Library(library::Args),
    /// Look at a running VM, resize or seal its Clear, or pause, save, lock, wipe or shut it down
    Ctl(ctl::Args),
    /// Predict a running VM's faults at each size of Clear, and recommend one
    Advise(advise::Args),
    /// Image the RAM of a host that runs a guest with these settings, and count the plaintext
    Audit(Box<audit::Args>),
    /// Sign for TLS and SSH with private keys that are sealed between signatures
    #[command(subcommand)]
    Signer(signer::Action),
    /// Boot the demo guest, fetch a page from its nginx, shrink Clear and fetch again
    Demo(demo::Args),
    /// Check whether this host can run VMs and how safe it is
    Doctor(doctor::Args),
    /// Build the demo guest from Debian's packages
    Image(image::Args),
    /// Write out the source of the kernel module that keeps the root in the CPU
    KeyModule(key_module::Args),
    /// Run a command in an emulated host that has KVM
    Lab(lab::Args),
    /// Print the completions for a shell
    Completions(manual::CompletionsArgs),
    /// Print the man page
    Man(manual::ManArgs),
}

fn main() -> ExitCode {
    let matches = messages::parse(firecracker::named(Cli::command()), &oci::arguments());
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let log = Log::default();
    if !matches!(cli.command, Some(Command::Oci(_))) {
        tracing_subscriber::registry().with(log.clone()).init();
    }
    let result = match cli.command {
        Some(command) => run(command),
        None => firecracker::run(cli.firecracker, log),
    };
    result.unwrap_or_else(|error| {
        messages::report(&error);
        let is_usage = error.is::<Usage>() || error.is::<vmm::settings::SettingError>();
        ExitCode::from(if is_usage { 2 } else { 1 })
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Setup(args) => host::setup::run(&args),
        Command::Status(args) => host::status::run(&args),
        Command::Metrics(args) => host::metrics::run(&args),
        Command::TaintNode(args) => host::taint::run(&args),
        Command::Lock(args) => host::lock(&args),
        Command::Unlock(args) => host::unlock::run(&args),
        Command::Wipe(args) => host::wipe(&args),
        Command::Ping => host::ping(),
        Command::Keyring => host::serve_keyring(),
        Command::Run(args) => run::run(*args),
        Command::Disk(action) => disk::run(action),
        Command::Exec(args) => exec::run(&args),
        Command::Oci(args) => Ok(oci::main(args)),
        Command::Files(args) => files::run(args),
        Command::Library(args) => library::run(&args),
        Command::Ctl(args) => ctl::run(&args),
        Command::Advise(args) => advise::run(&args),
        Command::Audit(args) => audit::run(&args),
        Command::Signer(action) => signer::run(&action),
        Command::Demo(args) => demo::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Image(args) => image::run(&args),
        Command::KeyModule(args) => key_module::run(&args),
        Command::Lab(args) => lab::run(args),
        Command::Completions(args) => manual::completions(&args, Cli::command()),
        Command::Man(args) => manual::man(&args, Cli::command()),
    }
}

/// For commands whose registers and stacks hold a guest's bytes or keys, if only for moments.
fn forbid_core_dumps() -> anyhow::Result<()> {
    setrlimit(Resource::RLIMIT_CORE, 0, 0)
        .and_then(|()| prctl::set_dumpable(false))
        .context("cannot turn off core dumps")
}

/// An error in the arguments themselves, which has its own exit status.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);
