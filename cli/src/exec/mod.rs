//! `cryptvmm exec`: becomes a program, with the library that encrypts its memory preloaded.

mod inherited;
pub mod keys;
mod preload;
mod qemu;
mod server;

use std::env::{split_paths, var_os};
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow, bail, ensure};
use memory_backend::{Paging, SetupError, host};
use nix::fcntl::AT_FDCWD;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::unistd::{AccessFlags, access};
use process::launch;

use crate::Usage;
use crate::settings::name_of;

#[derive(clap::Args)]
#[command(mut_args = keys::reword)]
pub struct Args {
    /// What `cryptvmm status` calls it [default: the program's name]
    #[arg(long)]
    name: Option<String>,
    /// Serve /clear and /metrics on this Unix socket too, for `cryptvmm ctl`
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    /// Run a program or a child that cannot be protected, and allow more shared memory than one Clear. `ctl status` counts both
    #[arg(long)]
    allow_unprotected: bool,
    /// A dynamically linked program, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    memory: vmm::settings::MemorySettings,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (mut settings, mut application) = keys::read(&args.memory)?;
    exec_server::check_size(application.clear_pages)
        .map_err(|error| Usage(format!("--clear-pages: {error}")))?;
    let (name, arguments) = args.command.split_first().context("there is no program")?;
    let shown = name.display();
    let Some(program) = find(name) else {
        tracing::error!("{shown}: there is no such program");
        return Ok(ExitCode::from(127));
    };
    check_host()?;
    let with_library = match verdict(&program, arguments)? {
        Ok(()) => true,
        Err(refusal) if args.allow_unprotected => {
            tracing::warn!("{shown} runs unprotected: {refusal}");
            refusal.can_keep_the_library()
        }
        Err(refusal) => bail!("{}", launch::will_not_run(name, refusal)),
    };
    for obstacle in qemu::obstacles(&program, arguments) {
        ensure!(
            args.allow_unprotected,
            "{}",
            launch::will_not_run(name, obstacle)
        );
        tracing::warn!("{obstacle}");
    }

    let mut command = Command::new(&program);
    command.arg0(name).args(arguments);
    if with_library {
        let mut preloads = var_os("LD_PRELOAD").unwrap_or_default();
        preloads.push(if preloads.is_empty() { "" } else { ":" });
        preloads.push(preload::library()?);
        command.env("LD_PRELOAD", preloads);
    }
    settings.allow_unprotected = args.allow_unprotected;
    inherited::note_stderr(&mut settings);
    // Inside another program it is a part of that one, whose lock would freeze a second server.
    let wants_its_own =
        args.api_sock.is_some() || args.name.is_some() || !application.has_usual_lock();
    settings.is_nested = var_os(launch::LINK).is_some() && !wants_its_own;
    command
        .env(launch::PAGES, application.clear_pages.to_string())
        .env(launch::SETTINGS, settings.to_text());
    if !settings.is_nested {
        application.name = name_of(args.name.as_deref(), [program.file_name()]);
        let admission = server::find_or_start(args.api_sock.as_deref(), &application)?;
        command.env(launch::LINK, admission.accept()?);
    }
    inherited::widen_limits();
    tracing::error!("cannot run {shown}: {}", command.exec());
    Ok(ExitCode::from(126))
}

fn verdict(program: &Path, arguments: &[OsString]) -> Result<Result<(), launch::Refusal>> {
    let c_string = |text: &OsStr| CString::new(text.as_bytes());
    let arguments = arguments.iter().map(|argument| c_string(argument));
    let arguments = arguments.collect::<Result<Vec<_>, _>>()?;
    let mut arguments = arguments.iter().map(CString::as_c_str);
    Ok(launch::check_command(
        AT_FDCWD,
        &c_string(program.as_ref())?,
        &mut arguments,
    ))
}

/// As a shell does.
fn find(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Path::new(name).exists().then(|| name.into());
    }
    let folders = var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    let mut candidates = split_paths(&folders).map(|folder| Path::new(".").join(folder).join(name));
    candidates.find(|path| path.is_file() && access(path, AccessFlags::X_OK).is_ok())
}

/// Sets the limits that the program inherits, and fails now if its pager would.
fn check_host() -> Result<()> {
    // A dump would hold the registers.
    setrlimit(Resource::RLIMIT_CORE, 0, 0).context("cannot turn off core dumps")?;
    let (_, most) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY)
        .or_else(|_| setrlimit(Resource::RLIMIT_MEMLOCK, most, most))?;
    match host::check_userfaultfd() {
        Ok(Paging::Move) if host::has_swap() && !host::can_lock_any_size() => {
            Err(SetupError::MemlockLimited.into())
        }
        Ok(Paging::Move) => Ok(()),
        Ok(_) => Err(SetupError::KernelTooOld("6.8").into()),
        Err(error) => Err(anyhow!("{error}. `cryptvmm doctor` prints the fix.")),
    }
}
