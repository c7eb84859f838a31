//! Finds containers under any engine, by the links to their sockets.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::{Folder, LINK_PREFIX, MONITOR_LOCK, Record, SOCKETS};
use crate::error::{Result, refuse};

/// The folders of the containers that have started, under any engine.
fn linked(sockets: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(sockets).into_iter().flatten().flatten();
    let links = entries.filter(|it| {
        it.file_name()
            .as_encoded_bytes()
            .starts_with(LINK_PREFIX.as_bytes())
    });
    links.filter_map(|link| Some(fs::read_link(link.path()).ok()?.parent()?.into()))
}

fn with_record(path: PathBuf) -> Option<(Folder, Record)> {
    let folder = Folder::open(path.parent()?, path.file_name()?.to_str()?).ok()?;
    let record = folder.read_record().ok()?;
    Some((folder, record))
}

/// Those, and the containers whose state is in `root`. One may come twice. Its status is not the present one.
pub(crate) fn all_known(root: &Path) -> impl Iterator<Item = (Folder, Record)> + use<> {
    let own = fs::read_dir(root)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    own.chain(linked(SOCKETS.as_ref())).filter_map(with_record)
}

/// The container with a VM that has the name or the id `wanted`, or whose id starts so.
pub(crate) fn find_running(wanted: &str) -> Result<Option<Folder>> {
    let all = linked(SOCKETS.as_ref()).filter_map(with_record);
    let running = all.filter(|(folder, _)| folder.is_held(MONITOR_LOCK));
    only_match(
        wanted,
        running.map(|(folder, record)| (folder.id.clone(), record.name, folder)),
    )
}

/// One of the running containers of the pod with this name.
pub(crate) fn find_in_pod(wanted: &str) -> Result<Option<Folder>> {
    let all = linked(SOCKETS.as_ref()).filter_map(with_record);
    let its = all.filter(|(folder, record)| {
        record.pod.as_deref() == Some(wanted) && folder.is_held(MONITOR_LOCK)
    });
    let pods = BTreeMap::from_iter(its.map(|(folder, _)| (folder.pod(), folder)));
    only_match(
        wanted,
        pods.into_values().map(|it| (wanted.into(), None, it)),
    )
}

/// Each of `all` has an id, and may have a name. Gives what goes with the one that is `wanted`, or else
/// with the only id that starts so.
pub(crate) fn only_match<T>(
    wanted: &str,
    all: impl Iterator<Item = (String, Option<String>, T)>,
) -> Result<Option<T>> {
    let is_exact = |(id, name, _): &(String, Option<String>, T)| {
        id == wanted || name.as_deref() == Some(wanted)
    };
    let mut found = Vec::from_iter(
        all.filter(|it| is_exact(it) || it.0.starts_with(wanted) && !wanted.is_empty()),
    );
    if found.iter().any(is_exact) {
        found.retain(is_exact);
    }
    match found.len() {
        0 | 1 => Ok(found.pop().map(|(.., one)| one)),
        count => refuse(format_args!(
            "{count} containers match {wanted:?}. Give more of the id, or its socket in {SOCKETS}."
        )),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::store::{API_SOCKET, LONGEST_ID};

    #[test]
    fn the_longest_id_has_a_link_that_can_be_connected_to() {
        let (root, id) = (tempfile::tempdir().unwrap(), "a".repeat(LONGEST_ID));
        let folder = Folder::create(root.path(), &id).unwrap();
        assert!(std::os::unix::net::SocketAddr::from_pathname(folder.link()).is_ok());
        let copy = root.path().join(folder.link().file_name().unwrap());
        symlink(folder.path.join(API_SOCKET), copy).unwrap();
        assert_eq!(Vec::from_iter(linked(root.path())), [folder.path]);
    }

    #[test]
    fn a_container_is_found_by_its_name_its_id_or_a_start_that_only_it_has() {
        let all = [
            ("web", None),
            ("web.2", None),
            ("db01", None),
            ("3f", Some("db")),
        ];
        let find = |wanted| {
            let all = all.map(|(id, name)| (id.to_owned(), name.map(String::from), id));
            only_match(wanted, all.into_iter()).map_err(|error| error.to_string())
        };
        let found = ["web", "web.2", "d", "db", "3", "", "x"].map(|wanted| find(wanted).unwrap());
        assert_eq!(
            found,
            [
                Some("web"),
                Some("web.2"),
                Some("db01"),
                Some("3f"),
                Some("3f"),
                None,
                None
            ]
        );
        assert!(find("w").unwrap_err().contains("2 containers"));
    }
}
