//! Finds the sysctls that someone has set in this network namespace.
//!
//! The others are left to the guest, whose kernel and size are not the host's.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::PermissionsExt;
use std::{fs, io, thread};

use nix::sched::{CloneFlags, unshare};
use walkdir::{DirEntry, WalkDir};

const TOP: &str = "/proc/sys/";
const FOLDERS: [&str; 4] = ["net/core", "net/ipv4", "net/ipv6", "net/unix"];

/// Each file's path from `/proc/sys`, and its value.
type Values = BTreeMap<String, String>;

/// Those of the `interfaces` and of the whole namespace, in an order in which they can be set.
pub(super) fn changed(interfaces: &[&str]) -> io::Result<Vec<(String, String)>> {
    let in_a_new_one = || unshare(CloneFlags::CLONE_NEWNET).map(|()| read(&[]));
    let usual = thread::Builder::new().spawn(in_a_new_one)?;
    let ours = read(interfaces);
    let usual = usual.join().map_err(|_| io::ErrorKind::Other)??;
    Ok(differences(ours, &usual))
}

fn read(interfaces: &[&str]) -> Values {
    let is_wanted = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_an_interface = entry.depth() == 2 && entry.file_type().is_dir();
        match is_an_interface {
            true => ["all", "default", "lo"].contains(&&*name) || interfaces.contains(&&*name),
            // The first is the interface's own, and the second has the host's timers.
            false => name != "mtu" && name != "neigh",
        }
    };
    let value = |entry: DirEntry| {
        let mode = entry.metadata().ok()?.permissions().mode();
        let name = entry.path().strip_prefix(TOP).ok()?.to_str()?;
        let can_be_set = mode & 0o200 != 0 && entry.file_type().is_file();
        let value = can_be_set.then(|| fs::read_to_string(entry.path()).ok())??;
        Some((name.into(), value))
    };
    let walk = |folder| WalkDir::new(format!("{TOP}{folder}")).into_iter();
    let entries = FOLDERS.map(|folder| walk(folder).filter_entry(is_wanted));
    entries
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(value)
        .collect()
}

/// For `net/ipv4/conf/eth0/rp_filter`, the same with `default` in place of the interface.
fn of_any_interface(name: &str) -> Option<String> {
    let (family, rest) = name.split_once("/conf/")?;
    Some(format!("{family}/conf/default/{}", rest.split_once('/')?.1))
}

fn differences(ours: Values, usual: &Values) -> Vec<(String, String)> {
    let kind = |name: &str| of_any_interface(name).unwrap_or_else(|| name.into());
    let is_changed = |(name, value): &(&String, &String)| {
        let usual = usual.get(*name).or_else(|| usual.get(&kind(name)));
        usual.is_some_and(|usual| usual != *value)
    };
    let changed: HashSet<_> = ours
        .iter()
        .filter(is_changed)
        .map(|it| kind(it.0))
        .collect();
    // To set one for all interfaces may set it for each, so each follows with its own value.
    let mut all = Vec::from_iter(ours.into_iter().filter(|it| changed.contains(&kind(&it.0))));
    all.sort_by_key(|(name, _)| match name.split('/').nth(3) {
        None => 0,
        Some("all" | "default") => 1,
        Some(_) => 2,
    });
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_differs_is_set_for_the_namespace_then_for_all_and_then_for_each() {
        let values = |text: &str| {
            let pairs = text
                .split_whitespace()
                .map(|it| it.split_once('=').unwrap());
            Vec::from_iter(pairs.map(|(name, value)| (format!("net/ipv4/{name}"), value.into())))
        };
        let usual = "conf/all/a=0 conf/default/a=0 conf/default/b=0 same=1 z=1";
        let ours = "conf/Net/a=0 conf/Net/b=0 conf/all/a=1 conf/default/a=0 same=1 z=2 count=7";
        assert_eq!(
            differences(
                Values::from_iter(values(ours)),
                &Values::from_iter(values(usual))
            ),
            values("z=2 conf/all/a=1 conf/default/a=0 conf/Net/a=0")
        );
    }
}
