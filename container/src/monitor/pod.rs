//! Lets the containers of a pod into its VM.

use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use container_protocol::{Answer, Reason, receive, send};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

use super::house::{Hold, House, on_thread};
use super::tenant::Tenant;
use crate::config::Plan;
use crate::error::{During, Result};
use crate::kept::{Claims, PodsClaims};
use crate::store::Folder;

/// What `create` sends to the pod's process. After an [`Answer`], the connection is the proxy's link.
/// If it closes with none, that VM is ending.
#[derive(Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) id: String,
    pub(crate) name: Option<String>,
    pub(crate) bundle: PathBuf,
    /// The operator's file, if it is not the usual one.
    pub(crate) config: Option<PathBuf>,
}

/// `first` is the link of the one who has started this process. `root` has the containers' state.
pub(super) fn receive_all(
    house: &Arc<House>,
    (first, listener): (UnixStream, UnixListener),
    root: PathBuf,
) -> Result<()> {
    let (house, claims) = (Arc::clone(house), PodsClaims::default());
    on_thread("pod", move || {
        for link in [first].into_iter().chain(listener.incoming().flatten()) {
            if let Some(_hold) = house.hold() {
                let joined = let_in(&house, &link, &root, &claims);
                let _ = send(&link, &(joined.map_err(Reason::new) as Answer<()>));
            }
        }
    })
}

fn let_in(house: &Arc<House>, link: &UnixStream, root: &Path, pods: &PodsClaims) -> Result<()> {
    let join: Join = receive(link).during("hear from the new container")?;
    let claims = Claims::new(root).among(pods);
    let (mut plan, claims) = Plan::new(&join.bundle, join.config.as_deref(), claims)?;
    plan.name = join.name;
    let (folder, link) = (
        Folder::open(root, &join.id)?,
        link.try_clone().during("copy a socket")?,
    );
    house.take_in(Tenant::new((plan, claims), folder, link)?)
}

/// Keeps the VM between the pod's containers, and stops it when the `sandbox` ends.
pub(super) fn follow_sandbox(house: &Arc<House>, sandbox: Pid) -> Result<()> {
    let process = pidfd_open(sandbox, PidfdFlags::empty()).during("find the pod's sandbox")?;
    let (hold, house): (Option<Hold>, _) = (house.hold(), Arc::clone(house));
    on_thread("sandbox", move || {
        let _ =
            rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], None));
        house.close();
        drop(hold);
    })
}
