//! What CONTRIBUTING.md says of the source: imports point one way, and `unsafe` lies in `sys`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// A module's path from its crate's root.
type Module = Vec<String>;
/// The code of each module, without its comments and its tests.
type Crate = BTreeMap<Module, String>;

fn files_under(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else {
        return vec![path.into()];
    };
    let below = entries.flat_map(|entry| files_under(&entry.unwrap().path()));
    below.collect()
}

fn crates() -> Vec<(&'static str, Crate)> {
    let manifest = include_str!("../../../Cargo.toml");
    let members = manifest.split("members = [").nth(1).unwrap();
    let members = members.split(']').next().unwrap().split('"');
    let read = |member| {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let root = root.join(member).join("src");
        let module = |file: PathBuf| {
            let path = file.strip_prefix(&root).unwrap().with_extension("");
            let names = path.iter().map(|name| name.to_str().unwrap().to_owned());
            let names = names.filter(|name| !["mod", "lib", "main"].contains(&&**name));
            let text = fs::read_to_string(&file).unwrap();
            let lines = text
                .split("#[cfg(test)]\nmod tests {")
                .next()
                .unwrap()
                .lines();
            let code = lines.filter(|line| !line.trim().starts_with("//"));
            (names.collect(), Vec::from_iter(code).join("\n"))
        };
        let is_code = |file: &PathBuf| {
            file.extension().is_some_and(|end| end == "rs") && !file.ends_with("tests.rs")
        };
        let files = files_under(&root).into_iter().filter(is_code);
        (member, files.map(module).collect())
    };
    let is_product = |name: &&str| *name != "benches" && !name.contains("/tests/");
    let names = members.skip(1).step_by(2);
    names.filter(is_product).map(read).collect()
}

/// Each path in `code`. A `use` with braces gives one for each name in them.
fn paths(code: &str) -> Vec<Vec<&str>> {
    let (mut all, mut open, mut path) = (Vec::new(), Vec::<Vec<&str>>::new(), Vec::new());
    let mut rest = code;
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|c: char| !c.is_alphanumeric() && c != '_');
        let word = word.unwrap_or(rest.len());
        let len = if word > 0 {
            if path.is_empty() {
                path = open.last().cloned().unwrap_or_default();
            }
            path.push(&rest[..word]);
            word
        } else if rest.starts_with("::{") {
            open.push(std::mem::take(&mut path));
            3
        } else if rest.starts_with("::") {
            2
        } else {
            all.push(std::mem::take(&mut path));
            if first == '}' {
                open.pop();
            }
            first.len_utf8()
        };
        rest = &rest[len..];
    }
    all.retain(|path| path.len() > 1);
    all
}

/// The module that defines what `path` names, through any re-exports.
fn home(modules: &Crate, from: &Module, path: &[&str]) -> Option<Module> {
    let child = |parent: &Module, name: &str| {
        Some([&parent[..], &[name.into()]].concat()).filter(|it| modules.contains_key(it))
    };
    if !["crate", "super"].contains(&path[0]) {
        child(from, path[0])?;
    }
    let mut at = from.clone();
    for &name in path {
        match (name, child(&at, name)) {
            ("crate", _) => at.clear(),
            ("super", _) => drop(at.pop()),
            (_, Some(below)) => at = below,
            _ => {
                let uses = modules[&at].split("use ").skip(1);
                let uses = uses.flat_map(|rest| paths(rest.split_inclusive(';').next().unwrap()));
                let mut exports = uses.filter(|path| name != "self" && path.last() == Some(&name));
                let export = exports.next().and_then(|path| home(modules, &at, &path));
                return export.or(Some(at));
            }
        }
    }
    Some(at)
}

/// The modules that reach themselves by way of their siblings, each with all that is below it.
fn in_circles(modules: &Crate) -> Vec<String> {
    let mut uses = BTreeMap::<Module, BTreeSet<Module>>::new();
    for (user, code) in modules {
        for used in paths(code).iter().filter_map(|it| home(modules, user, it)) {
            if let Some(at) = user.iter().zip(&used).position(|(a, b)| a != b) {
                let of_user = uses.entry(user[..=at].into()).or_default();
                of_user.insert(used[..=at].into());
            }
        }
    }
    let reaches_itself = |start: &&Module| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![*start]);
        while let Some(module) = next.pop() {
            let used = uses.get(module).into_iter().flatten();
            next.extend(used.filter(|used| seen.insert(*used)));
        }
        seen.contains(start)
    };
    let found = uses.keys().filter(reaches_itself);
    found.map(|module| module.join("/")).collect()
}

#[test]
fn no_modules_import_each_other() {
    for (name, modules) in crates() {
        assert_eq!(in_circles(&modules), [""; 0], "in {name}");
    }
}

#[test]
fn each_way_of_closing_a_circle_is_noticed() {
    let with = |code: &str| {
        let modules = [
            (&[][..], "pub use a::{A, Other};"),
            (&["a"], "use crate::b::c::C;"),
            (&["b"], ""),
            (&["b", "c"], code),
        ];
        let own = |(path, code): (&[&str], &str)| {
            (path.iter().map(|&it| it.into()).collect(), code.into())
        };
        in_circles(&modules.map(own).into())
    };
    for code in [
        "use crate::a::A;",
        "use crate::A;",
        "use crate::{b::{self}, a};",
        "use super::super::a;",
        "let a = crate::a::make();",
    ] {
        assert_eq!(with(code), ["a", "b"], "{code}");
    }
    assert_eq!(with("use super::B; use std::a;"), [""; 0]);
}

#[test]
fn unsafe_blocks_lie_only_in_modules_named_sys() {
    let mut found = Vec::new();
    for (name, modules) in crates() {
        for (module, code) in &modules {
            let blocks = code.matches("unsafe {").count();
            let is_in_sys = module.iter().any(|name| name == "sys");
            assert!(is_in_sys || blocks == 0, "{name}: {}", module.join("/"));
            found.push(blocks);
        }
    }
    assert!(found.iter().sum::<usize>() > 50, "the control");
}
