//! `cryptvmm oci`, also under the name `cryptvmm-oci`. Its command line is runc's.

mod output;

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use container::{Changes, Handover, Log, LogFormat, Runtime};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::messages::print;
use output::Format;

#[derive(clap::Args)]
#[command(version = version(), disable_version_flag = true, arg_required_else_help = true)]
pub struct Args {
    /// The folder for the containers' state
    #[arg(long, value_name = "DIR", default_value = Runtime::USUAL_ROOT)]
    root: PathBuf,
    /// The operator's file [default: /etc/cryptvmm/oci.json, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Also write messages to this file
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The form of that file's lines
    #[arg(long, value_name = "FORMAT", value_parser = ["text", "json"], default_value = "text")]
    log_format: String,
    /// Print the version
    #[arg(long, short = 'v', short_alias = 'V', action = clap::ArgAction::Version)]
    version: (),
    // Engines pass these, and they change nothing in a VM.
    #[arg(long, hide = true)]
    debug: bool,
    #[arg(long, hide = true)]
    systemd_cgroup: bool,
    #[arg(long, hide = true)]
    rootless: Option<String>,
    #[arg(long, hide = true)]
    criu: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Check a bundle, and make a container of it that waits for start
    Create {
        /// The folder with config.json
        #[arg(long, short, value_name = "DIR", default_value = ".")]
        bundle: PathBuf,
        #[command(flatten)]
        handover: HandoverArgs,
        #[arg(long, hide = true)]
        no_pivot: bool,
        #[arg(long, hide = true)]
        no_new_keyring: bool,
        id: String,
    },
    /// Boot a container's VM, and run its command
    Start { id: String },
    /// Print a container's state
    State { id: String },
    /// Send a signal to a container
    Kill {
        /// Send it to every process, and not only to the first
        #[arg(long, short)]
        all: bool,
        id: String,
        #[arg(default_value = "TERM", value_parser = container::parse_signal)]
        signal: i32,
    },
    /// Remove a container, once its VM has been wiped
    Delete {
        /// Kill it if it is running
        #[arg(long, short)]
        force: bool,
        id: String,
    },
    /// Run another process in a container
    Exec(ExecArgs),
    /// Pause a container's VM
    Pause { id: String },
    /// Resume a container's VM
    Resume { id: String },
    /// List the containers
    List {
        #[arg(long, short, value_enum, default_value_t)]
        format: Format,
        /// Print only their ids
        #[arg(long, short)]
        quiet: bool,
    },
    /// List a container's processes: those in the guest as a table, or the host's pid as JSON
    Ps {
        #[arg(long, short, value_enum, default_value_t)]
        format: Format,
        id: String,
    },
    /// Print what a container uses in its guest, as JSON
    Events {
        /// Print it once
        #[arg(long)]
        stats: bool,
        /// Or this often
        #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = crate::settings::duration)]
        interval: Duration,
        id: String,
    },
    /// Print what this runtime can do, as JSON
    Features,
    /// Build the containers' guest from Debian's packages, and print its folder
    Guest {
        /// Build again from the newest packages, even if the cache has one
        #[arg(long)]
        refresh: bool,
    },
    #[command(hide = true, disable_help_flag = true)]
    Shim {
        #[arg(allow_hyphen_values = true)]
        words: Vec<OsString>,
    },
    #[command(hide = true, aliases = ["checkpoint", "restore"])]
    Update {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        rest: Vec<OsString>,
    },
}

#[derive(clap::Args)]
struct HandoverArgs {
    /// Write the pid of the process that stands for it to this file
    #[arg(long, value_name = "FILE")]
    pid_file: Option<PathBuf>,
    /// Send the master of its terminal to this Unix socket
    #[arg(long, value_name = "PATH")]
    console_socket: Option<PathBuf>,
    #[arg(long, hide = true, value_parser = no_descriptors)]
    preserve_fds: Option<u32>,
}

#[derive(clap::Args)]
struct ExecArgs {
    /// A file with the process, as in config.json
    #[arg(long, short, value_name = "FILE")]
    process: Option<PathBuf>,
    /// Return once it runs
    #[arg(long, short)]
    detach: bool,
    /// Give it a terminal
    #[arg(long, short)]
    tty: bool,
    /// Its working directory
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// One more variable; repeat for more
    #[arg(long, short, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Its user and group, as numbers
    #[arg(long, short, value_name = "UID[:GID]", value_parser = user)]
    user: Option<(u32, Option<u32>)>,
    #[command(flatten)]
    handover: HandoverArgs,
    /// The container's id, and then the command unless --process has it
    #[arg(required = true, trailing_var_arg = true, value_name = "ID [COMMAND]")]
    words: Vec<String>,
}

