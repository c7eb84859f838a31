//! `cryptvmm signer serve`

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use control::host::{Kind, enrol, is_set_up};
use control::{LockSettings, Recipients, Server, Signals, Socket};
use memory_backend::{KeyRoot, Protection, scrubbed_deeply};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use signer::{Access, Api, Signer, serve, serve_agent};
use vmm::settings::{root_of_flags, root_parser};

use super::open::{Secrets, with_certificates};
use crate::settings::{duration, name_of};
use crate::{Usage, forbid_core_dumps};

#[derive(clap::Args)]
pub struct Args {
    /// The socket for the PKCS#11 module. For a guest with --vsock PATH, it is PATH_PORT
    #[arg(long, value_name = "PATH", required_unless_present = "agent_socket")]
    socket: Option<PathBuf>,
    /// Its group, by name or number, whose members can then sign
    #[arg(long, value_name = "GROUP", requires = "socket")]
    socket_group: Option<String>,
    /// Its mode, in octal [default: 0660 with a group, and otherwise 0600]
    #[arg(long, value_name = "MODE", requires = "socket")]
    socket_mode: Option<String>,
    /// A socket on which to be an ssh-agent, for SSH_AUTH_SOCK or sshd's HostKeyAgent
    #[arg(long, value_name = "PATH")]
    agent_socket: Option<PathBuf>,
    /// Its group, by name or number, whose members can then sign
    #[arg(long, value_name = "GROUP", requires = "agent_socket")]
    agent_socket_group: Option<String>,
    /// Its mode, in octal [default: 0660 with a group, and otherwise 0600]
    #[arg(long, value_name = "MODE", requires = "agent_socket")]
    agent_socket_mode: Option<String>,
    /// Let the key with this label sign for hosts that `ssh -A` forwards the agent to; repeat for more
    #[arg(long, value_name = "LABEL", requires = "agent_socket")]
    forward_key: Vec<String>,
    /// A key file from `cryptvmm signer import` or `generate`; repeat for more
    #[arg(long, value_name = "FILE", required_unless_present = "api_sock")]
    key: Vec<PathBuf>,
    /// The certificate and chain of one of those keys, in place of any in its file; repeat for more
    #[arg(long, value_name = "FILE")]
    cert: Vec<PathBuf>,
    #[command(flatten)]
    secrets: Secrets,
    /// Append a line of JSON to this file or FIFO for each signature: who, which key and when
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// What `cryptvmm status` calls it [default: as its socket]
    #[arg(long)]
    name: Option<String>,
    /// Serve `cryptvmm ctl`, the commands that list and change keys, and /metrics on this socket
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    /// An age recipient (age1…) or SSH public key that can unlock the signer; repeat for more [default: the host's]
    #[arg(long, value_name = "RECIPIENT")]
    lock_to: Vec<String>,
    /// A file with such a recipient on each line; repeat for more
    #[arg(long, value_name = "FILE")]
    lock_to_file: Vec<PathBuf>,
    /// Lock the signer when this long passes with no `cryptvmm ctl ping`
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    lock_unless_pinged: Option<Duration>,
    /// Where the root of the keys that seal the private keys is kept [default: CRYPTVMM_KEY_ROOT, else /etc/cryptvmm/host.json, else cpu]
    #[arg(long, value_parser = root_parser())]
    key_root: Option<KeyRoot>,
    /// The TPM 2.0: a device, or a simulator's Unix socket or loopback ADDRESS:PORT [default: /dev/tpmrm0]
    #[arg(long, value_name = "PATH")]
    tpm: Option<PathBuf>,
    /// Drop those keys from RAM when they go unused for this long [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    drop_keys_after: Option<Duration>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut protection = Protection::default();
    protection.key_root = root_of_flags(args.key_root.clone(), args.tpm.clone())?;
    protection.drop_keys_after = args.drop_keys_after.unwrap_or(protection.drop_keys_after);
    let lock_to = control::recipient::with_files(&args.lock_to, &args.lock_to_file);
    let lock_to = lock_to.map_err(|error| Usage(format!("--lock-to-file {error}")))?;
    let recipients = Recipients::parse_any(&lock_to);
    let recipients = recipients.map_err(|error| Usage(format!("--lock-to: {error}")))?;
    if args.lock_unless_pinged.is_some() && recipients.is_none() && !is_set_up() {
        return Err(Usage("--lock-unless-pinged needs --lock-to".into()).into());
    }
    let access = |group: &Option<String>, mode: &Option<String>| {
        Access::parse(group.as_deref(), mode.as_deref()).map_err(|error| Usage(error.to_string()))
    };
    let module_access = access(&args.socket_group, &args.socket_mode)?;
    let agent_access = access(&args.agent_socket_group, &args.agent_socket_mode)?;
    // Before any passphrase is asked for.
    protection.key_root = protection.key_root.settle()?;
    forbid_core_dumps()?;
    memory_backend::host::reach_every_thread();
    // Each client takes a descriptor.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap_or_default();
    let (signals, signer) = scrubbed_deeply(|| {
        let keys = args.secrets.open_all(&args.key)?;
        // Only now, so that a prompt can be interrupted.
        anyhow::Ok((Signals::block()?, Arc::new(Signer::new(&keys, protection)?)))
    })?;
    for path in &args.cert {
        with_certificates(path, |all| signer.set_certificates(all))?;
    }
    for label in &args.forward_key {
        // With the API, the key may come later.
        if args.api_sock.is_none() && signer.keys().iter().all(|key| key.label != *label) {
            return Err(Usage(format!("--forward-key: no --key has the label {label:?}")).into());
        }
        signer.allow_forwarding(label);
    }
    if let Some(path) = &args.log {
        let name = || format!("log {}", path.display());
        signer.log_to(path).with_context(name)?;
    }
    if !signer.memory().is_unswappable() {
        tracing::warn!("the memlock limit is low, which is safe only while this host has no swap");
    }

