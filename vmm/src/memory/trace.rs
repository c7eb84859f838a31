//! The file of `--trace`.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::error::Error;

/// Ends at its first error, with one warning, so that the trace has no gap.
pub(crate) struct TraceFile {
    file: Option<File>,
    path: PathBuf,
}

impl TraceFile {
    /// Replaces an earlier trace, and no other file.
    pub(crate) fn create(path: &Path) -> Result<Self, Error> {
        let open = || {
            if path.metadata().is_ok_and(|found| !found.is_file()) {
                return Err(io::Error::other("it is not a regular file"));
            }
            let mut options = File::options();
            options.read(true).write(true).create(true).mode(0o600);
            let (file, mut start) = (options.open(path)?, [0; 4096]);
            let len = file.read_at(&mut start, 0)?;
            if !(start[..len].iter()).all(|byte| byte.is_ascii_digit() || *byte == b'\n') {
                return Err(io::Error::other(
                    "it exists and is not a trace, so it is left alone",
                ));
            }
            file.set_len(0).map(|()| file)
        };
        let path = path.to_owned();
        match open() {
            Ok(file) => Ok(Self {
                file: Some(file),
                path,
            }),
            Err(cause) => Err(Error::Trace { path, cause }),
        }
    }
}

impl Write for TraceFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(bytes)) {
            tracing::warn!("trace {} ends here: {error}", self.path.display());
            self.file = None;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_earlier_trace_is_replaced() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (before, after) in [("", ""), ("12\n345\n", ""), ("notes", "notes")] {
            std::fs::write(&file, before).unwrap();
            assert_eq!(TraceFile::create(file.path()).is_ok(), after.is_empty());
            assert_eq!(std::fs::read_to_string(&file).unwrap(), after);
        }
    }
}
