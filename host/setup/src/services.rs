//! What the package brings, for a host that has only the program: systemd's units, and the engines'
//! way to the runtime.

use std::fs;
use std::path::Path;

use control::host::VOLUMES;
use images::HOST_GUEST;
use serde_json::{Map, Value, json};

use crate::Choices;
use crate::change::Change;

macro_rules! packaged {
    ($name:literal) => {
        ($name, include_str!(concat!("../../../packaging/", $name)))
    };
}

/// Each with the folder of the link that turns it on.
const UNITS: [((&str, &str), Option<&str>); 4] = [
    (
        packaged!("cryptvmm-keyring.service"),
        Some("multi-user.target.wants"),
    ),
    (
        packaged!("cryptvmm-lock.service"),
        Some("sleep.target.requires"),
    ),
    (packaged!("cryptvmm-guest.service"), None),
    (
        packaged!("cryptvmm-guest.timer"),
        Some("timers.target.wants"),
    ),
];
const PROGRAM: &str = "/usr/bin/cryptvmm";

fn has_systemd() -> bool {
    Path::new("/run/systemd/system").exists()
}

pub(crate) fn changes(choices: &Choices) -> Vec<Change> {
    let is_packaged = Path::new("/lib/systemd/system/cryptvmm-keyring.service").exists();
    let units = (has_systemd() && !is_packaged).then(|| units(&choices.program));
    let engines = (!is_packaged).then(|| engines(&choices.program));
    let all = [units, engines, docker(), volumes(), Some(container_guest())]
        .into_iter()
        .flatten();
    all.filter_map(Change::if_any).collect()
}

pub(crate) fn note(choices: &Choices) -> Option<String> {
    let note = "systemd is not running. So run `cryptvmm lock` before each sleep, and \
                `cryptvmm oci guest --refresh` each day for the containers' kernel.";
    (!choices.is_minimal && !has_systemd()).then(|| note.into())
}

fn units(program: &Path) -> Change {
    let program = program
        .to_string_lossy()
        .replace('\\', "\\\\")
        .replace('"', "\\\"");
    let program = format!("\"{}\"", program.replace('%', "%%").replace('\n', "\\n"));
    let add = |change: Change, ((name, text), wanted_in): ((&str, &str), Option<&str>)| {
        let change = change.write(
            &format!("/etc/systemd/system/{name}"),
            &text.replace(PROGRAM, &program),
        );
        match wanted_in {
            Some(folder) => change.link(
                &format!("/etc/systemd/system/{folder}/{name}"),
                format!("../{name}"),
            ),
            None => change,
        }
    };
    let what = "add systemd's units for the keyring, for the lock before a sleep, and for the containers' kernel";
    let reload = "[ ! -d /run/systemd/system ] || systemctl daemon-reload";
    let (_, sockets) = packaged!("cryptvmm.tmpfiles");
    let change = Change::new("50-units", what).write("/etc/tmpfiles.d/cryptvmm.conf", sockets);
    let change = UNITS.into_iter().fold(change, add);
    change
        .then(
            &format!("{reload}\nsystemd-tmpfiles --create cryptvmm.conf"),
            "",
        )
        .after_undo(reload)
}

fn engines(program: &Path) -> Change {
    let (_, names_the_runtime) = packaged!("podman.conf");
    let change = Change::new(
        "51-engines",
        "let the engines find the runtime as cryptvmm-oci",
    )
    .write(
        "/etc/containers/containers.conf.d/cryptvmm.conf",
        names_the_runtime,
    );
    match Path::new("/usr/bin/cryptvmm-oci").exists() {
        true => change.optional(),
        false => change
            .link("/usr/local/bin/cryptvmm-oci", program)
            .link("/usr/local/bin/containerd-shim-cryptvmm-v2", program)
            .optional(),
    }
}

/// Docker has one file for its settings, and no folder for those of others.
fn docker() -> Option<Change> {
    const FILE: &str = "/etc/docker/daemon.json";
    let has = |program: &str| Path::new(program).exists();
    let mut settings: Map<String, Value> = match fs::metadata(FILE) {
        _ if !has("/usr/sbin/dockerd") && !has("/usr/bin/dockerd") => return None,
        Ok(about) if about.len() > 0 => control::read_json_file(FILE.as_ref()).ok()?,
        _ => Map::new(),
    };
    let runtimes = settings
        .entry("runtimes")
        .or_insert(json!({}))
        .as_object_mut()?;
    let runtime = json!({"path": "cryptvmm-oci"});
    runtimes
        .insert("cryptvmm-oci".into(), runtime)
        .is_none()
        .then_some(())?;
    let change = Change::new(
        "54-docker",
        format!("name the runtime cryptvmm-oci in {FILE}"),
    );
    let reload = "if systemctl is-active -q docker 2>/dev/null; then systemctl reload docker; fi";
    let change = change.amend(FILE, &format!("{:#}\n", Value::Object(settings)));
    Some(change.run(reload, "").after_undo(reload).optional())
}

/// Undoing it removes no volume.
fn volumes() -> Option<Change> {
    let change = Change::new(
        "53-volumes",
        format!("make {VOLUMES}, for containers' volumes"),
    );
    let undo = format!("rmdir {VOLUMES} 2>/dev/null || true");
    (!Path::new(VOLUMES).exists())
        .then(|| change.run(&format!("mkdir -p {VOLUMES}; chmod 700 {VOLUMES}"), &undo))
}

fn container_guest() -> Change {
    let what =
        format!("keep the containers' kernel in {HOST_GUEST}, and follow Debian's updates of it");
    let timer =
        |verb| format!("[ ! -d /run/systemd/system ] || systemctl {verb} cryptvmm-guest.timer");
    let change = Change::new("52-container-guest", what).optional();
    match Path::new(HOST_GUEST).exists() {
        true => change,
        false => change
            .run(
                &format!("mkdir -p {HOST_GUEST}"),
                &format!("rm -rf {HOST_GUEST}"),
            )
            .run(
                &timer("start"),
                &format!("{} 2>/dev/null || true", timer("stop")),
            ),
    }
}
