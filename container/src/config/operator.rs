//! The operator's file, and what it makes of a container's annotations.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use control::recipient::needs_plugin;
use serde::Deserialize;
use serde_json::Value;
use vmm::settings::{Settings, ValueError};

use super::pod::Pod;
use super::read_json;
use crate::error::{Error, Result, refuse};

const USUAL_FILE: &str = "/etc/cryptvmm/oci.json";
const PREFIX: &str = "cryptvmm.";
/// In `allow`, it stands for all that is usually allowed.
const USUAL: &str = "usual";
const VOLUME: &str = "volume.";
/// What a container may set unless the operator says otherwise: nothing that names a host path, or
/// turns off the encryption or the sandbox.
const USUALLY_ALLOWED: [&str; 20] = [
    "boot_clear_for",
    "boot_clear_pages",
    "clear_pages",
    "cpus",
    "drop_keys_after",
    "ephemeral",
    "key_root",
    "lock_to",
    "lock_unless_pinged",
    "memory",
    "output",
    "paging",
    "policy",
    "public_pages",
    "rekey_after",
    "rekey_after_seals",
    "scratch_size",
    "seal_idle_after",
    "volume.*",
    "warm_keys",
];

/// The settings that each container of a pod has for itself.
const ITS_OWN: [&str; 5] = [
    "ephemeral",
    "output",
    "plaintext",
    "scratch_size",
    "volume.*",
];

