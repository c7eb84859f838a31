//! The settings of shared folders.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use virtio_devices::share::Export;

/// One virtio-fs device. What the guest writes to it is plaintext on the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShareConfig {
    /// The name by which the guest mounts it. If empty, it is `share0`, `share1` and so on.
    pub tag: String,
    /// What it shows.
    pub exports: Vec<Export>,
}

impl ShareConfig {
    /// Reads `DIR[,ro][,tag=NAME]`, in any order. Any other comma belongs to the folder's name.
    pub fn from_argument(text: &Path) -> Self {
        let (mut name, mut read_only, mut tag) = (text.as_os_str().as_bytes(), false, None);
        while let Some(comma) = name.iter().rposition(|&byte| byte == b',') {
            match &name[comma + 1..] {
                b"ro" if !read_only => read_only = true,
                [b't', b'a', b'g', b'=', given @ ..] if tag.is_none() => tag = Some(given),
                _ => break,
            }
            name = &name[..comma];
        }
        let path = OsStr::from_bytes(name).into();
        Self {
            tag: String::from_utf8_lossy(tag.unwrap_or_default()).into(),
            exports: vec![Export {
                name: None,
                path,
                read_only,
            }],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_come_in_any_order_and_other_commas_are_the_name() {
        for (text, expected) in [
            ("a,b", ("a,b", false, "")),
            ("é b,ro,tag=x", ("é b", true, "x")),
            ("a,tag=x,ro", ("a", true, "x")),
            ("a,ro,ro", ("a,ro", true, "")),
        ] {
            let ShareConfig { tag, exports } = ShareConfig::from_argument(text.as_ref());
            let path = exports[0].path.to_str().unwrap();
            assert_eq!((path, exports[0].read_only, &*tag), expected);
        }
    }
}
