//! The crate's imports point one way, and its `unsafe` lies in one folder.

use std::collections::BTreeMap;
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

/// A module, as the names on the way to it.
type Module = Vec<String>;

/// The paths that a tree such as `a::{b, c::{d, e}}` stands for.
fn paths_of(tree: &str) -> Vec<Module> {
    let (mut paths, mut path, mut groups) = (Vec::new(), Module::new(), Vec::new());
    for piece in tree.split_inclusive(['{', ',', '}']) {
        path.extend(words(piece).map(String::from));
        if piece.ends_with('{') {
            groups.push(path.len());
            continue;
        }
        paths.push(path.clone());
        groups.pop_if(|_| piece.ends_with('}'));
        path.truncate(groups.last().copied().unwrap_or(0));
    }
    paths
}

/// What a module imports or exports, each by its path from the crate's root.
fn imports(module: &Module, source: &str) -> Vec<Module> {
    let product = source.split("#[cfg(test)]\nmod tests").next().unwrap();
    let code = product
        .lines()
        .filter(|line| !line.trim().starts_with("//"));
    let code = format!(" {}", Vec::from_iter(code).join(" "));
    let trees = code.split(" use ").skip(1);
    let paths = trees.flat_map(|rest| paths_of(rest.split(';').next().unwrap()));
    let from_the_root = |path: Module| {
        let mut whole = module.clone();
        for name in path {
            match name.as_str() {
                "crate" => whole.clear(),
                "super" => drop(whole.pop()),
                _ => whole.push(name),
            }
        }
        whole
    };
    paths.map(from_the_root).collect()
}

/// The modules that are on a circle of imports, or import one that is.
fn circling(sources: &BTreeMap<Module, String>) -> Vec<&Module> {
    let exports = imports(&Module::new(), &sources[&Module::new()]);
    let home = |path: &Module| {
        let export = exports.iter().find(|export| export.last() == path.first());
        let path = export.unwrap_or(path);
        let homes = sources.keys().filter(|module| path.starts_with(module));
        homes.max_by_key(|module| module.len()).unwrap()
    };
    let mut left = BTreeMap::new();
    for (module, source) in sources.iter().skip(1) {
        let mut used = Vec::from_iter(imports(module, source).iter().map(home));
        used.retain(|other| *other != module && !other.iter().any(|name| name == HOOKS));
        left.insert(module, used);
    }
    while let Some((&leaf, _)) =
        (left.iter()).find(|(_, used)| !used.iter().any(|it| left.contains_key(it)))
    {
        left.remove(leaf);
    }
    left.into_keys().collect()
}

#[test]
fn no_file_imports_one_that_leads_back_to_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = BTreeMap::new();
    for file in files_under(&root) {
        let path = file.strip_prefix(&root).unwrap().to_str().unwrap();
        let names = words(path).filter(|name| !["lib", "mod", "rs"].contains(name));
        let module = Module::from_iter(names.map(String::from));
        sources.insert(module, fs::read_to_string(&file).unwrap());
    }
    assert_eq!(circling(&sources), [] as [&Module; 0]);

    // The control.
    let table = sources.get_mut(&paths_of("space::table")[0]).unwrap();
    table.insert_str(0, "use crate::{Fatal, space::{kept, pages::Pages}};\n");
    assert!(circling(&sources).contains(&&paths_of("space::pages")[0]));
}

#[test]
fn unsafe_is_forbidden_outside_sys() {
    let lib = include_str!("../src/lib.rs").replace("pub mod", "mod");
    for module in words(ORDER).filter(|module| *module != "sys") {
        let forbidden = format!("#[forbid(unsafe_code)]\nmod {module};");
        assert!(lib.contains(&forbidden), "{module}");
    }
}
