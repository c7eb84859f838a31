//! The side, inside the lab, of taking an image of its RAM while it runs.

use std::fs::{self, File};
use std::io::{self, Read};

/// Has the lab stopped at some instant soon, and its RAM shown to the observer of
/// [`Lab::run_observed`](crate::Lab::run_observed) under `label`, a line of text. Returns once
/// the lab runs again. Call it from inside the lab, one thread at a time.
pub fn request_image(label: &str) -> io::Result<()> {
    fs::write("/run/lab/image-wanted", format!("{label}\n"))?;
    File::open("/run/lab/image-taken")?.read_exact(&mut [0])
}
