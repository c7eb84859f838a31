//! The crate's imports point one way, and its `unsafe` lies in one folder.

use std::fs;
use std::path::{Path, PathBuf};

/// Each module may use those before it.
const ORDER: &str = "error units stats sys crypt policy memory region host space";
/// And so may each part of `region`.
const REGION: &str = "gate mover pool clear wipe steps recency trace evictor pager accessor \
                      resize rekey keeper lock save watch config engine encrypted hooks model";
/// What only tests build may be used anywhere.
const HOOKS: &str = "hooks";

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| files_under(&entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path.into()],
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    words.filter(|word| !word.is_empty())
}

/// The name that follows each `prefix` in the code, and every name of a group that does.
fn names_after(prefix: &str, source: &str) -> Vec<String> {
    let code = source.lines().filter(|line| !line.trim().starts_with("//"));
    let code: String = code.collect();
    let paths = code.split(prefix).skip(1).flat_map(|rest| {
        let group = rest.strip_prefix('{').and_then(|g| g.split('}').next());
        group.map_or(vec![rest], |group| group.split(',').collect())
    });
    let names = paths.filter_map(|path| words(path).next());
    names.map(String::from).collect()
}

/// The module that defines what `crate::name` stands for.
fn home_of(name: &str) -> &str {
    let exports = include_str!("../src/lib.rs").split("pub use ").skip(1);
    let mut exports = exports.filter_map(|export| export.split(';').next());
    match exports.find(|export| words(export).skip(1).any(|word| word == name)) {
        Some(export) if !words(ORDER).any(|module| module == name) => words(export).next().unwrap(),
        _ => name,
    }
}

fn is_above(order: &str, used: &str, user: &str) -> bool {
    let rank = |name| words(order).position(|module| module == name);
    let user = rank(user).unwrap_or_else(|| panic!("{user} has no place in the order"));
    rank(used).is_some_and(|used| used > user)
}

/// What the `source` of the module at `path` uses, and may not.
fn offences(path: &[&str], source: &str) -> Vec<String> {
    let mut from_root = names_after("crate::", source);
    from_root.extend(names_after(&"super::".repeat(path.len()), source));
    from_root.retain(|name| name != HOOKS && is_above(ORDER, home_of(name), path[0]));
    let mut from_region = Vec::new();
    if let ["region", part, ..] = path {
        from_region.extend(names_after("region::", source));
        from_region.extend(names_after(&"super::".repeat(path.len() - 1), source));
        from_region.retain(|name| is_above(REGION, name, part));
    }
    [from_root, from_region].concat()
}

#[test]
fn each_module_uses_only_those_before_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in files_under(&root) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let names = path.iter().map(|name| name.to_str().unwrap());
        let modules: Vec<_> = names.filter(|name| *name != "mod").collect();
        if modules != ["lib"] {
            let found = offences(&modules, &fs::read_to_string(&file).unwrap());
            assert!(found.is_empty(), "{path:?} reaches upwards: {found:?}");
        }
    }
}

#[test]
fn each_way_of_reaching_upwards_is_noticed() {
    for (path, line) in [
        (["crypt", "cipher"], "use crate::region::pool::Pool;"),
        (["crypt", "cipher"], "use crate::{\nFatal,\nConfig,\n};"),
        (["crypt", "cipher"], "use super::super::policy;"),
        (["policy", "plan"], "let swap = crate::host::has_swap();"),
        (["region", "pool"], "use super::pager::Pager;"),
        (["region", "pool"], "use crate::region::{gate, pager};"),
    ] {
        assert_eq!(offences(&path, line).len(), 1, "{line}");
    }
    let downwards = "use crate::{Fatal, sys};\nuse super::gate::Gate;";
    assert!(offences(&["region", "pool"], downwards).is_empty());
}

#[test]
fn unsafe_is_forbidden_outside_sys() {
    let lib = include_str!("../src/lib.rs").replace("pub mod", "mod");
    // `Space::new` is an `unsafe fn`, for its caller vouches for a whole address space.
    for module in words(ORDER).filter(|module| !["sys", "space"].contains(module)) {
        let forbidden = format!("#[forbid(unsafe_code)]\nmod {module};");
        assert!(lib.contains(&forbidden), "{module}");
    }
}
