//! The container's cgroup on the host. Engines find it through the proxy's pid, and take its
//! figures for the container's.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::error::{During, Result, refuse};

const MOUNTS: &str = "/sys/fs/cgroup";
/// A process lets go of its files a moment before it leaves its cgroup.
const LEAVING: Duration = Duration::from_secs(5);

/// A path from the top of each hierarchy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cgroup(PathBuf);

impl Cgroup {
    /// Reads `linux.cgroupsPath`: a path, or systemd's `SLICE:PREFIX:NAME`.
    pub(crate) fn parse(given: &Path) -> Result<Self> {
        let text = given.to_string_lossy();
        let path = match text.split(':').collect::<Vec<_>>()[..] {
            [slice, prefix, name] if !slice.contains('/') => {
                slice_path(slice).join(format!("{prefix}-{name}.scope"))
            }
            _ => given.strip_prefix("/").unwrap_or(given).into(),
        };
        let goes_down = |part| matches!(part, Component::Normal(_));
        if path.as_os_str().is_empty() || !path.components().all(goes_down) {
            return refuse(format_args!(
                "linux.cgroupsPath: {given:?} is not a cgroup of the container's own"
            ));
        }
        Ok(Self(path))
    }

    /// The one that a process is in, unless that is the top.
    pub(crate) fn of_process(pid: Pid) -> Option<Self> {
        let all = fs::read_to_string(format!("/proc/{}/cgroup", pid.as_raw_pid())).ok()?;
        let find = |mark| all.lines().find_map(|line| line.split_once(mark));
        Self::parse(find(":memory:").or(find("0::"))?.1.as_ref()).ok()
    }

    /// The limit on memory of the one that it lies in.
    pub(crate) fn parents_memory(&self) -> Option<usize> {
        let file = Path::new(MOUNTS).join(&self.0).with_file_name("memory.max");
        fs::read_to_string(file).ok()?.trim().parse().ok()
    }

    /// One beside it, whose name has too little of the container's id to be known by that. The kubelet
    /// takes the figures of a cgroup that it knows, and only otherwise asks containerd.
    pub(crate) fn under_another_name(self) -> Self {
        let name = self.0.file_stem().unwrap_or_default().to_string_lossy();
        let id = name.rsplit('-').next().unwrap_or_default();
        Self(self.0.with_file_name(format!("cryptvmm-{id:.32}.scope")))
    }

    /// Makes it, and writes each of `settings` to its file there.
    pub(crate) fn make(&self, settings: &[(String, String)]) -> Result<()> {
        for top in hierarchies() {
            let mut folder = top;
            for name in &self.0 {
                pass_on_controllers(&folder);
                folder.push(name);
                fs::create_dir_all(&folder).during(format_args!("make the cgroup {folder:?}"))?;
            }
        }
        settings.iter().try_for_each(|(name, value)| {
            let file = Path::new(MOUNTS).join(&self.0).join(name);
            write(&file, value).during(format_args!("set {file:?} to {value:?}"))
        })
    }

    /// Moves this process into it.
    pub(crate) fn join(&self) -> Result<()> {
        self.folders().try_for_each(|folder| {
            write(&folder.join("cgroup.procs"), "0")
                .during(format_args!("join the cgroup {folder:?}"))
        })
    }

    /// One of its files, for writing. Only version 2 has them there.
    pub(crate) fn open(&self, name: &str) -> io::Result<fs::File> {
        let file = Path::new(MOUNTS).join(&self.0).join(name);
        fs::File::options().write(true).open(file)
    }

    /// One that another process is in stays.
    pub(crate) fn remove(&self) {
        let start = Instant::now();
        for folder in self.folders() {
            let is_busy = |error: io::Error| error.kind() == ErrorKind::ResourceBusy;
            while fs::remove_dir(&folder).is_err_and(is_busy) && start.elapsed() < LEAVING {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }

    fn folders(&self) -> impl Iterator<Item = PathBuf> {
        hierarchies().into_iter().map(|top| top.join(&self.0))
    }
}

/// systemd keeps `a-b.slice` in `a.slice`.
fn slice_path(slice: &str) -> PathBuf {
    let name = match slice.strip_suffix(".slice").unwrap_or(slice) {
        "-" => return PathBuf::new(),
        "" => "system",
        name => name,
    };
    let ends = name.match_indices('-').map(|(at, _)| at);
    let ends = ends.chain([name.len()]);
    ends.map(|end| format!("{}.slice", &name[..end])).collect()
}

/// The one hierarchy of version 2, or else those of version 1. There a new cpuset has no CPUs.
fn hierarchies() -> Vec<PathBuf> {
    let is_one = |top: &PathBuf| top.join("cgroup.procs").exists();
    let unified = PathBuf::from(MOUNTS);
    if is_one(&unified) {
        return vec![unified];
    }
    let tops = fs::read_dir(MOUNTS).into_iter().flatten().flatten();
    let tops = tops.map(|entry| entry.path());
    tops.filter(|top| is_one(top) && !top.is_symlink() && !top.join("cpuset.cpus").exists())
        .collect()
}

/// A controller that cannot be passed on matters only to a setting, which then fails.
fn pass_on_controllers(parent: &Path) {
    let controllers = fs::read_to_string(parent.join("cgroup.controllers")).unwrap_or_default();
    for name in controllers.split_whitespace() {
        let _ = write(&parent.join("cgroup.subtree_control"), &format!("+{name}"));
    }
}

/// It creates no file.
fn write(file: &Path, text: &str) -> io::Result<()> {
    io::Write::write_all(
        &mut fs::File::options().write(true).open(file)?,
        text.as_bytes(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_drivers_name_gives_a_path_below_the_top() {
        for (given, path) in [
            ("/libpod_parent/libpod-1", "libpod_parent/libpod-1"),
            ("a/b:c:d", "a/b:c:d"),
            ("machine.slice:libpod:1", "machine.slice/libpod-1.scope"),
            ("a-b.slice:cri:1", "a.slice/a-b.slice/cri-1.scope"),
            (":docker:1", "system.slice/docker-1.scope"),
            ("-.slice:x:1", "x-1.scope"),
        ] {
            assert_eq!(Cgroup::parse(given.as_ref()).unwrap().0, Path::new(path));
        }
        for given in [
            "/",
            "/a/../../b",
            "a.slice:/etc/x:1",
            "a.slice:x:/../../../1",
        ] {
            assert!(Cgroup::parse(given.as_ref()).is_err(), "{given}");
        }
    }
}
