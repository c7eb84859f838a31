//! What every process of a program inherits through its environment.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use memory_backend::{KeyRoot, Protection};

/// Tells one file from another, pipes and terminals too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// Whether a program that cannot be protected may run.
    pub allow_unprotected: bool,
    /// The stderr of `cryptvmm exec`, where the user looks for errors. By default it is no file.
    pub stderr: FileId,
    /// Its path, if it can be opened again, and otherwise empty.
    pub stderr_path: PathBuf,
    /// The one process that may hold it open although it is a pipe or a socket, or else 0.
    pub stderr_holder: u32,
    /// How keys are kept.
    pub protection: Protection,
    /// Whether the server has a key page for each pager.
    pub can_lock: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            allow_unprotected: false,
            stderr: FileId::default(),
            stderr_path: PathBuf::new(),
            stderr_holder: 0,
            protection: Protection::with_root(KeyRoot::Cpu),
            can_lock: false,
        }
    }
}

/// Numbers, each followed by a comma, and then a path.
fn join(numbers: &[u64], path: &OsStr) -> OsString {
    let mut text = OsString::from(String::from_iter(numbers.iter().map(|n| format!("{n},"))));
    text.push(path);
    text
}

fn split<const N: usize>(text: &OsStr) -> Option<([u64; N], PathBuf)> {
    let mut parts = text.as_bytes().splitn(N + 1, |&byte| byte == b',');
    let mut numbers = [0; N];
    for number in &mut numbers {
        *number = u64::from_str(str::from_utf8(parts.next()?).ok()?).ok()?;
    }
    Some((numbers, OsString::from_vec(parts.next()?.into()).into()))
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

    /// As the variable holds them.
    pub fn to_text(&self) -> OsString {
        let protection = &self.protection;
        let mut paths = match &protection.key_root {
            KeyRoot::Tpm(path) => path.clone().into_os_string(),
            _ => OsString::new(),
        };
        let nanoseconds = |time: Duration| time.as_nanos().try_into().unwrap_or(u64::MAX);
        let numbers = [
            strength(&protection.key_root),
            self.allow_unprotected.into(),
            self.stderr.device,
            self.stderr.inode,
            self.stderr_holder.into(),
            self.can_lock.into(),
            protection.warm_keys.map_or(0, |limit| limit.get() as u64),
            nanoseconds(protection.drop_keys_after),
            nanoseconds(protection.rekey_after),
            protection.rekey_after_seals.get().into(),
            protection
                .seal_idle_after
                .map_or(0, |idle| nanoseconds(idle).max(1)),
            paths.len() as u64,
        ];
        paths.push(&self.stderr_path);
        join(&numbers, &paths)
    }

    /// The reverse of [`Self::to_text`].
    pub fn from_text(text: &OsStr) -> Option<Self> {
        let (
            [
                root,
                allow_unprotected,
                device,
                inode,
                holder,
                can_lock,
                rest @ ..,
            ],
            paths,
        ) = split::<12>(text)?;
        let [
            warm_keys,
            drop_keys_after,
            rekey_after,
            seals,
            idle,
            tpm_len,
        ] = rest;
        let paths = paths
            .as_os_str()
            .as_bytes()
            .split_at_checked(tpm_len.try_into().ok()?)?;
        let [tpm, stderr_path] = [paths.0, paths.1].map(|path| OsStr::from_bytes(path).into());
        let roots = [KeyRoot::Memory, KeyRoot::Tpm(tpm), KeyRoot::Cpu];
        let mut protection = Protection::with_root(roots.into_iter().nth(root.try_into().ok()?)?);
        protection.warm_keys = usize::try_from(warm_keys).ok()?.try_into().ok();
        protection.drop_keys_after = Duration::from_nanos(drop_keys_after);
        protection.rekey_after = Duration::from_nanos(rekey_after);
        protection.rekey_after_seals = u32::try_from(seals).ok()?.try_into().ok()?;
        protection.seal_idle_after = (idle > 0).then(|| Duration::from_nanos(idle));
        Some(Self {
            allow_unprotected: allow_unprotected == 1,
            stderr: FileId { device, inode },
            stderr_path,
            stderr_holder: holder.try_into().ok()?,
            protection,
            can_lock: can_lock == 1,
        })
    }
}

/// The value of [`LINK`](super::LINK): where pagers find the server behind `--api-sock`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkAddress {
    /// The socket. The same name is also an abstract one, for other users and for chroots.
    pub path: PathBuf,
    /// The server's user. Anybody could take an abstract name once the server has gone.
    pub user: u32,
    /// What a pager says first. Anybody can connect to an abstract name.
    pub password: u64,
}

impl LinkAddress {
    /// As the variable holds it.
    pub fn to_text(&self) -> OsString {
        join(&[self.user.into(), self.password], self.path.as_os_str())
    }

    /// The reverse of [`Self::to_text`].
    pub fn from_text(text: &OsStr) -> Option<Self> {
        let ([user, password], path) = split(text)?;
        let user = user.try_into().ok()?;
        Some(Self {
            path,
            user,
            password,
        })
    }
}

#[cfg(test)]
mod tests {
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
        let path = PathBuf::from(OsStr::from_bytes(b"/a, b/1,2,\xff\n"));
        let mut protection = Protection::with_root(KeyRoot::Tpm(path.clone()));
        protection.warm_keys = 3.try_into().ok();
        protection.seal_idle_after = Some(Duration::from_millis(1500));
        let settings = Settings {
            protection,
            can_lock: true,
            allow_unprotected: true,
            stderr: FileId::of(std::fs::File::open("/").unwrap()).unwrap(),
            stderr_path: path.clone(),
            stderr_holder: 7,
            ..Settings::default()
        };
        for settings in [settings, Settings::default()] {
            assert_eq!(Settings::from_text(&settings.to_text()), Some(settings));
        }
        let link = LinkAddress {
            path,
            user: 1000,
            password: u64::MAX,
        };
        assert_eq!(LinkAddress::from_text(&link.to_text()), Some(link));
        for damaged in ["", "/a", "1,/a", "1,x,/a", "4294967296,1,/a"] {
            assert_eq!(LinkAddress::from_text(damaged.as_ref()), None, "{damaged}");
        }
    }
}
