//! Names the runtime in containerd's settings, on a node of Kubernetes.
//!
//! Before version 2, a file that containerd imports replaces all settings for Kubernetes. So the lines go into its own file.

use std::fs;
use std::path::Path;

use toml::{Table, Value};

use crate::change::Change;

const FILE: &str = "/etc/containerd/config.toml";
const PACKAGED: &str = include_str!("../../../packaging/containerd.toml");
/// The plugin that has the runtimes, in versions 2 and 3 of the file.
const PLUGINS: [&str; 2] = ["io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"];

/// The file with the runtime, if it lacks that.
fn wanted() -> Result<Option<String>, String> {
    let has = |name| {
        ["/usr/bin", "/usr/local/bin"]
            .iter()
            .any(|it| Path::new(it).join(name).exists())
    };
    if !has("kubelet") || !has("containerd") {
        return Ok(None);
    }
    let now = match Path::new(FILE).exists() {
        true => fs::read_to_string(FILE).map_err(|error| error.to_string())?,
        false => String::new(),
    };
    amended(&now)
}

fn amended(now: &str) -> Result<Option<String>, String> {
    let parse = |text: &str| {
        text.parse::<Table>()
            .map_err(|error| error.message().to_owned())
    };
    let settings = Value::Table(parse(now)?);
    let (first, plugin) = match settings.get("version").and_then(Value::as_integer) {
        None if settings.get("plugins").is_none() => ("version = 2\n", PLUGINS[0]),
        Some(2) => ("", PLUGINS[0]),
        Some(3..) => ("", PLUGINS[1]),
        _ => return Err("it is of version 1".into()),
    };
    let path = ["plugins", plugin, "containerd", "runtimes"];
    let runtimes = path
        .iter()
        .try_fold(&settings, |table, name| table.get(name));
    if runtimes.is_some_and(|it| it.get("cryptvmm").is_some()) {
        return Ok(None);
    }
    let tables = PACKAGED
        .split("\n\n")
        .skip(if runtimes.is_some() { 2 } else { 1 });
    let tables = Vec::from_iter(tables).join("\n\n");
    let tables = tables.replace(PLUGINS[0], plugin);
    let text = format!("{first}{now}\n\n{tables}");
    parse(&text).map(|_| Some(text))
}

pub(crate) fn change() -> Option<Change> {
    let text = wanted().ok()??;
    let what = format!(
        "name the runtime cryptvmm in {FILE}, and restart containerd, whose containers go on"
    );
    let restart =
        "if systemctl is-active -q containerd 2>/dev/null; then systemctl restart containerd; fi";
    let change = Change::new("55-containerd", what);
    Some(
        change
            .amend(FILE, &text)
            .run(restart, "")
            .after_undo(restart)
            .optional(),
    )
}

pub(crate) fn note() -> Option<String> {
    let why = wanted().err()?;
    Some(format!(
        "{FILE} cannot be given the runtime ({why}). Merge packaging/containerd.toml into it."
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_usual_file_gets_the_runtime_once_and_keeps_all_that_it_had() {
        let runc =
            |plugin| format!("[plugins.'{plugin}'.containerd.runtimes.runc]\nruntime_type = 'own'");
        for (now, plugin, default) in [
            (String::new(), 0, "io.containerd.runc.v2"),
            (
                "root = '/x' # no version".into(),
                0,
                "io.containerd.runc.v2",
            ),
            (
                format!(
                    "version = 2\r\n[plugins.'{}'.cni]\r\nbin_dir = '/x'",
                    PLUGINS[0]
                ),
                0,
                "io.containerd.runc.v2",
            ),
            (format!("version = 2\n{}", runc(PLUGINS[0])), 0, "own"),
            (format!("version = 3\n{}", runc(PLUGINS[1])), 1, "own"),
        ] {
            let text = amended(&now).unwrap().unwrap();
            let settings: Table = text.parse().unwrap();
            let runtimes = &settings["plugins"][PLUGINS[plugin]]["containerd"]["runtimes"];
            assert_eq!(runtimes["runc"]["runtime_type"].as_str(), Some(default));
            assert_eq!(
                runtimes["cryptvmm"]["runtime_type"].as_str(),
                Some("io.containerd.cryptvmm.v2")
            );
            assert!(text.contains(&now) && settings.contains_key("version"));
            assert_eq!(amended(&text), Ok(None));
        }
        for now in ["[plugins.cri]", "version = ", "version = 2\nplugins = {}"] {
            assert!(amended(now).is_err(), "{now}");
        }
    }
}
