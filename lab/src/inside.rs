//! What an experiment can have the lab's kernel do to a process. None of it is for any other host.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

const BUSYBOX: &str = "/run/lab/busybox";
const HIERARCHY: &str = "/run/lab/cgroups";
const MODULE_USERS: &str = "/sys/module/cryptvmm_key/refcnt";
const POLL: Duration = Duration::from_millis(20);

/// Has the kernel compact all of its memory, a few times over.
pub fn compact_memory() -> io::Result<()> {
    fs::metadata(BUSYBOX)?;
    (0..3).try_for_each(|_| fs::write("/proc/sys/vm/compact_memory", "1"))
}

/// Lets `folder`, which is the outer machine's, be written to. The writes stay in the lab.
pub fn make_writable(folder: &str) -> io::Result<()> {
    fs::metadata(BUSYBOX)?;
    let [upper, work] = ["upper", "work"].map(|part| format!("/run/lab/layers{folder}/{part}"));
    [&upper, &work].iter().try_for_each(fs::create_dir_all)?;
    let options = format!("lowerdir={folder},upperdir={upper},workdir={work}");
    let mut mount = Command::new(BUSYBOX);
    let status = mount
        .args(["mount", "-t", "overlay", "-o", &options, "overlay", folder])
        .status()?;
    status
        .success()
        .then_some(())
        .ok_or_else(|| io::Error::other(format!("cannot mount over {folder}")))
}

/// Returns once the key module has no user, and so has wiped all that it held. That can be a moment
/// after the last one's end, while a worker of KVM's still has its memory.
pub fn wait_for_the_key_module() -> io::Result<()> {
    while fs::read_to_string(MODULE_USERS)?.trim() != "0" {
        std::thread::sleep(POLL);
    }
    Ok(())
}

/// A cgroup with the controllers for memory and cpusets.
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// The one of this name, which is made if need be.
    pub fn named(name: &str) -> io::Result<Self> {
        let hierarchy = Path::new(HIERARCHY);
        if !hierarchy.exists() {
            fs::create_dir(hierarchy)?;
            let mut mount = Command::new(BUSYBOX);
            mount.args(["mount", "-t", "cgroup2", "none", HIERARCHY]);
            mount.status()?;
            fs::write(hierarchy.join("cgroup.subtree_control"), "+memory +cpuset")?;
        }
        fs::create_dir_all(hierarchy.join(name))?;
        Ok(Self(hierarchy.join(name)))
    }

    /// Whatever `start` starts is in the cgroup, and the caller is afterwards not.
    pub fn around<T>(&self, start: impl FnOnce() -> T) -> io::Result<T> {
        self.set("cgroup.procs", "0")?;
        let started = start();
        fs::write(Path::new(HIERARCHY).join("cgroup.procs"), "0").map(|()| started)
    }

    /// Writes to one of its files.
    pub fn set(&self, file: &str, value: &str) -> io::Result<()> {
        fs::write(self.0.join(file), value)
    }

    /// Reads one.
    pub fn get(&self, file: &str) -> io::Result<String> {
        fs::read_to_string(self.0.join(file))
    }

    /// Sends SIGKILL to all of its processes at once.
    pub fn kill(&self) -> io::Result<()> {
        self.set("cgroup.kill", "1")
    }

    /// Returns once all of its processes have ended.
    pub fn wait_until_empty(&self) -> io::Result<()> {
        while self.get("cgroup.events")?.contains("populated 1") {
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}
