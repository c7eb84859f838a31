//! Shows the host one small file of a container that runs.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use container_protocol::Seen;

const MOST: u64 = 1 << 20;

/// The calling thread is in the container.
pub fn at(path: &str) -> io::Result<Seen> {
    let (about, mut content) = (fs::symlink_metadata(path)?, Vec::new());
    if about.is_file() {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?;
        file.take(MOST).read_to_end(&mut content)?;
    } else if about.is_symlink() {
        content = fs::read_link(path)?.into_os_string().into_vec();
    } else if about.is_dir() && (path.starts_with("/proc") || path.starts_with("/dev")) {
        for entry in fs::read_dir(path)? {
            content.extend(entry?.file_name().into_vec().into_iter().chain([0]));
        }
    }
    Ok(Seen {
        mode: about.mode(),
        rdev: about.rdev().try_into().unwrap_or(0),
        content,
    })
}
