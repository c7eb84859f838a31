//! Which root a memory gets. A weaker one than the CPU's is only ever chosen by name.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::SetupError;
use crate::sys::is_setuid;
use crate::sys::key_device::KeyDevice;

/// The variable that chooses the root.
pub const KEY_ROOT_VARIABLE: &str = "CRYPTVMM_KEY_ROOT";
/// The operator's choices, for programs that get no environment.
pub const HOST_FILE: &str = "/etc/cryptvmm/host.json";
/// The usual TPM: the kernel's resource manager.
pub const TPM: &str = "/dev/tpmrm0";
const TPM_VARIABLE: &str = "CRYPTVMM_TPM";
const LONGEST_FILE: u64 = 1 << 20;

/// Where the root, from which all section keys are derived, is kept.
///
/// In JSON it is only its name, and a TPM is read back as [the usual one](Self::usual_tpm).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "&str", try_from = "String")]
pub enum KeyRoot {
    /// Whichever [`Self::settle`] finds. A memory that has been made never has this one.
    #[default]
    OfTheHost,
    /// Shielded: it is the hash of a 16 KiB prekey, so that slight decay destroys it.
    Memory,
    /// In the null hierarchy of the TPM 2.0 at this path: a device, or a simulator's Unix socket
    /// or loopback `ADDRESS:PORT`.
    Tpm(PathBuf),
    /// In the CPUs' debug registers, where the kernel module `cryptvmm_key` keeps it. A caller that
    /// cannot open that module's device hands it over with
    /// [`use_key_device`](crate::host::use_key_device).
    Cpu,
}

/// A word that names no root.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a root. Give cpu, tpm or memory.")]
pub struct NotARoot(String);

impl TryFrom<String> for KeyRoot {
    type Error = NotARoot;

    fn try_from(name: String) -> Result<Self, NotARoot> {
        match name.trim().to_ascii_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "memory" => Ok(Self::Memory),
            "tpm" => Ok(Self::usual_tpm()),
            _ => Err(NotARoot(name)),
        }
    }
}

/// Its name.
impl From<KeyRoot> for &'static str {
    fn from(root: KeyRoot) -> Self {
        match root {
            KeyRoot::OfTheHost => "the host's",
            KeyRoot::Memory => "memory",
            KeyRoot::Tpm(_) => "tpm",
            KeyRoot::Cpu => "cpu",
        }
    }
}

impl KeyRoot {
    /// In the TPM at [`TPM`].
    pub fn usual_tpm() -> Self {
        Self::Tpm(TPM.into())
    }

    /// The root to use: this one if it names a place, else [the host's choice](Self::chosen), else
    /// the CPU. If that is the CPU and this process cannot have it, there is none.
    pub fn settle(&self) -> Result<Self, SetupError> {
        let named = match self {
            Self::OfTheHost => Self::chosen()?,
            named => Some(named.clone()),
        };
        let in_the_cpu = || KeyDevice::open().map(|_| Self::Cpu);
        match named {
            None => in_the_cpu().map_err(SetupError::NoRoot),
            Some(Self::Cpu) => in_the_cpu().map_err(SetupError::CpuRoot),
            Some(weaker) => Ok(weaker),
        }
    }

    /// The root that `CRYPTVMM_KEY_ROOT` names, or else `/etc/cryptvmm/host.json`, if either does.
    /// A setuid program heeds only the file.
    pub fn chosen() -> Result<Option<Self>, SetupError> {
        let variable = |name: &str| std::env::var_os(name).filter(|_| !is_setuid());
        chosen_by(variable, HOST_FILE.as_ref())
    }
}

/// What [`HOST_FILE`] says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object such as {\"key_root\": \"tpm\"}"
)]
pub struct HostFile {
    /// The name of the root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_root: Option<String>,
    /// The TPM, if it is not the usual one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tpm: Option<PathBuf>,
    /// The period of the dead man's lock of the whole host, such as `10m`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock_unless_pinged: Option<String>,
}

impl HostFile {
    /// Reads it. One that is absent or empty chooses nothing.
    pub fn read() -> Result<Self, SetupError> {
        read(HOST_FILE.as_ref()).map_err(|problem| refusal(HOST_FILE, problem))
    }
}

