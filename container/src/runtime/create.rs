//! Makes a container: its state, its cgroup, its proxy and its monitor.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::SystemTime;

use images::Image;
use memory_backend::SetupError;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

use crate::cgroup::Cgroup;
use crate::config::Plan;
use crate::error::{During, Error, Result, refuse};
use crate::kept::{self, Claims};
use crate::monitor::{Join, Monitor, Tenant};
use crate::proxy::{self, confine};
use crate::store::{self, Folder, LOG, Record, State, Status};
use crate::{hooks, locks, log, pods};

use super::spawn::{Handover, Place, spawn};
use super::{Runtime, destroy, kill_proxy};

impl Runtime {
    /// Checks the bundle and starts the container's processes on the host. They take over this
    /// process's streams. The VM boots at [`Self::start`], since the network may come in between.
    pub fn create(&self, id: &str, bundle: &Path, handover: &Handover) -> Result<()> {
        locks::check_host()?;
        let bundle = fs::canonicalize(bundle)
            .during(format_args!("find the bundle {}", bundle.display()))?;
        let (plan, claims) = Plan::new(&bundle, self.config.as_deref(), Claims::new(&self.root))?;
        check_startable(id, &plan)?;
        let config = self.config.as_ref().map(std::path::absolute).transpose();
        let join = Join {
            id: id.into(),
            name: plan.name.clone(),
            config: config.during("find the current folder")?,
            bundle,
        };
        let cgroup = plan.cgroup.clone();
        let mut folder = Folder::create(&self.root, id)?;
        create_in(&mut folder, (plan, claims), join, handover).inspect_err(|_| {
            let _ = destroy(&folder);
            cgroup.iter().for_each(Cgroup::remove);
        })
    }
}

/// Before the container exists, since an engine does not recover well from a start that fails.
pub(crate) fn check_startable(id: &str, plan: &Plan) -> Result<()> {
    locks::check_start(id, &plan.disks())?;
    kept::recipients(&plan.kept)?;
    if plan.is_sandbox || !plan.vm.encryption {
        return Ok(());
    }
    match plan.vm.protection.key_root.settle() {
        Ok(_) => Ok(()),
        // An engine shows one line, and passes no flag and no variable.
        Err(SetupError::NoRoot(cause)) => refuse(format_args!(
            "cannot keep the root of the keys in the CPU: {cause}. Its --key-root chooses a weaker one, in \
             /etc/cryptvmm/host.json. With tpm, DMA or a crash dump can give \
             everything; with memory, so can any flawless image of RAM."
        )),
        Err(other) => refuse(other),
    }
}

pub(crate) fn guest_of(plan: &Plan) -> Result<Image> {
    match &plan.guest {
        Some(chosen) => Ok(Image::in_folder(chosen)),
        None => images::guest_for_the_engines(false).during("get the guest's kernel"),
    }
}

fn create_in(
    folder: &mut Folder,
    (plan, claims): (Plan, Claims),
    join: Join,
    handover: &Handover,
) -> Result<()> {
    let state = State {
        oci_version: store::OCI_VERSION.into(),
        id: folder.id.clone(),
        status: Status::Creating,
        pid: 0,
        bundle: join.bundle.clone(),
        rootfs: plan.rootfs.clone(),
        created: humantime::format_rfc3339_nanos(SystemTime::now()).to_string(),
        annotations: plan.annotations.clone(),
    };
    let mut record = Record {
        state,
        hooks: plan.hooks.clone(),
        link: folder.link(),
        cgroup: plan.cgroup.clone(),
        name: plan.name.clone(),
        pod: plan.pod.as_ref().map(|it| it.name.clone()),
        disks: plan.disks(),
        shared: plan.shared(),
    };
    if let Some(cgroup) = &plan.cgroup {
        cgroup.make(&plan.on_host)?;
    }
    let runs_once = plan.runs_once.clone();
    let pid = start_processes(folder, (plan, claims), &join, handover)?;
    record.state.pid = pid.as_raw_pid();
    folder
        .save(&record)
        .inspect_err(|_| _ = kill_process(pid, Signal::KILL))?;
    #[allow(deprecated, reason = "Docker sets up its network with one")]
    hooks::run(record.hooks.prestart(), &record.state)?;
    hooks::run(record.hooks.create_runtime(), &record.state)?;
    record.state.status = Status::Created;
    folder.save(&record)?;
    if let Some(marker) = &runs_once {
        fs::write(marker, "").during(format_args!("write {}", marker.display()))?;
    }
    handover.write_pid(pid)
}

