//! Reads `/proc` without the heap.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::Range;

use process::launch::WIPER_NAME;
use rustix::fs::{self, Mode, OFlags, RawDir};

use crate::message::Line;

pub fn is_a_wiper(process: usize) -> bool {
    let (mut expected, mut is_same) = (WIPER_NAME.to_bytes().iter().chain(b"\n"), true);
    let path = Line::of(format_args!("/proc/{process}/comm"));
    read_each_byte(&path, |byte| is_same &= expected.next() == Some(&byte));
    is_same && expected.next().is_none()
}

pub fn read_each_byte(path: &Line, mut visit: impl FnMut(u8)) {
    let Ok(file) = fs::open(path.as_str(), OFlags::CLOEXEC, Mode::empty()) else {
        return;
    };
    let mut piece = [0; 512];
    while let Ok(len @ 1..) = rustix::io::read(&file, &mut piece) {
        piece[..len].iter().copied().for_each(&mut visit);
    }
}

pub fn for_each_number(folder: &Line, mut visit: impl FnMut(c_int)) {
    let Ok(folder) = fs::open(folder.as_str(), OFlags::CLOEXEC, Mode::empty()) else {
        return;
    };
    let mut room = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(folder, &mut room);
    while let Some(Ok(entry)) = entries.next() {
        if let Ok(Ok(number)) = entry.file_name().to_str().map(str::parse) {
            visit(number);
        }
    }
}

/// A line of `/proc/PID/maps`.
pub struct Mapping<'line> {
    pub addresses: Range<usize>,
    pub access: &'line [u8],
    pub offset: usize,
    pub device: u64,
    pub inode: u64,
    /// Perhaps only its start.
    pub path: &'line [u8],
}

/// Returns whether there was any.
pub fn for_each_mapping(process: impl std::fmt::Display, mut visit: impl FnMut(Mapping)) -> bool {
    let (mut line, mut len, mut has_any) = ([0; 128], 0, false);
    read_each_byte(&Line::of(format_args!("/proc/{process}/maps")), |byte| {
        if byte == b'\n' {
            Mapping::parse(&line[..len])
                .into_iter()
                .for_each(&mut visit);
            (len, has_any) = (0, true);
        } else if let Some(place) = line.get_mut(len) {
            (*place, len) = (byte, len + 1);
        }
    });
    has_any
}

impl<'line> Mapping<'line> {
    pub fn parse(line: &'line [u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let (addresses, access, offset, device, inode) =
            (text()?, text()?, text()?, text()?, text()?);
        let ((start, end), (major, minor)) = (addresses.split_once('-')?, device.split_once(':')?);
        let [start, end, offset] =
            [start, end, offset].map(|hex| usize::from_str_radix(hex, 16).ok());
        let [major, minor] = [major, minor].map(|hex| u32::from_str_radix(hex, 16).ok());
        Some(Self {
            addresses: start?..end?,
            access: access.as_bytes(),
            offset: offset?,
            device: fs::makedev(major?, minor?),
            inode: inode.parse().ok()?,
            path: fields.next().unwrap_or_default().trim_ascii_start(),
        })
    }
}
