//! `cryptvmm ctl`

mod action;
mod many;
mod processes;
mod shutdown;
mod snapshot;
mod table;
mod top;
mod unlock;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use clap::{Arg, ArgAction, ArgMatches, FromArgMatches, Subcommand, value_parser};
use control::host::Kind;
use control::{Client, ClientError};
use keyring::Member;

use crate::Usage;
use crate::messages::print;
use action::Action;
use processes::describe;
pub use table::{in_an_image, table};

// Under the id of Firecracker's flag, it would take that flag's default.
const SOCKETS: &str = "vm_sock";
const CONTAINERS: &str = "container";
const NAMES: &str = "member";
const TIMEOUT: &str = "timeout_of_each";
const FOR_MANY: [&str; 4] = ["status", "lock", "unlock", "wipe"];

pub struct Args {
    sockets: Vec<PathBuf>,
    containers: Vec<String>,
    names: Vec<String>,
    timeout: Option<Duration>,
    action: Action,
}

/// Written out, since of a global flag clap keeps only the values on one side of the action.
impl clap::Args for Args {
    fn augment_args(command: clap::Command) -> clap::Command {
        let socket = Arg::new(SOCKETS).long("api-sock").value_name("PATH");
        let socket = socket.value_parser(value_parser!(PathBuf));
        let socket = socket.action(ArgAction::Append).help(
            "The API socket of a VM, a program or a signer. For status, lock, unlock and wipe, \
             repeat it or name a folder of them",
        );
        let container = Arg::new(CONTAINERS).long("container").value_name("NAME");
        let container = container.action(ArgAction::Append);
        let container =
            container.help("A container's name, its id or the start of that, in place of a socket");
        let name = Arg::new(NAMES)
            .long("name")
            .value_name("NAME")
            .action(ArgAction::Append);
        let name = name.help("A name that `cryptvmm status` lists, in place of a socket");
        let timeout = Arg::new(TIMEOUT).long("timeout").value_name("DURATION");
        let timeout = timeout.value_parser(crate::settings::duration);
        let timeout = timeout
            .help("Count one that has not answered by then as missed [default: 30s for several]");
        let with_flags = |action: clap::Command| match FOR_MANY.contains(&action.get_name()) {
            true => action.arg(socket.clone().num_args(1..)).arg(&timeout),
            false => action.arg(&socket),
        };
        let command = Action::augment_subcommands(command).mut_subcommands(with_flags);
        let command = command.mut_subcommands(|action| action.arg(&container).arg(&name));
        let command = command
            .args([socket, container, name])
            .subcommand_required(true);
        command.arg_required_else_help(true)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Args {
    fn from_arg_matches(outer: &ArgMatches) -> Result<Self, clap::Error> {
        let inner = outer.subcommand().map(|(_, inner)| inner);
        let sides = || inner.into_iter().chain([outer]);
        let sockets = sides().filter_map(|matches| matches.get_many(SOCKETS));
        let containers = sides().filter_map(|matches| matches.get_many(CONTAINERS));
        let names = sides().filter_map(|matches| matches.get_many(NAMES));
        Ok(Self {
            names: names.flatten().cloned().collect(),
            sockets: sockets.flatten().cloned().collect(),
            containers: containers.flatten().cloned().collect(),
            timeout: inner.and_then(|it| it.try_get_one(TIMEOUT).ok()?).copied(),
            action: Action::from_arg_matches(outer)?,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

fn member_named(name: &str) -> Result<Member> {
    let mut found = keyring::members();
    found.retain(|member| member.name == name);
    match &found[..] {
        [one] => Ok(one.clone()),
        [] => bail!("nothing of this user's has the name {name:?}. `cryptvmm status` lists them."),
        _ => bail!(
            "several have the name {name:?}. `cryptvmm status --json` gives each one's socket, for --api-sock."
        ),
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let named: Vec<_> = args
        .names
        .iter()
        .map(|name| member_named(name))
        .collect::<Result<_>>()?;
    let sockets = args
        .sockets
        .iter()
        .chain(named.iter().map(|it| &it.socket))
        .cloned()
        .collect();
    if args.sockets.is_empty() && named.iter().all(|it| it.kind == Kind::Container) {
        let reword = |error: anyhow::Error| match error.downcast_ref() {
            Some(ClientError::Refused(_)) => anyhow!(container::in_annotations(error)),
            _ => error,
        };
        return run_on(args, sockets, container::in_annotations).map_err(reword);
    }
    run_on(args, sockets, |text| text)
}

/// `words` puts a status in the terms of whatever has the socket.
fn run_on(args: &Args, mut sockets: Vec<PathBuf>, words: fn(String) -> String) -> Result<ExitCode> {
    for id in &args.containers {
        match (container::api_socket_of(id), &args.action) {
            (Err(not_running), Action::Unlock(args)) => match container::LockRecord::find(id)? {
                Some(record) => unlock::ended(args, record)?,
                None => return Err(not_running.into()),
            },
            (socket, _) => sockets.push(socket?),
        }
    }
    let client = match (&sockets[..], args.timeout) {
        ([], _) if !args.containers.is_empty() => return Ok(ExitCode::SUCCESS),
        ([], _) => {
            let missing =
                "ctl needs --name NAME, --container NAME, or --api-sock PATH as given at the start";
            return Err(Usage(missing.into()).into());
        }
        ([socket], None) if !socket.is_dir() => Client::new(socket),
        (paths, timeout) => {
            let patience = timeout.unwrap_or(Duration::from_secs(30));
            many::run(&args.action, &many::sockets(paths)?, patience)?;
            return Ok(ExitCode::SUCCESS);
        }
    };
    match &args.action {
        Action::Status { json: true } => print(serde_json::to_string(&client.report()?)?)?,
        Action::Status { json: false } => print(words(describe(&client.report()?)))?,
        Action::Resize { pages } => client.resize(*pages)?,
        Action::Top { lines } => top::run(&client, *lines)?,
        Action::Seal => client.seal()?,
        Action::Rekey => client.rekey()?,
        Action::Pause => client.pause()?,
        Action::Resume => client.resume()?,
        Action::Snapshot(args) => snapshot::run(args, &client)?,
        Action::Backup { folder } => snapshot::back_up(folder, &client)?,
        Action::Lock => client.lock()?,
        Action::Unlock(args) => unlock::run(args, &client)?,
        Action::Ping => client.ping()?,
        Action::Shutdown(args) => shutdown::run(args, &client)?,
        Action::Wipe => client.wipe()?,
    }
    Ok(ExitCode::SUCCESS)
}