fn version() -> &'static str {
    let (ours, spec) = (env!("CARGO_PKG_VERSION"), container::OCI_VERSION);
    format!("version {ours}\nspec: {spec}").leak()
}

fn no_descriptors(text: &str) -> Result<u32, &'static str> {
    (text == "0")
        .then_some(0)
        .ok_or("the host's descriptors cannot be passed to a VM")
}

fn user(text: &str) -> Result<(u32, Option<u32>), std::num::ParseIntError> {
    match text.split_once(':') {
        Some((uid, gid)) => Ok((uid.parse()?, Some(gid.parse()?))),
        None => Ok((text.parse()?, None)),
    }
}

impl From<HandoverArgs> for Handover {
    fn from(args: HandoverArgs) -> Self {
        let mut handover = Self::default();
        (handover.pid_file, handover.console_socket) = (args.pid_file, args.console_socket);
        handover
    }
}

/// This process's arguments, with `oci` put first if its name says so.
pub fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = env::args_os().collect();
    let name = arguments.first().and_then(|it| Path::new(it).file_name());
    let words = match name.and_then(|it| it.to_str()) {
        Some("cryptvmm-oci" | "runc") => &["cryptvmm", "oci"][..],
        Some("containerd-shim-cryptvmm-v2") => &["cryptvmm", "oci", "shim", "--"],
        _ => return arguments,
    };
    arguments.splice(..1, words.iter().map(Into::into));
    arguments
}

/// It has a log of its own, so it also reports its own errors.
pub fn main(args: Args) -> ExitCode {
    let format = if args.log_format == "json" {
        LogFormat::Json
    } else {
        LogFormat::Text
    };
    let (log, opened) = match args.log.map(|path| Log::to(&path, format)).transpose() {
        Ok(log) => (log.unwrap_or_default(), Ok(())),
        Err(error) => (Log::default(), Err(error.into())),
    };
    tracing_subscriber::registry().with(log).init();
    let mut runtime = Runtime::new(args.root);
    runtime.config = args.config;
    opened
        .and_then(|()| run(&runtime, args.action))
        .unwrap_or_else(|error| {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        })
}

fn run(runtime: &Runtime, action: Action) -> Result<ExitCode> {
    match action {
        Action::Create {
            bundle,
            handover,
            id,
            ..
        } => runtime.create(&id, &bundle, &handover.into())?,
        Action::Start { id } => runtime.start(&id)?,
        Action::State { id } => print(serde_json::to_string_pretty(&runtime.state(&id)?)?)?,
        Action::Kill { all, id, signal } => runtime.kill(&id, signal, all)?,
        Action::Delete { force, id } => runtime.delete(&id, force)?,
        Action::Exec(args) => return exec(runtime, args),
        Action::Pause { id } => runtime.pause(&id)?,
        Action::Resume { id } => runtime.resume(&id)?,
        Action::List { format, quiet } => output::list(&runtime.list()?, format, quiet)?,
        Action::Ps { format, id } => output::processes(runtime, &id, format)?,
        Action::Events {
            stats,
            interval,
            id,
        } => output::usage(runtime, &id, (!stats).then_some(interval))?,
        Action::Shim { words } => return Ok(container::shim::run(&words)?.into()),
        Action::Features => print(serde_json::to_string_pretty(&container::features())?)?,
        Action::Guest { refresh } => {
            print(images::guest_for_the_engines(refresh)?.folder().display())?
        }
        Action::Update { .. } => anyhow::bail!(
            "update, checkpoint and restore are not available: a container's VM keeps the \
             size that it starts with. `cryptvmm ctl --container NAME` shows and resizes its Clear."
        ),
    }
    Ok(ExitCode::SUCCESS)
}

fn exec(runtime: &Runtime, mut args: ExecArgs) -> Result<ExitCode> {
    let (id, mut changes) = (args.words.remove(0), Changes::default());
    if args.words.first().is_some_and(|word| word == "--") {
        args.words.remove(0);
    }
    (changes.file, changes.args, changes.env) = (args.process, args.words, args.env);
    (changes.cwd, changes.user, changes.terminal) = (args.cwd, args.user, args.tty);
    Ok(runtime
        .exec(&id, &changes, &args.handover.into(), args.detach)?
        .into())
}
