//! `cryptvmm` with no subcommand, which stands in for Firecracker.

mod launcher;

use std::io::{IsTerminal, stderr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use control::{BodyError, Server, Signals, Socket};
use memory_backend::scrubbed_deeply;
use nix::time::{ClockId, clock_gettime};
use vmm::api::{
    self, Api, Description, JsonError, Launcher as _, Level, Log, LoggerConfig, Startup,
};
use vmm::settings::Settings;

use crate::identity::{self, IdentityFile};
use crate::run::{obey, run_to_the_end};
use crate::{Usage, forbid_core_dumps, messages};
use launcher::Launcher;

const METRICS_PERIOD: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Serve the REST API on this Unix socket
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    api_sock: PathBuf,
    /// The VM's name in the API, the log and the metrics
    #[arg(long, default_value = api::DEFAULT_ID, value_parser = id)]
    id: String,
    /// Start the VM that this JSON file describes
    #[arg(long, value_name = "FILE")]
    config_file: Option<PathBuf>,
    /// Serve no API
    #[arg(long, requires = "config_file")]
    no_api: bool,
    /// Log to this file or FIFO, and not to stderr
    #[arg(long, value_name = "PATH")]
    log_path: Option<PathBuf>,
    /// Off, Error, Warning, Info, Debug or Trace [default: Info]
    #[arg(long, value_parser = |text: &str| Level::try_from(text.to_owned()))]
    level: Option<Level>,
    /// Log only from Rust modules whose path starts with this
    #[arg(long, value_name = "PATH")]
    module: Option<String>,
    /// Give each line of the log its level
    #[arg(long)]
    show_level: bool,
    /// Give each line of the log its source file and line
    #[arg(long)]
    show_log_origin: bool,
    /// Write a line of metrics to this file or FIFO each minute
    #[arg(long, value_name = "PATH")]
    metrics_path: Option<PathBuf>,
    /// The most bytes in a request's body
    #[arg(long, value_name = "N", default_value_t = api::DEFAULT_MAX_BODY)]
    http_api_max_payload_size: usize,
    /// Fill MMDS from this JSON file
    #[arg(long, value_name = "FILE")]
    metadata: Option<PathBuf>,
    /// The most bytes in MMDS [default: as in a request's body]
    #[arg(long, value_name = "N")]
    mmds_size_limit: Option<usize>,
    /// Log the time of the boot, when the guest says that it is ready
    #[arg(long)]
    boot_timer: bool,
    /// From the jailer, for the metrics: when it started, on the monotonic clock
    #[arg(long, value_name = "N")]
    start_time_us: Option<u64>,
    /// From the jailer: this process's CPU time at that point
    #[arg(long, value_name = "N")]
    start_time_cpu_us: Option<u64>,
    /// From the jailer: the CPU time of its parent
    #[arg(long, value_name = "N")]
    parent_cpu_time_us: Option<u64>,
    /// Print the version of the snapshot format
    #[arg(long)]
    snapshot_version: bool,
    /// Print the version of this snapshot's format
    #[arg(long, value_name = "FILE")]
    describe_snapshot: Option<PathBuf>,
    /// The age identity file that opens snapshots and encrypted disks; - is stdin [env: CRYPTVMM_IDENTITY]
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Read its passphrase from this file, and do not ask on the terminal
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    #[command(flatten)]
    lacking: Lacking,
    #[command(flatten)]
    settings: Settings,
}

/// Firecracker's flags for what we lack, so that they are refused by name.
#[derive(clap::Args)]
struct Lacking {
    #[arg(long, hide = true)]
    enable_pci: bool,
    #[arg(long, hide = true)]
    seccomp_filter: Option<PathBuf>,
}

impl Lacking {
    fn refuse(&self) -> Result<(), Usage> {
        let flags = [
            (self.enable_pci, "--enable-pci", "PCI"),
            (
                self.seccomp_filter.is_some(),
                "--seccomp-filter",
                "custom seccomp filters",
            ),
        ];
        match flags.into_iter().find(|(is_given, ..)| *is_given) {
            Some((_, flag, what)) => Err(Usage(format!("{flag}: cryptvmm has no {what}"))),
            None => Ok(()),
        }
    }
}

fn id(text: &str) -> Result<String, &'static str> {
    let is_valid = (1..=64).contains(&text.len())
        && text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    is_valid
        .then(|| text.into())
        .ok_or("it must be 1 to 64 letters, digits, '-' and '_'")
}

/// Under a name with "firecracker" in it, `--version` starts with the line that launchers parse.
pub fn named(command: clap::Command) -> clap::Command {
    let program = PathBuf::from(env::args_os().next().unwrap_or_default());
    if !program
        .file_name()
        .is_some_and(|name| name.to_string_lossy().contains("firecracker"))
    {
        return command;
    }
    let (theirs, ours) = (api::FIRECRACKER_VERSION, env!("CARGO_PKG_VERSION"));
    let version: &str = format!("v{theirs}\n\ncryptvmm {ours}").leak();
    command.display_name("Firecracker").version(version)
}

