//! The engine's limits, as files of two cgroups.
//!
//! What the container may use is held in the guest. How its VM shares the host's CPUs with others is
//! set on the host. Any other limit is refused.

use oci_spec::runtime::{LinuxBlockIo, LinuxCpu, LinuxResources};

use super::sharing::refuse_any;
use crate::error::{Result, refuse};

const DEFAULT_PERIOD: usize = 100_000;
const MOST_PIDS: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Limits {
    pub(super) in_guest: Vec<(String, String)>,
    pub(super) on_host: Vec<(String, String)>,
    /// In bytes.
    pub(super) memory: Option<usize>,
    /// As many as the quota and the CPU set can keep busy.
    pub(super) cpus: Option<usize>,
}

fn positive(number: impl TryInto<usize>) -> Option<usize> {
    number.try_into().ok().filter(|&number| number > 0)
}

pub(super) fn plan(resources: Option<&LinuxResources>) -> Result<Limits> {
    let resources = resources.cloned().unwrap_or_default();
    let memory = resources.memory().unwrap_or_default();
    let cpu = resources.cpu().clone().unwrap_or_default();
    refuse_any([
        (
            "limits on the host's disks",
            resources.block_io().as_ref().is_some_and(limits_any),
        ),
        (
            "real-time CPU time",
            cpu.realtime_runtime().and_then(positive).is_some(),
        ),
    ])?;

    let period = cpu.period().and_then(positive).unwrap_or(DEFAULT_PERIOD);
    let quota = cpu.quota().and_then(positive);
    let by_quota = quota.map(|quota| quota.div_ceil(period));
    let mut limits = Limits {
        memory: memory.limit().and_then(positive),
        cpus: by_quota.into_iter().chain(cpus_in_set(&cpu)?).min(),
        ..Limits::default()
    };
    let pids = resources.pids().and_then(|pids| positive(pids.limit()));
    let text = |number: Option<usize>| number.map(|number| number.to_string());
    let list = |list: &Option<String>| list.clone().filter(|list| !list.is_empty());
    let named = [
        ("memory.max", text(limits.memory)),
        ("memory.low", text(memory.reservation().and_then(positive))),
        ("cpu.max", quota.map(|quota| format!("{quota} {period}"))),
        (
            "cpu.weight",
            text(cpu.shares().and_then(positive).map(weight)),
        ),
        ("cpuset.cpus", list(cpu.cpus())),
        ("cpuset.mems", list(cpu.mems())),
        ("pids.max", text(pids.map(|pids| pids.min(MOST_PIDS)))),
    ];
    let named = named.into_iter();
    let named = named.filter_map(|(name, value)| Some((name.to_owned(), value?)));
    for (name, value) in named.chain(resources.unified().clone().into_iter().flatten()) {
        limits.add(name, value)?;
    }
    Ok(limits)
}

impl Limits {
    fn add(&mut self, name: String, value: String) -> Result<()> {
        let (in_guest, on_host) = match name.split_once('.').filter(|_| !name.contains('/')) {
            // Programs read it, to size their pools.
            Some(("cpu", "weight")) => (true, true),
            Some(("memory" | "pids" | "cpu", _)) => (true, false),
            Some(("cpuset", _)) => (false, true),
            _ => return refuse(format_args!("a container in a VM cannot set {name:?}")),
        };
        let file = (name, value);
        self.in_guest.extend(in_guest.then(|| file.clone()));
        self.on_host.extend(on_host.then_some(file));
        Ok(())
    }
}

/// Shares go from 2 to 262144, and weights from 1 to 10000.
fn weight(shares: usize) -> usize {
    1 + (shares.clamp(2, 262_144) - 2) * 9999 / 262_142
}

fn limits_any(io: &LinuxBlockIo) -> bool {
    let throttles = [
        io.throttle_read_bps_device(),
        io.throttle_write_bps_device(),
        io.throttle_read_iops_device(),
        io.throttle_write_iops_device(),
    ];
    io.weight().and_then(positive).is_some()
        || io.weight_device().iter().flatten().next().is_some()
        || throttles.into_iter().flatten().flatten().next().is_some()
}

/// How many CPUs a list such as `0-2,7` has.
fn cpus_in_set(cpu: &LinuxCpu) -> Result<Option<usize>> {
    let Some(list) = cpu.cpus().as_deref().filter(|list| !list.is_empty()) else {
        return Ok(None);
    };
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last] = [first, last].map(|number| number.trim().parse::<u16>().ok());
        Some(usize::from(last?.checked_sub(first?)?) + 1)
    };
    match list.split(',').map(count).sum() {
        None => refuse(format_args!(
            "linux.resources.cpu.cpus: {list:?} is not a list of CPUs"
        )),
        cpus => Ok(cpus),
    }
}