    let (wiped, end) = channel();
    let on_wipe = move |outcome| wiped.send(outcome).unwrap_or_default();
    let settings = LockSettings {
        recipients,
        ping_period: args.lock_unless_pinged,
        on_lock: None,
    };
    let life = signer::lifecycle(&signer, settings, on_wipe);
    let _module = listen("signer", &args.socket, module_access, &signer, serve)?;
    let agent_socket = &args.agent_socket;
    let _agent = listen("agent", agent_socket, agent_access, &signer, serve_agent)?;
    let api_socket = args.api_sock.as_deref().map(Socket::bind).transpose()?;
    let sockets = [&args.socket, &args.agent_socket].map(|it| it.as_deref()?.file_stem());
    let listed = enrol(Kind::Signer, &name_of(args.name.as_deref(), sockets));
    life.follow_host()?;
    let api = Arc::new(Api::new(Arc::clone(&signer), life.clone()));
    let _api = Server::serve_all(api_socket.iter().chain(&listed), api)?;
    let _dead_man = life.watch_for_pings()?;
    signals.obey(&life)?;
    announce(args, &signer);
    end.recv()??;
    tracing::info!("the signer's keys were wiped");
    Ok(ExitCode::SUCCESS)
}

/// Binds a socket if there is a `path`, and has a thread `serve` it.
fn listen(
    purpose: &'static str,
    path: &Option<PathBuf>,
    access: Access,
    signer: &Arc<Signer>,
    serve: fn(&Arc<Signer>, &UnixListener) -> !,
) -> Result<Option<Socket>> {
    let Some(path) = path else { return Ok(None) };
    let socket = Socket::bind_for(purpose, path)?;
    let name = || format!("{purpose} socket {}", path.display());
    access.grant(path).with_context(name)?;
    let (signer, listener) = (Arc::clone(signer), socket.listener()?);
    listener.set_nonblocking(false)?;
    thread::Builder::new().spawn(move || serve(&signer, &listener))?;
    Ok(Some(socket))
}

fn announce(args: &Args, signer: &Signer) {
    let paths = args.socket.iter().chain(&args.agent_socket);
    let paths: Vec<_> = paths.map(|path| path.to_string_lossy()).collect();
    let keys = signer.keys();
    let mut labels: Vec<_> = keys.iter().map(|key| &*key.label).collect();
    if labels.is_empty() {
        labels.push("no key yet");
    }
    let (paths, labels) = (paths.join(" and "), labels.join(", "));
    tracing::info!("signing on {paths} with {labels}");
}