fn chosen_by(
    variable: impl Fn(&str) -> Option<OsString>,
    file: &Path,
) -> Result<Option<KeyRoot>, SetupError> {
    let variable = |name| variable(name).filter(|value| !value.is_empty());
    let in_file = || read(file).map_err(|problem| refusal(file.display(), problem));
    let (name, place): (String, String) = match variable(KEY_ROOT_VARIABLE) {
        Some(name) => (name.to_string_lossy().into(), KEY_ROOT_VARIABLE.into()),
        None => match in_file()?.key_root {
            Some(name) => (name, format!("{}: key_root", file.display())),
            None => return Ok(None),
        },
    };
    let root = KeyRoot::try_from(name).map_err(|problem| refusal(place, problem))?;
    Ok(Some(match (root, variable(TPM_VARIABLE)) {
        (KeyRoot::Tpm(_), Some(path)) => KeyRoot::Tpm(path.into()),
        (KeyRoot::Tpm(usual), None) => KeyRoot::Tpm(in_file()?.tpm.unwrap_or(usual)),
        (root, _) => root,
    }))
}

fn refusal(place: impl ToString, problem: impl ToString) -> SetupError {
    let (place, problem) = (place.to_string(), problem.to_string());
    SetupError::Choice { place, problem }
}

/// A file that is absent or empty chooses nothing.
fn read(path: &Path) -> io::Result<HostFile> {
    let mut bytes = Vec::new();
    let whole = File::open(path).and_then(|it| it.take(LONGEST_FILE + 1).read_to_end(&mut bytes));
    match whole {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
        Ok(len) if len as u64 > LONGEST_FILE => return Err(io::Error::other("it is over 1 MiB")),
        Ok(_) => {}
    }
    let text = str::from_utf8(&bytes)
        .map_err(|_| io::Error::other("it is not UTF-8. Save it as that."))?;
    match text.trim_start_matches('\u{feff}') {
        blank if blank.trim().is_empty() => Ok(HostFile::default()),
        json => Ok(serde_json::from_str(json)?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(variables: &[(&str, &str)], file: Option<&[u8]>) -> Result<Option<KeyRoot>, String> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("host.json");
        if let Some(bytes) = file {
            std::fs::write(&path, bytes).unwrap();
        }
        let variable = |name: &str| Some(variables.iter().find(|it| it.0 == name)?.1.into());
        chosen_by(variable, &path).map_err(|error| error.to_string())
    }

    #[test]
    fn the_variable_overrides_the_file_however_that_was_saved() {
        let tpm = |path: &str| Ok(Some(KeyRoot::Tpm(path.into())));
        let file =
            Some("\u{feff}{\r\n \"key_root\": \"tpm\",\r\n \"tpm\": \"/é\"\r\n}\r\n".as_bytes());
        assert_eq!(chosen(&[], file), tpm("/é"));
        assert_eq!(chosen(&[(KEY_ROOT_VARIABLE, "")], file), tpm("/é"));
        assert_eq!(chosen(&[(TPM_VARIABLE, "/a")], file), tpm("/a"));
        assert_eq!(chosen(&[(KEY_ROOT_VARIABLE, "tpm")], None), tpm(TPM));
        for (name, root) in [("Memory\r", KeyRoot::Memory), ("cpu", KeyRoot::Cpu)] {
            assert_eq!(chosen(&[(KEY_ROOT_VARIABLE, name)], file), Ok(Some(root)));
        }
        for silent in [None, Some(&b""[..]), Some(b"{}\n")] {
            assert_eq!(chosen(&[], silent), Ok(None));
        }
    }

    #[test]
    fn a_choice_that_cannot_be_read_is_refused_with_its_place() {
        let error = chosen(&[(KEY_ROOT_VARIABLE, "ram")], None).unwrap_err();
        assert!(error.starts_with("CRYPTVMM_KEY_ROOT: \"ram\" is not a root"));
        for (file, cause) in [
            (&br#"{"key_root": "ram"}"#[..], "key_root: \"ram\" is not"),
            (br#"{"keyroot": "tpm"}"#, "unknown field `keyroot`"),
            (br#""tpm""#, "an object such as"),
            (b"{", "line 1"),
            (b"\xff\xfe{\0}\0", "UTF-8"),
            (&vec![b' '; 2 << 20], "1 MiB"),
        ] {
            let error = chosen(&[], Some(file)).unwrap_err();
            assert!(
                error.contains("host.json: ") && error.contains(cause),
                "{error}"
            );
        }
    }
}
