//! Tells whether the loader will preload a library into a program.
//!
//! It runs between `vfork` and `exec` too, so it allocates nothing and uses little stack.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, Access, AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::{Errno, pread};
use rustix::process::{getegid, geteuid, getgid, getuid};

use super::go::{self, field};
use super::refusal::Refusal;

/// As many scripts as the kernel follows.
const MAX_SCRIPTS: usize = 5;
/// As much of a `#!` line as the kernel reads.
const HEAD: usize = 256;
const LOADER: &CStr = c"/lib64/ld-linux-x86-64.so.2";
const PT_INTERP: u32 = 3;
const EM_X86_64: u16 = 62;

/// Checks the program at `path`, or the interpreter if that is a script. An empty path means
/// `folder` itself. What the kernel will refuse anyway passes, so that the error is the usual one.
/// The `arguments` after its name matter if it is the loader, which runs the program that they name.
pub fn check_command(
    folder: BorrowedFd<'_>,
    path: &CStr,
    arguments: &mut dyn Iterator<Item = &CStr>,
) -> Result<(), Refusal> {
    if getuid() != geteuid() || getgid() != getegid() {
        return Err(Refusal::MixedIds);
    }
    let opened;
    let file = if path.is_empty() {
        folder
    } else {
        let Some(file) = open(folder, path)? else {
            return Ok(());
        };
        opened = file;
        opened.as_fd()
    };
    match examine(file, MAX_SCRIPTS) {
        Err(Refusal::Static) if is_the_loader(file) => check_loaded(arguments),
        verdict => verdict,
    }
}

fn is_the_loader(file: BorrowedFd<'_>) -> bool {
    let id = |stat: fs::Stat| (stat.st_dev, stat.st_ino);
    fs::fstat(file).is_ok_and(|stat| fs::stat(LOADER).map(id) == Ok(id(stat)))
}

/// Checks what the loader would run, given these arguments. It needs no right to execute it.
fn check_loaded(arguments: &mut dyn Iterator<Item = &CStr>) -> Result<(), Refusal> {
    while let Some(argument) = arguments.next() {
        match argument.to_bytes() {
            b"--inhibit-cache" => {}
            [b'-', b'-', b'l', b'i', b's', b't', ..] | b"--verify" | b"--help" | b"--version" => {
                break;
            }
            // Every other option takes a value.
            [b'-', b'-', ..] => drop(arguments.next()),
            _ => {
                let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
                let program = fs::open(argument, flags, Mode::empty());
                return program.map_or(Ok(()), |program| examine(program.as_fd(), 0));
            }
        }
    }
    Ok(())
}

fn open(folder: BorrowedFd<'_>, path: &CStr) -> Result<Option<OwnedFd>, Refusal> {
    let is_a_file = |stat: fs::Stat| FileType::from_raw_mode(stat.st_mode).is_file();
    if !fs::statat(folder, path, AtFlags::empty()).is_ok_and(is_a_file)
        || fs::accessat(folder, path, Access::EXEC_OK, AtFlags::empty()) == Err(Errno::ACCESS)
    {
        return Ok(None);
    }
    let file = fs::openat(
        folder,
        path,
        OFlags::RDONLY | OFlags::CLOEXEC,
        Mode::empty(),
    );
    file.map(Some).map_err(|_| Refusal::Unreadable)
}