/// Starts the proxy, and any monitor that it needs. Returns the proxy's pid.
///
/// The monitor is not the proxy's child, since all in the proxy's pid namespace die with it.
fn start_processes(
    folder: &mut Folder,
    (plan, claims): (Plan, Claims),
    join: &Join,
    handover: &Handover,
) -> Result<Pid> {
    let image = (!plan.is_sandbox).then(|| guest_of(&plan)).transpose()?;
    let (link, to_proxy) = match (&image, &plan.pod) {
        (None, _) => (None, None),
        (Some(image), Some(pod)) => {
            let start = |its, first, parents| start_for_a_pod(&plan, image, (its, first), parents);
            let link = pods::join((&claims.root, &pod.folder), (folder, join), start)?;
            (Some(link), None)
        }
        (Some(_), None) => Some(UnixStream::pair().during("make a socket")?).unzip(),
    };
    log::also_to(&folder.file(LOG))?;
    let terminal = handover.terminal(&plan.process)?;
    let for_errors = terminal.as_ref().map(OwnedFd::try_clone).transpose();
    let monitors = (to_proxy, for_errors.during("copy the terminal")?, claims);
    let proxy = |creator| proxy::run(&plan, folder, terminal, link, creator);
    let (pid, (to_proxy, terminal, claims)) =
        spawn(Place::Apart, "the container's process", monitors, proxy)?;
    let kill = |_: &Error| _ = kill_proxy(folder, pid.as_raw_pid());
    let Some((image, to_proxy)) = image.zip(to_proxy) else {
        if plan.is_sandbox && plan.is_kubernetes {
            let network = format!("/proc/{}/ns/net", pid.as_raw_pid());
            let pod = store::folder_of_pod(network.as_ref());
            pod.and_then(|pod| folder.belong_to(&pod))
                .inspect_err(kill)?;
        }
        return Ok(pid);
    };
    let started = spawn(Place::Beside, "the VM's process", (), |creator| {
        let proxy = pidfd_open(pid, PidfdFlags::empty()).during("find the container's process");
        let ready = proxy
            .and_then(|proxy| confine::share_network(&proxy))
            .and_then(|()| proxy::take_oom_score(&plan))
            .and_then(|()| Folder::open(&claims.root, &folder.id))
            .and_then(|own| Tenant::new((plan, claims), own, to_proxy))
            .and_then(|tenant| Monitor::new(tenant, terminal));
        proxy::tell(Some(creator), &ready);
        ready.map_or(1, |monitor| monitor.run_and_exit(&image, folder))
    });
    started.map(|_| pid).inspect_err(kill)
}

fn start_for_a_pod<T>(
    plan: &Plan,
    image: &Image,
    (folder, first): (Folder, UnixStream),
    parents: T,
) -> Result<T> {
    let started = spawn(Place::Beside, "the VM's process", parents, |creator| {
        let ready = confine::enter_network(plan)
            .and_then(|()| proxy::take_oom_score(plan))
            .and_then(|()| Monitor::for_a_pod(&folder, first));
        proxy::tell(Some(creator), &ready);
        ready.map_or(1, |monitor| monitor.run_and_exit(image, &folder))
    });
    started.map(|(_, parents)| parents)
}
