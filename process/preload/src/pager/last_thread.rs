//! A process ends with its last thread. If the program's threads all end by themselves, without
//! libc's `exit`, that is the pager's, which must then end it for them.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// The fields of `/proc/self/stat`, counted from the one after the name.
const STATE: usize = 0;
const THREADS: usize = 17;
const EXIT_CODE: usize = 49;

pub struct Watch(Option<File>);

impl Watch {
    pub fn new() -> Self {
        Self(File::open("/proc/self/stat").ok())
    }

    /// The status to exit with, if none of the program's threads is left.
    pub fn outcome(&self) -> Option<i32> {
        let mut bytes = [0; 2048];
        let len = self.0.as_ref()?.read_at(&mut bytes, 0).ok()?;
        let after_the_name = bytes[..len].rsplit(|&byte| byte == b')').next()?;
        let fields = str::from_utf8(after_the_name).ok()?;
        let field = |nth| fields.split_whitespace().nth(nth);
        // The first thread counts until the whole process has ended.
        if (field(STATE)?, field(THREADS)?) != ("Z", "2") {
            return None;
        }
        let status = field(EXIT_CODE)?.parse().ok()?;
        Some(match libc::WIFSIGNALED(status) {
            true => 128 + libc::WTERMSIG(status),
            false => libc::WEXITSTATUS(status),
        })
    }
}
