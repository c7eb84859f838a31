//! The operator's way to the files of a container or a volume, which an engine cannot see.
//!
//! A container that runs does the work in its own VM. For a folder, a VM is started that runs nothing.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;

use container_protocol::{Answer, Errand, Request, copy_pieces, receive, send};
use nix::sys::signal::SigSet;

use crate::config::{Plan, Purpose};
use crate::error::{During, Error, Result, printable, refuse};
use crate::kept::Claims;
use crate::monitor::{Ending, Monitor, Tenant};
use crate::runtime::{Runtime, check_startable, guest_of};
use crate::store::{self, Folder, Status};

/// Whose files.
#[derive(Clone, Debug)]
pub enum Target {
    /// Those of the running container with this name or id.
    Container(String),
    /// Those of the volume in this folder, or of the stopped container whose root it is.
    Folder(PathBuf),
}

impl Runtime {
    /// Moves the files in `folder` into its volume, which is made if there is none.
    pub fn move_into_volume(&self, folder: &Path) -> Result<()> {
        self.with_vm(folder, Purpose::Move, |_| Ok(()))
    }

    /// Has the guest do `errand`. It gets `input` if it imports.
    pub fn run_errand(
        &self,
        target: &Target,
        errand: &Errand,
        input: impl Read + Send + 'static,
        output: impl Write + Send,
    ) -> Result<()> {
        let ask = |folder: &Folder| ask(folder, errand, input, output);
        match target {
            Target::Container(name) => {
                let folder = store::find_running(name)?.ok_or_else(|| not_running(name))?;
                match folder.load()?.state.status {
                    Status::Running => ask(&folder),
                    Status::Paused => refuse(format_args!("container {name} is paused or locked")),
                    _ => Err(not_running(name)),
                }
            }
            Target::Folder(folder) => {
                let purpose = match errand {
                    Errand::Export(_) => Purpose::Read,
                    Errand::Import(_) => Purpose::Write,
                    Errand::Diff => Purpose::Compare,
                };
                self.with_vm(folder, purpose, ask)
            }
        }
    }

    /// The VM runs on this thread. No other has started yet.
    fn with_vm(
        &self,
        place: &Path,
        purpose: Purpose,
        work: impl FnOnce(&Folder) -> Result<()> + Send,
    ) -> Result<()> {
        if !rustix::process::geteuid().is_root() {
            return refuse("the files of a volume are only for root");
        }
        SigSet::all().thread_block().during("block signals")?;
        let folder = Folder::create(&self.root, &format!("files-{}", std::process::id()))?;
        let attempt = || {
            let (empty, claims) = (folder.path.join("empty"), Claims::new(&self.root));
            std::fs::create_dir(&empty).during("make a folder")?;
            let planned =
                Plan::for_files((place, &empty), purpose, self.config.as_deref(), claims)?;
            check_startable(&folder.id, &planned.0)?;
            let image = guest_of(&planned.0)?;
            let (link, to_vm) = UnixStream::pair().during("make a socket")?;
            let tenant = Tenant::new(planned, Folder::open(&self.root, &folder.id)?, link)?;
            let mut monitor = Monitor::in_this_process(tenant)?;
            let use_vm = || {
                let hear = || receive::<Option<Ending>>(&to_vm).during("reach the VM");
                send(&to_vm, &"").during("reach the VM")?;
                if let Some(ending) = hear()? {
                    return Err(Error::Failed(ending.to_string()));
                }
                let worked = work(&folder);
                let _ = to_vm.shutdown(Shutdown::Write);
                match hear()? {
                    None | Some(Ending::Stopped) => worked,
                    Some(ending) => Err(Error::Failed(ending.to_string())),
                }
            };
            thread::scope(|scope| {
                let worker = scope.spawn(use_vm);
                monitor.run(&image, &folder);
                worker.join().expect("the work does not panic")
            })
        };
        let outcome = attempt();
        let _ = std::fs::remove_file(folder.link());
        outcome.and(folder.remove())
    }
}

fn not_running(name: &str) -> Error {
    Error::Refused(format!(
        "no container {name:?} is running on encrypted RAM. For one that has stopped, give the folder \
         that `podman mount NAME` prints. For a volume, give its Mountpoint from `podman volume inspect`."
    ))
}

fn ask(
    folder: &Folder,
    errand: &Errand,
    mut input: impl Read + Send + 'static,
    output: impl Write,
) -> Result<()> {
    let agent = folder
        .agent()
        .ask(&Request::Errand(errand.clone()))
        .during("reach the agent")?;
    if let Errand::Import(_) = errand {
        let mut agent = agent.try_clone().during("copy a socket")?;
        // Input that cannot be read is, to the guest, an archive that was cut. Nobody waits for this
        // thread, since the guest may have all that it needs.
        let feed = move || {
            let _ = io::copy(&mut input, &mut agent);
            agent.shutdown(Shutdown::Write)
        };
        thread::Builder::new()
            .spawn(feed)
            .during("start a thread")?;
    }
    let done: Answer<()> = copy_pieces(&agent, output)
        .and_then(|()| receive(&agent))
        .during("copy the files")?;
    done.map_err(|reason| Error::Failed(printable(reason)))
}
