//! The cgroup that has the container's processes, and holds them to its limits.

use std::fs::{self, File};
use std::io::{Read, Seek};

use container_protocol::Listed;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::error::{Answer, During};
use crate::sys;

const FOLDER: &str = "/sys/fs/cgroup/container";

fn set(name: &str, value: &str) -> Answer<()> {
    fs::write(format!("{FOLDER}/{name}"), value).during(format_args!("set {name} to {value}"))
}

pub fn make(limits: &[(String, String)]) -> Answer<()> {
    fs::create_dir(FOLDER).during("make a cgroup")?;
    set("../cgroup.subtree_control", "+cpu +memory +pids")?;
    limits.iter().try_for_each(|(name, value)| set(name, value))
}

/// Moves this process into it.
pub fn join() -> Answer<()> {
    set("cgroup.procs", "0")
}

pub fn has_run_out_of_memory() -> bool {
    let events = fs::read_to_string(format!("{FOLDER}/memory.events")).unwrap_or_default();
    let mut kills = events.lines().filter_map(|it| it.strip_prefix("oom_kill "));
    kills.any(|count| count != "0")
}

fn members() -> Vec<i32> {
    let list = fs::read_to_string(format!("{FOLDER}/cgroup.procs")).unwrap_or_default();
    list.lines().filter_map(|pid| pid.parse().ok()).collect()
}

pub fn signal_all(number: i32) {
    let pids = members().into_iter().filter_map(Pid::from_raw);
    for process in pids.filter_map(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) {
        sys::signal(&process, number);
    }
}

/// Returns when none is left.
pub fn kill_all() -> Answer<()> {
    set("cgroup.kill", "1")?;
    let wait = || -> std::io::Result<()> {
        let mut events = File::open(format!("{FOLDER}/cgroup.events"))?;
        loop {
            let mut text = String::new();
            events.rewind()?;
            events.read_to_string(&mut text)?;
            if text.contains("populated 0") {
                return Ok(());
            }
            poll(&mut [PollFd::new(&events, PollFlags::PRI)], None)?;
        }
    };
    wait().during("wait for the processes to end")
}

pub fn list() -> Vec<Listed> {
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
    members().into_iter().filter_map(describe).collect()
}
