//! The crate's imports point one way.

use std::fs;
use std::path::{Path, PathBuf};

/// Each module may use those before it.
const ORDER: &[&str] = &[
    "sys",
    "layout",
    "parts",
    "sandbox",
    "config",
    "disk",
    "arch",
    "error",
    "event",
    "memory",
    "legacy",
    "devices",
    "vcpu",
    "snapshot",
    "lifecycle",
    "api",
    "vm",
];

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| files_under(&entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path.into()],
    }
}

/// The lines of `source` that reach past `allowed`. A path must name its module, so one through the
/// crate's root is refused too. From this file, `depth` times `super::` is the root.
fn offences<'a>(source: &'a str, depth: usize, allowed: &[&str]) -> Vec<&'a str> {
    let is_allowed = |path: &str| {
        let module = path.split(|c: char| !c.is_alphanumeric()).next();
        module.is_some_and(|module| allowed.contains(&module))
    };
    let offends = |line: &&str| {
        let climbs_out = line.contains("use ")
            && !line.starts_with(' ')
            && line.contains(&"super::".repeat(depth));
        climbs_out || !line.split("crate::").skip(1).all(is_allowed)
    };
    let code = source.lines().filter(|line| !line.trim().starts_with("//"));
    code.filter(offends).collect()
}

#[test]
fn each_module_uses_only_those_before_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in files_under(&root) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let modules: Vec<_> = path.iter().filter(|name| *name != "mod").collect();
        if modules[0] == "lib" {
            continue;
        }
        let rank = ORDER.iter().position(|name| modules[0] == *name);
        let rank = rank.unwrap_or_else(|| panic!("{path:?} has no place in the order"));
        let source = fs::read_to_string(&file).unwrap();
        let found = offences(&source, modules.len(), &ORDER[..=rank]);
        assert!(found.is_empty(), "{path:?} reaches upwards: {found:#?}");
    }
}

#[test]
fn each_way_of_reaching_upwards_is_noticed() {
    for line in [
        "use crate::api::Api;",
        "use crate::Vm;",
        "use crate::{layout, api};",
        "use super::super::api;",
        "    let id = crate::api::DEFAULT_ID;",
    ] {
        assert_eq!(offences(line, 2, &["layout"]), [line]);
    }
    assert!(offences("use crate::layout::HOLE;\nuse super::x;", 2, &["layout"]).is_empty());
}