/// Why a setting cannot have a value.
#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error(transparent)]
    Value(#[from] ValueError),
    #[error("it takes a whole number")]
    Number,
    #[error("a volume's name has letters, digits and _-., with no dot first")]
    VolumeName,
    #[error("it takes a folder of the container, such as /data or /data:ro")]
    Destination,
    #[error("it takes a file of the container, such as /logs/output, or the word engine")]
    Output,
    #[error("{} has no \"volumes\", which says where they are", .0.display())]
    NoVolumes(PathBuf),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Operator {
    #[serde(skip)]
    file: PathBuf,
    defaults: BTreeMap<String, Value>,
    fixed: BTreeMap<String, Value>,
    allow: Option<Vec<String>>,
    pub(super) volumes: Option<Volumes>,
    pub(super) scratch_folder: Option<PathBuf>,
    pub(super) guest: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Volumes {
    folder: PathBuf,
    pub(super) identity: Option<PathBuf>,
    pub(super) passphrase_file: Option<PathBuf>,
    /// The volumes that pods may name, by `NAMESPACE/NAME`. `*` ends a prefix, on either side.
    pods: BTreeMap<String, Vec<String>>,
}

/// Those that the host's keyring opens.
impl Default for Volumes {
    fn default() -> Self {
        Self {
            folder: control::host::VOLUMES.into(),
            identity: None,
            passphrase_file: None,
            pods: BTreeMap::new(),
        }
    }
}

/// The settings of one container.
#[derive(Default)]
pub(super) struct Choices {
    pub(super) settings: Settings,
    pub(super) memory: Option<usize>,
    pub(super) cpus: Option<usize>,
    pub(super) scratch_size: Option<usize>,
    /// The writable mounts whose writes need not last. `/` is the root's own.
    pub(super) ephemeral: Vec<PathBuf>,
    /// Those whose writes reach the host as they are.
    pub(super) plaintext: Vec<PathBuf>,
    /// The container's file that gets its output.
    pub(super) output: Option<PathBuf>,
    pub(super) volumes: Vec<Volume>,
    /// The annotations that concern the whole VM.
    pub(super) for_the_vm: BTreeMap<String, String>,
}

impl Choices {
    pub(super) fn is_ephemeral(&self, mount: &Path) -> bool {
        self.ephemeral.iter().any(|chosen| chosen == mount)
    }

    pub(super) fn is_plaintext(&self, mount: &Path) -> bool {
        self.plaintext.iter().any(|chosen| chosen == mount)
    }
}

pub(super) struct Volume {
    pub(super) file: PathBuf,
    pub(super) destination: PathBuf,
    pub(super) read_only: bool,
}

/// One spelling for each setting, so that no other gets past `allow` or `fixed`.
fn canonical(name: &str) -> String {
    let name = name.strip_prefix(PREFIX).unwrap_or(name);
    match name.to_ascii_lowercase().replace('-', "_") {
        _ if name.starts_with(VOLUME) => name.into(),
        lowered if lowered == "pages" => "clear_pages".into(),
        lowered if lowered.starts_with(VOLUME) => format!("{VOLUME}{}", &name[VOLUME.len()..]),
        lowered => lowered,
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == pattern,
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(values) => values.iter().map(text).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

impl Operator {
    pub(super) fn load(chosen: Option<&Path>) -> Result<Self> {
        let file = chosen.unwrap_or(USUAL_FILE.as_ref());
        let is_absent = chosen.is_none()
            && file
                .symlink_metadata()
                .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound);
        let mut operator: Self = if is_absent {
            Self::default()
        } else {
            read_json(file)?
        };
        operator.file = file.into();
        if control::host::is_set_up() {
            operator.volumes.get_or_insert_default();
        }
        let mut paths = vec![operator.scratch_folder.as_ref(), operator.guest.as_ref()];
        if let Some(volumes) = &operator.volumes {
            paths.extend([
                Some(&volumes.folder),
                volumes.identity.as_ref(),
                volumes.passphrase_file.as_ref(),
            ]);
        }
        if let Some(path) = paths.into_iter().flatten().find(|path| path.is_relative()) {
            return refuse(format_args!(
                "{}: {path:?} must be an absolute path",
                file.display()
            ));
        }
        Ok(operator)
    }

    fn allows(&self, name: &str) -> bool {
        let matches = |pattern: &str| matches(&canonical(pattern), name);
        let is_usual = USUALLY_ALLOWED.into_iter().any(matches);
        let admits = |pattern: &String| matches(pattern) || pattern == USUAL && is_usual;
        self.allow
            .as_ref()
            .map_or(is_usual, |patterns| patterns.iter().any(admits))
    }

    /// Whoever can make a pod is not trusted with the host, so a pod has only the volumes given to it.
    fn check_given(&self, volume: &str, pod: &Pod, place: &str) -> Result<()> {
        let grants = self.volumes.iter().flat_map(|volumes| &volumes.pods);
        let has_it = |pod: &&String| {
            let its = grants.clone().filter(|(pattern, _)| matches(pattern, pod));
            its.flat_map(|(_, volumes)| volumes)
                .any(|pattern| matches(pattern, volume))
        };
        match pod.names.iter().find(|pod| !has_it(pod)) {
            None => Ok(()),
            Some(pod) => refuse(format_args!(
                "{place}: the operator has not given this volume to this pod. To give it, add \
                 \"pods\": {{{pod:?}: [{volume:?}]}} to \"volumes\" in {}.",
                self.file.display()
            )),
        }
    }

    pub(super) fn settle(
        &self,
        annotations: &BTreeMap<String, String>,
        pod: &Pod,
    ) -> Result<Choices> {
        let file = self.file.display();
        let section = |title: &str, values: &BTreeMap<String, Value>| -> BTreeMap<_, _> {
            let placed = |(name, value): (&String, _)| {
                (
                    canonical(name),
                    (text(value), format!("{file}: {title}.{name}")),
                )
            };
            values.iter().map(placed).collect()
        };
        let (mut all, fixed) = (
            section("defaults", &self.defaults),
            section("fixed", &self.fixed),
        );
        let mut choices = Choices::default();
        for (key, value) in annotations
            .iter()
            .filter(|(key, _)| key.starts_with(PREFIX))
        {
            let (name, place) = (canonical(key), format!("annotation {key:?}"));
            // A misspelt name is told as that, and not as one that is forbidden.
            self.set(&mut Choices::default(), &name, value, &place)?;
            match fixed.get(&name) {
                Some((theirs, _)) if theirs == value => {}
                Some(_) => return refuse(format_args!("{place}: {file} fixes this setting")),
                None if name == "boot_clear_pages" && fixed.contains_key("clear_pages") => {
                    return refuse(format_args!(
                        "{place}: {file} fixes clear_pages, which this would override"
                    ));
                }
                // Whoever can make a container is not trusted to have root run a program.
                None if name == "lock_to" && value.split(',').any(needs_plugin) => {
                    return refuse(format_args!(
                        "{place}: only {file} can name a recipient that needs a plugin"
                    ));
                }
                None if self.allows(&name) => {
                    if let Some(volume) = name.strip_prefix(VOLUME) {
                        self.check_given(volume, pod, &place)?;
                    }
                    if !ITS_OWN.iter().any(|it| matches(it, &name)) {
                        choices.for_the_vm.insert(name.clone(), value.clone());
                    }
                    all.insert(name, (value.clone(), place));
                }
                None => {
                    return refuse(format_args!(
                        "{place}: a container may not set this. The operator can allow it in {file}, as with \
                         \"allow\": [{USUAL:?}, {name:?}]."
                    ));
                }
            }
        }
        all.extend(fixed);
        for (name, (value, place)) in &all {
            self.set(&mut choices, name, value, place)?;
        }
        Ok(choices)
    }

    fn set(&self, choices: &mut Choices, name: &str, value: &str, place: &str) -> Result<()> {
        let set = self.try_to_set(choices, name, value);
        set.map_err(|problem| Error::Refused(format!("{place}: {problem}")))
    }

    fn try_to_set(&self, choices: &mut Choices, name: &str, value: &str) -> Result<(), Problem> {
        let size = || vmm::parse_size(value).map_err(ValueError::from);
        let places = || value.split([':', ',']).map(PathBuf::from).collect();
        match name {
            "memory" => choices.memory = Some(size()?),
            "scratch_size" => choices.scratch_size = Some(size()?),
            "cpus" => choices.cpus = Some(value.parse().map_err(|_| Problem::Number)?),
            "ephemeral" => choices.ephemeral = places(),
            "plaintext" => choices.plaintext = places(),
            "output" if value.starts_with('/') => choices.output = Some(value.into()),
            "output" if value == "engine" => choices.output = None,
            "output" => return Err(Problem::Output),
            _ if name.starts_with(VOLUME) => {
                let volume = self.volume(&name[VOLUME.len()..], value)?;
                choices.volumes.push(volume);
            }
            _ => {
                let value = (!value.is_empty()).then_some(value.as_ref());
                let mut set = choices.settings.set(name, value);
                if let Err(ValueError::Unknown(names)) = &mut set {
                    names.extend(
                        "memory cpus scratch_size ephemeral plaintext output volume.NAME"
                            .split(' '),
                    );
                }
                set?;
            }
        }
        Ok(())
    }

    fn volume(&self, name: &str, value: &str) -> Result<Volume, Problem> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
        if name.is_empty() || name.starts_with('.') || !name.chars().all(is_plain) {
            return Err(Problem::VolumeName);
        }
        let read_only = value.strip_suffix(":ro");
        let destination = PathBuf::from(read_only.or(value.strip_suffix(":rw")).unwrap_or(value));
        if destination.is_relative() || destination.parent().is_none() {
            return Err(Problem::Destination);
        }
        let lacking = || Problem::NoVolumes(self.file.clone());
        let folder = &self.volumes.as_ref().ok_or_else(lacking)?.folder;
        Ok(Volume {
            file: folder.join(format!("{name}.img")),
            destination,
            read_only: read_only.is_some(),
        })
    }
}