fn examine(file: BorrowedFd<'_>, scripts: usize) -> Result<(), Refusal> {
    let mut head = [0; HEAD + 1];
    pread(file, &mut head[..HEAD], 0).map_err(|_| Refusal::Unreadable)?;
    if let Some(line) = head.strip_prefix(b"#!").filter(|_| scripts > 0) {
        let start = 2 + line.iter().take_while(|byte| b" \t".contains(byte)).count();
        let name = head[start..]
            .iter()
            .take_while(|byte| !b" \t\n\0".contains(byte));
        head[start + name.count()] = 0;
        let interpreter = CStr::from_bytes_until_nul(&head[start..]).unwrap_or_default();
        return open(CWD, interpreter)?.map_or(Ok(()), |next| examine(next.as_fd(), scripts - 1));
    } else if !head.starts_with(b"\x7fELF") {
        return Ok(());
    }
    let mode = Mode::from_raw_mode(fs::fstat(file).map_err(|_| Refusal::Unreadable)?.st_mode);
    if mode.contains(Mode::SUID)
        || mode.contains(Mode::SGID | Mode::XGRP)
        || fs::fgetxattr(file, c"security.capability", &mut [0; 64][..]).is_ok()
    {
        return Err(Refusal::Privileged);
    } else if head[4] != 2 || u16::from_le_bytes(field(&head, 18)) != EM_X86_64 {
        return Err(Refusal::Foreign);
    }
    let table = u64::from_le_bytes(field(&head, 32));
    for index in 0..u64::from(u16::from_le_bytes(field(&head, 56))) {
        let (mut header, mut loader) = ([0; 56], [0; HEAD]);
        pread(file, &mut header, table.saturating_add(56 * index)).map_err(|_| Refusal::Foreign)?;
        if u32::from_le_bytes(field(&header, 0)) == PT_INTERP {
            let offset = u64::from_le_bytes(field(&header, 8));
            pread(file, &mut loader, offset).map_err(|_| Refusal::Foreign)?;
            let loader = CStr::from_bytes_until_nul(&loader).unwrap_or_default();
            let is_glibc = loader.to_bytes().ends_with(b"ld-linux-x86-64.so.2");
            return match is_glibc {
                true => go::check(file, &head),
                false => Err(Refusal::Foreign),
            };
        }
    }
    Err(Refusal::Static)
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;
    use std::os::unix::fs::PermissionsExt;
    use std::path::Path;

    use super::*;

    fn verdict(path: &Path, contents: &[u8], mode: u32) -> Result<(), Refusal> {
        std::fs::write(path, contents).unwrap();
        std::fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
        let path = CString::new(path.to_str().unwrap()).unwrap();
        check_command(CWD, &path, &mut std::iter::empty())
    }

    #[test]
    fn each_kind_of_program_gets_its_reason_also_behind_a_script() {
        let folder = tempfile::tempdir().unwrap();
        let [program, script] = ["program", "script"].map(|name| folder.path().join(name));
        let dynamic = std::fs::read("/bin/true").unwrap();
        let with = |at: usize, byte| {
            let mut bytes = dynamic.clone();
            bytes[at] = byte;
            bytes
        };
        let loader = dynamic.windows(8).position(|w| w == b"ld-linux").unwrap();
        for (contents, mode, expected) in [
            (dynamic.clone(), 0o755, Ok(())),
            (dynamic.clone(), 0o4755, Err(Refusal::Privileged)),
            (dynamic.clone(), 0o2755, Err(Refusal::Privileged)),
            (with(56, 0), 0o755, Err(Refusal::Static)),
            (with(56, 0), 0o644, Ok(())),
            (with(4, 1), 0o755, Err(Refusal::Foreign)),
            (with(18, 183), 0o755, Err(Refusal::Foreign)),
            (with(loader, b'x'), 0o755, Err(Refusal::Foreign)),
            (Vec::new(), 0o755, Ok(())),
        ] {
            assert_eq!(verdict(&program, &contents, mode), expected);
            let line = format!("#! \t{} -x\n", program.display());
            assert_eq!(verdict(&script, line.as_bytes(), 0o755), expected);
        }
        let itself = format!("#!{}", script.display());
        assert_eq!(verdict(&script, itself.as_bytes(), 0o755), Ok(()));
    }

    #[test]
    fn no_damage_to_a_header_causes_a_panic() {
        let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(63));
        let elf = std::fs::read("/bin/true").unwrap()[..1024].to_vec();
        let (script, mut refused) = ([&b"#!"[..], &[b' '; 300]].concat(), 0);
        for round in 0..400 {
            let mut bytes = [&elf, &script][round % 2].clone();
            for _ in 0..8 {
                bytes[rng.usize(2..200)] = rng.u8(..);
            }
            bytes.truncate(rng.usize(..2000));
            refused += usize::from(verdict(&folder.path().join("file"), &bytes, 0o755).is_err());
        }
        assert!(refused > 20, "{refused}");
    }
}