pub fn run(args: Args, log: Log) -> Result<ExitCode> {
    args.lacking.refuse()?;
    if args.snapshot_version || args.describe_snapshot.is_some() {
        let version = args
            .describe_snapshot
            .as_deref()
            .map(vmm::snapshot::version_of);
        messages::print(format!(
            "v{}.0.0",
            version.unwrap_or(Ok(vmm::snapshot::VERSION))?
        ))?;
        return Ok(ExitCode::SUCCESS);
    }
    forbid_core_dumps()?;
    let signals = Signals::block().context("cannot block signals")?;

    let file = args.config_file.as_deref().map(read_config).transpose()?;
    let variables = Settings::from_variables(env::vars_os())?;
    let in_file = file.as_ref().map(|file| Settings::from_object(&file.clear));
    let in_file = in_file.transpose()?.unwrap_or_default();
    let settings = args.settings.clone().over(variables).over(in_file);
    let variable = env::var_os("CRYPTVMM_IDENTITY").filter(|path| !path.is_empty());
    let identity = args.identity.clone().or(variable.map(Into::into));
    let mut disk_keys = vmm::DiskKeys::default();
    identity::give_to(
        &mut disk_keys,
        identity.clone(),
        args.passphrase_file.clone(),
    );
    let identity = identity.map(|path| IdentityFile::new(path, args.passphrase_file.clone()));
    let identity = identity.transpose()?;
    let socket = (!args.no_api).then(|| Socket::bind(&args.api_sock));
    let socket = socket.transpose()?.map(Arc::new);

    let (to_main, launched) = channel();
    let launcher = Arc::new(Launcher {
        id: args.id.clone(),
        log,
        settings,
        boot_timer: args.boot_timer,
        identity,
        disk_keys,
        socket: socket.as_ref().map(Arc::downgrade).unwrap_or_default(),
        to_main: to_main.clone(),
        vm: None.into(),
    });
    launcher
        .set_logger(&args.logger())
        .map_err(|error| anyhow!("{error}"))?;
    let mut api = Api::new(launcher.clone());
    (api.id, api.max_body) = (args.id.clone(), args.http_api_max_payload_size);
    let as_a_body = api.max_body.min(api::MAX_MMDS_LIMIT);
    api.mmds_size_limit = args.mmds_size_limit.unwrap_or(as_a_body);
    let api = Arc::new(api);
    if let Some(path) = &args.metadata {
        load_metadata(&api, path).with_context(|| format!("--metadata {}", path.display()))?;
    }
    if let Some(path) = &args.metrics_path {
        api.put_metrics(path.clone())
            .map_err(|error| anyhow!("{error}"))?;
    }
    obey(
        signals,
        move || launcher.vm.lock().clone(),
        move || _ = to_main.send(None),
    )?;

    api.startup.get_or_init(|| args.startup());
    match file {
        Some(file) => api.boot(file).map_err(|error| anyhow!("{error}"))?,
        None => api
            .check_settings()
            .map_err(|error| Usage(error.to_string()))?,
    }
    let server = (socket.as_deref()).map(|socket| Server::serve(socket, api.clone()));
    let _server = server.transpose().context("cannot start the API server")?;
    if args.config_file.is_none() && stderr().is_terminal() {
        let path = args.api_sock.display();
        tracing::info!("waiting for Firecracker's API on {path}. --help lists the other commands.");
    }

    let Ok(Some(vm)) = launched.recv() else {
        return Ok(ExitCode::FAILURE);
    };
    let periodic = Arc::downgrade(&api);
    thread::Builder::new()
        .name("metrics".into())
        .spawn(move || {
            loop {
                thread::sleep(METRICS_PERIOD);
                periodic
                    .upgrade()
                    .iter()
                    .for_each(|api| api.flush_metrics());
            }
        })?;
    let outcome = run_to_the_end(vm);
    api.flush_metrics();
    outcome
}

fn read_config(path: &Path) -> Result<Description> {
    const MOST: u64 = 1 << 20;
    let read =
        || match Description::from_json(control::json_text(&control::read_file(path, MOST)?)?) {
            // Without the words about a request.
            Err(JsonError::Body(BodyError::Invalid(what))) => Err(anyhow!(what)),
            result => Ok(result?),
        };
    read().with_context(|| format!("config file {}", path.display()))
}

fn load_metadata(api: &Api, path: &Path) -> Result<()> {
    // White space does not count against the limit, but a file must end.
    const MOST: u64 = 4 * api::MAX_MMDS_LIMIT as u64;
    scrubbed_deeply(|| {
        let file = control::read_file(path, MOST)?;
        let json = control::json_text(&file)?;
        api.put_metadata(json).map_err(|error| anyhow!("{error}"))
    })
}

impl Args {
    fn logger(&self) -> LoggerConfig {
        let mut logger = LoggerConfig::default();
        (logger.log_path, logger.module) = (self.log_path.clone(), self.module.clone());
        (logger.show_level, logger.show_log_origin) =
            (Some(self.show_level), Some(self.show_log_origin));
        logger.level = self.level;
        logger
    }

    /// Zero for what the jailer has not told.
    fn startup(&self) -> Startup {
        let since = |clock, start: Option<u64>| {
            let now = clock_gettime(clock).map(Duration::from).unwrap_or_default();
            start.map_or(Duration::ZERO, |start| {
                now.saturating_sub(Duration::from_micros(start))
            })
        };
        let parent = Duration::from_micros(self.parent_cpu_time_us.unwrap_or(0));
        Startup {
            time: since(ClockId::CLOCK_MONOTONIC, self.start_time_us),
            cpu_time: since(ClockId::CLOCK_PROCESS_CPUTIME_ID, self.start_time_cpu_us) + parent,
        }
    }
}
