//! The cgroup that has a container's processes, and holds them to its limits.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::PathBuf;

use container_protocol::{Listed, Usage};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::error::{Answer, During};
use crate::sys;

const TOP: &str = "/sys/fs/cgroup";

pub fn prepare() -> Answer<()> {
    fs::write(
        format!("{TOP}/cgroup.subtree_control"),
        "+cpu +memory +pids",
    )
    .during("prepare the cgroups")
}

fn figure(text: &str, name: &str) -> u64 {
    let mut pairs = text.lines().filter_map(|line| line.split_once(' '));
    let found = pairs.find(|(its, _)| *its == name);
    found.and_then(|(_, it)| it.parse().ok()).unwrap_or(0)
}

pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn of(id: &str) -> Self {
        Self(format!("{TOP}/container-{id}").into())
    }

    fn set(&self, name: &str, value: &str) -> Answer<()> {
        fs::write(self.0.join(name), value).during(format_args!("set {name} to {value}"))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.join(name)).unwrap_or_default()
    }

    pub fn make(&self, limits: &[(String, String)]) -> Answer<()> {
        fs::create_dir(&self.0).during("make a cgroup")?;
        limits
            .iter()
            .try_for_each(|(name, value)| self.set(name, value))
    }

    /// With those that the container has made in it.
    pub fn remove(&self) {
        let inner = fs::read_dir(&self.0).into_iter().flatten().flatten();
        inner
            .filter(|it| it.path().is_dir())
            .for_each(|it| Self(it.path()).remove());
        let _ = fs::remove_dir(&self.0);
    }

    /// Moves this process into it.
    pub fn join(&self) -> Answer<()> {
        self.set("cgroup.procs", "0")
    }

    pub fn has_run_out_of_memory(&self) -> bool {
        figure(&self.read("memory.events"), "oom_kill") > 0
    }

    pub fn usage(&self) -> Usage {
        let (cpu, memory) = (self.read("cpu.stat"), self.read("memory.stat"));
        let alone = |name| self.read(name).trim().parse().unwrap_or(u64::MAX);
        Usage {
            usage_usec: figure(&cpu, "usage_usec"),
            user_usec: figure(&cpu, "user_usec"),
            system_usec: figure(&cpu, "system_usec"),
            memory_current: alone("memory.current"),
            memory_max: alone("memory.max"),
            anon: figure(&memory, "anon"),
            file: figure(&memory, "file"),
            inactive_file: figure(&memory, "inactive_file"),
            pids_current: alone("pids.current"),
            pids_max: alone("pids.max"),
        }
    }

    fn members(&self) -> Vec<i32> {
        self.read("cgroup.procs")
            .lines()
            .filter_map(|pid| pid.parse().ok())
            .collect()
    }

    pub fn signal_all(&self, number: i32) {
        let pids = self.members().into_iter().filter_map(Pid::from_raw);
        for process in pids.filter_map(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) {
            sys::signal(&process, number);
        }
    }

    /// Returns when none is left.
    pub fn kill_all(&self) -> Answer<()> {
        self.set("cgroup.kill", "1")
            .and_then(|()| self.await_event("populated 0"))
    }

    /// Returns when all stand still, or may go on.
    pub fn freeze(&self, is_wanted: bool) -> Answer<()> {
        let value = u8::from(is_wanted).to_string();
        self.set("cgroup.freeze", &value)
            .and_then(|()| self.await_event(&format!("frozen {value}")))
    }

    fn await_event(&self, line: &str) -> Answer<()> {
        let wait = || -> std::io::Result<()> {
            let mut events = File::open(self.0.join("cgroup.events"))?;
            loop {
                let mut text = String::new();
                events.rewind()?;
                events.read_to_string(&mut text)?;
                if text.contains(line) {
                    return Ok(());
                }
                poll(&mut [PollFd::new(&events, PollFlags::PRI)], None)?;
            }
        };
        wait().during("wait for the processes")
    }

    pub fn list(&self) -> Vec<Listed> {
        let describe = |pid| {
            let status = fs::read(format!("/proc/{pid}/status")).ok()?;
            let status = String::from_utf8_lossy(&status);
            let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
            // The pid in the container's namespace, and the effective user.
            let second = |name| field(name)?.split_whitespace().nth(1)?.parse().ok();
            Some(Listed {
                pid: second("NSpid:")?,
                uid: second("Uid:")?,
                name: field("Name:")?.trim().into(),
            })
        };
        self.members().into_iter().filter_map(describe).collect()
    }
}
