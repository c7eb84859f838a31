//! What every process of a program inherits through its environment.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;

use memory_backend::{KeyRoot, Protection};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Tells one file from another, pipes and terminals too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    /// That of an open file. It allocates nothing.
    pub fn of(file: impl AsFd) -> Option<Self> {
        let stat = rustix::fs::fstat(file).ok()?;
        Some(Self {
            device: stat.st_dev,
            inode: stat.st_ino,
        })
    }
}

/// The value of [`SETTINGS`](super::SETTINGS).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// Whether a program that cannot be protected may run.
    pub allow_unprotected: bool,
    /// The stderr of `cryptvmm exec`, where the user looks for errors. By default it is no file.
    pub stderr: FileId,
    /// Its path, if it can be opened again, and otherwise empty.
    pub stderr_path: OsString,
    /// The one process that may hold it open although it is a pipe or a socket, or else 0.
    pub stderr_holder: u32,
    /// How keys are kept.
    #[serde(skip)]
    pub protection: Protection,
    /// Whether the user expects a lock to reach the program, and so is told if none can any more.
    pub can_lock: bool,
    /// Whether it shares the server of an outer `cryptvmm exec`, and does not start with that one's size.
    pub is_nested: bool,
}

/// In hex, since a variable cannot hold every byte.
fn encode(value: &impl Serialize) -> String {
    hex::encode(postcard::to_extend(value, Vec::new()).expect("a vector has room"))
}

fn decode<T: DeserializeOwned>(text: &str) -> Option<T> {
    postcard::from_bytes(&hex::decode(text).ok()?).ok()
}

/// Orders the roots, from the weakest.
pub fn strength(root: &KeyRoot) -> u64 {
    match root {
        KeyRoot::Memory => 0,
        KeyRoot::Tpm(_) => 1,
        _ => 2,
    }
}

impl Settings {
    /// Whether a child may have the settings in `text`, which takes a root that is no weaker. It
    /// allocates nothing.
    pub fn allow_for_a_child(&self, text: &[u8]) -> bool {
        let least = strength(&self.protection.key_root);
        matches!(text, [root @ b'0'..=b'2', b',', ..] if u64::from(root - b'0') >= least)
    }

    /// As the variable holds them: the root's [`strength`], a comma, and the rest.
    pub fn to_text(&self) -> OsString {
        let it = &self.protection;
        let tpm = match &it.key_root {
            KeyRoot::Tpm(path) => path.as_os_str(),
            _ => OsStr::new(""),
        };
        let times = (it.drop_keys_after, it.rekey_after, it.seal_idle_after);
        let rest = encode(&(self, tpm, times, (it.warm_keys, it.rekey_after_seals)));
        format!("{},{rest}", strength(&it.key_root)).into()
    }

    /// The reverse of [`Self::to_text`].
    pub fn from_text(text: &OsStr) -> Option<Self> {
        let (root, rest) = text.to_str()?.split_once(',')?;
        let (mut settings, tpm, times, counts): (Self, OsString, _, _) = decode(rest)?;
        let it = &mut settings.protection;
        let roots = [KeyRoot::Memory, KeyRoot::Tpm(tpm.into()), KeyRoot::Cpu];
        it.key_root = roots.into_iter().nth(root.parse().ok()?)?;
        (it.drop_keys_after, it.rekey_after, it.seal_idle_after) = times;
        (it.warm_keys, it.rekey_after_seals) = counts;
        Some(settings)
    }
}

/// The value of [`LINK`](super::LINK): where pagers find the server behind `--api-sock`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkAddress {
    /// The socket. The same name is also an abstract one, for other users and for chroots.
    pub path: OsString,
    /// The server's user. Anybody could take an abstract name once the server has gone.
    pub user: u32,
    /// What a pager says first. Anybody can connect to an abstract name.
    pub password: u64,
}

impl LinkAddress {
    /// As the variable holds it.
    pub fn to_text(&self) -> OsString {
        encode(self).into()
    }

    /// The reverse of [`Self::to_text`].
    pub fn from_text(text: &OsStr) -> Option<Self> {
        decode(text.to_str()?)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_child_may_have_only_a_root_that_is_no_weaker() {
        let all = [KeyRoot::Memory, KeyRoot::Tpm("/t".into()), KeyRoot::Cpu].map(|root| Settings {
            protection: Protection::with_root(root),
            ..Settings::default()
        });
        for (nth, parent) in all.iter().enumerate() {
            let allows = |child: &Settings| parent.allow_for_a_child(child.to_text().as_bytes());
            assert_eq!(all.each_ref().map(allows), [0, 1, 2].map(|it| it >= nth));
            assert!(!parent.allow_for_a_child(b"") && !parent.allow_for_a_child(b"x,"));
        }
    }

    #[test]
    fn any_path_survives_the_trip_and_damaged_text_is_refused() {
        let path = OsString::from(OsStr::from_bytes(b"/a, b/1,2,\xff\n"));
        let mut protection = Protection::with_root(KeyRoot::Tpm(path.clone().into()));
        protection.warm_keys = 3.try_into().ok();
        protection.seal_idle_after = Some(Duration::from_millis(1500));
        let settings = Settings {
            protection,
            can_lock: true,
            is_nested: true,
            allow_unprotected: true,
            stderr: FileId::of(std::fs::File::open("/").unwrap()).unwrap(),
            stderr_path: path.clone(),
            stderr_holder: 7,
        };
        let plain = Settings {
            protection: Protection::with_root(KeyRoot::Cpu),
            ..Settings::default()
        };
        for settings in [settings, plain] {
            assert_eq!(Settings::from_text(&settings.to_text()), Some(settings));
        }
        let link = LinkAddress {
            path,
            user: 1000,
            password: u64::MAX,
        };
        assert_eq!(LinkAddress::from_text(&link.to_text()), Some(link));
        for damaged in ["", "/a", "1,/a", "00", "00012f01"] {
            assert_eq!(LinkAddress::from_text(damaged.as_ref()), None, "{damaged}");
            assert_eq!(Settings::from_text(damaged.as_ref()), None, "{damaged}");
        }
    }
}
