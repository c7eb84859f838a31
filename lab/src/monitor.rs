//! Looks at the lab's CPUs from outside, through QEMU's monitor.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

const PROMPT: &[u8] = b"(qemu) ";

/// DR0 to DR3 of each CPU of the lab whose [`Lab::monitor`](crate::Lab::monitor) is `socket`.
pub fn debug_registers(socket: &Path) -> io::Result<Vec<[u64; 4]>> {
    let of_cpu = |line: &str| {
        let value = |word: &str| u64::from_str_radix(word.split_once('=')?.1, 16).ok();
        let values: Option<Vec<_>> = line.split_whitespace().map(value).collect();
        values?.try_into().ok()
    };
    let answer = ask(socket, "info registers -a")?;
    let lines = answer.lines().filter(|line| line.starts_with("DR0="));
    let cpus: Option<Vec<_>> = lines.map(of_cpu).collect();
    cpus.filter(|cpus| !cpus.is_empty())
        .ok_or_else(|| io::Error::other("QEMU showed no debug registers"))
}

/// Runs `command`, and returns its output.
pub(crate) fn ask(socket: &Path, command: &str) -> io::Result<String> {
    let mut monitor = BufReader::new(UnixStream::connect(socket)?);
    until_prompt(&mut monitor)?;
    writeln!(monitor.get_mut(), "{command}")?;
    until_prompt(&mut monitor)
}

fn until_prompt(monitor: &mut impl BufRead) -> io::Result<String> {
    let mut output = Vec::new();
    while !output.ends_with(PROMPT) {
        if monitor.read_until(b' ', &mut output)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(String::from_utf8_lossy(&output).into_owned())
}
