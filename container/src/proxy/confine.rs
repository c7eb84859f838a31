//! Leaves nothing of the host's at the pid that the engine knows.
//!
//! Engines take that pid for the container. `podman cp` and `podman top` enter its mount and pid
//! namespaces, `--pid container:NAME` and its kin put other containers into them, and figures come
//! from its cgroup. The container's files and processes are in the guest, so all that the proxy can
//! offer is namespaces with nothing in them, and a root in which every call fails.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sched::{CloneFlags, setns, unshare};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{self, WaitOptions};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::config::{HOST_NETWORK, Plan};
use crate::error::{During, Result, refuse};
use crate::store::{Folder, GUEST_FOLDER};
use crate::sys;

/// Takes the network and the host name that the plan gives the container.
pub(crate) fn enter_network(plan: &Plan) -> Result<()> {
    let identity = |path: &Path| {
        fs::metadata(path)
            .map(|about| (about.dev(), about.ino()))
            .ok()
    };
    if plan
        .network
        .as_deref()
        .is_some_and(|path| identity(path) == identity("/proc/self/ns/net".as_ref()))
    {
        return refuse(HOST_NETWORK);
    }
    for (path, kind) in [
        (&plan.network, CloneFlags::CLONE_NEWNET),
        (&plan.uts, CloneFlags::CLONE_NEWUTS),
    ] {
        match path {
            Some(path) => File::open(path)
                .and_then(|namespace| Ok(setns(namespace, kind)?))
                .during(format_args!("join the namespace {path:?}"))?,
            None => unshare(kind).during("make a namespace, which needs root")?,
        }
    }
    // A copy, so that a name of its own changes no other container's.
    let name = &plan.container.hostname;
    if !name.is_empty() {
        unshare(CloneFlags::CLONE_NEWUTS).during("make a namespace")?;
        rustix::system::sethostname(name.as_bytes())
            .during(format_args!("set the host name {name:?}"))?;
    }
    Ok(())
}

/// Takes those of the container's `proxy`, which is a pidfd.
pub(crate) fn share_network(proxy: &OwnedFd) -> Result<()> {
    setns(proxy, CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS)
        .during("join the container's network")
}

/// Gives up the host's files and all privileges. The working directory then has the guest's sockets,
/// and no parent. The caller has one thread, and is the first process of its pid namespace.
/// Whoever enters its mount namespace finds the FUSE file system on `window`, if there is one.
pub(crate) fn leave_host(folder: &mut Folder, window: Option<&File>) -> Result<()> {
    let mut attempt = || -> io::Result<()> {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWCGROUP)?;
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount::mount_change("/", private)?;
        let sockets = folder.path.join(GUEST_FOLDER);
        mount::mount_bind(&sockets, &sockets)?;
        mount::mount_remount(&sockets, MountFlags::BIND | MountFlags::RDONLY, "")?;
        let sockets = File::open(sockets)?;
        enter_dead_root(&folder.path, window)?;
        process::fchdir(&sockets)?;
        folder.forget(sockets);
        let none = CapabilitySet::empty();
        let sets = CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        };
        Ok(thread::set_capabilities(None, sets)?)
    };
    attempt().during("give the container's process an empty root")
}

/// An empty folder would not do, since a copy of it would succeed. In `/proc`, the folder of a process
/// that has ended answers ESRCH, even to root.
fn enter_dead_root(place: &Path, window: Option<&File>) -> io::Result<()> {
    let (child, ()) = sys::fork((), || 0)?;
    let dying = child.as_raw_pid().to_string();
    mount::mount("proc", place, "proc", MountFlags::RDONLY, None)?;
    // What is mounted on that folder would go with it.
    if window.is_none() {
        mount::mount_bind(place.join(&dying), place)?;
    }
    process::chdir(place)?;
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    if let Some(device) = window {
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0",
            device.as_raw_fd()
        );
        let flags =
            MountFlags::RDONLY | MountFlags::NODEV | MountFlags::NOSUID | MountFlags::NOEXEC;
        mount::mount("cryptvmm", "/", "fuse", flags, &*CString::new(options)?)?;
        process::chroot(dying)?;
    }
    process::waitpid(Some(child), WaitOptions::empty())?;
    Ok(())
}
