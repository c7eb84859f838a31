//! A hostile guest, for the fuzzer and for a seeded test. No sandbox stands behind the guard here.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use fuse_backend_rs::abi::fuse_abi::Opcode::{self, *};

use super::backend::{Export, Share, take_own_umask};
use super::message::{Fields, IN_HEADER, OUT_HEADER};
use super::session::Session;

/// What no reply may show: a file's contents, a file's name, and that file's length.
const SECRET: &str = "only-outside";
const LENGTH: u64 = 0x5EC_4E7;
const INSIDE: &str = "may be read";
/// Each kind of request, with the bytes of its fixed part and the number of its names.
#[rustfmt::skip]
const REQUESTS: [(Opcode, usize, usize); 28] = [
    (Lookup, 0, 1), (Lookup, 0, 1), (Lookup, 0, 1), (Forget, 8, 0), (Getattr, 16, 0), (Setattr, 88, 0),
    (Readlink, 0, 0), (Symlink, 0, 2), (Mknod, 16, 1), (Mkdir, 8, 1), (Unlink, 0, 1), (Rmdir, 0, 1),
    (Rename, 8, 2), (Rename2, 16, 2), (Link, 8, 1), (Open, 8, 0), (Open, 8, 0), (Read, 40, 0),
    (Write, 40, 1), (Release, 24, 0), (Setxattr, 8, 1), (Getxattr, 8, 1), (Opendir, 8, 0),
    (Readdir, 40, 0), (Create, 16, 1), (Fallocate, 32, 0), (Ioctl, 32, 0), (BatchForget, 24, 0),
];
/// Sizes, modes and flags. The last is `O_PATH`. None is so large that it could fill a disk.
const NUMBERS: [u32; 12] = [
    0,
    0,
    0,
    1,
    2,
    4,
    9,
    0o1001,
    0o777,
    0o20666,
    4096,
    0o1000_0000,
];

/// Everything that can change about the files under `path`.
fn state_of(path: &Path) -> String {
    let about = fs::symlink_metadata(path).expect("it is there");
    let mut state = format!(
        "{path:?} {:?}\n",
        (
            about.ctime(),
            about.ctime_nsec(),
            about.mode(),
            about.len(),
            about.nlink()
        )
    );
    if about.is_dir() {
        let entries = fs::read_dir(path)
            .expect("a folder")
            .map(|it| it.expect("an entry").path());
        let mut entries = Vec::from_iter(entries);
        entries.sort();
        state.extend(entries.iter().map(|it| state_of(it)));
    }
    state
}

fn make_files(top: &Path) -> std::io::Result<[Export; 3]> {
    let outside = top.join("outside");
    fs::create_dir(&outside)?;
    fs::write(outside.join("a"), SECRET)?;
    File::create(outside.join(SECRET))?.set_len(LENGTH)?;
    fs::write(outside.join("f"), INSIDE)?;
    for folder in ["rw", "ro"].map(|name| top.join(name)) {
        fs::create_dir_all(folder.join("d"))?;
        fs::write(folder.join("a"), INSIDE)?;
        symlink("../outside", folder.join("l"))?;
        symlink("../outside/m", folder.join("m"))?;
    }
    symlink(SECRET, outside.join("m"))?;
    let export = |(name, path, read_only): (&str, &str, bool)| Export {
        name: Some(name.into()),
        path: top.join(path),
        read_only,
    };
    Ok([
        ("rw", "rw", false),
        ("ro", "ro", true),
        ("one", "outside/f", true),
    ]
    .map(export))
}

struct Guest {
    session: Session,
    nodes: Vec<u64>,
    /// Each with its node.
    handles: Vec<(u64, u64)>,
    names: Vec<PathBuf>,
    has_read_inside: bool,
}

impl Guest {
    fn ask(&mut self, operation: Opcode, node: u64, body: &[u8]) {
        let len = u32::try_from(IN_HEADER + body.len()).expect("it is short");
        let header = [
            u64::from(len) | u64::from(operation as u32) << 32,
            1,
            node,
            0,
            0,
        ];
        let mut request = [header.map(u64::to_le_bytes).as_flattened(), body].concat();
        let mut reply = [0; 8192];
        let len = self.session.answer(&mut request, &mut reply);
        let has = |bytes: &[u8]| reply[..len].windows(bytes.len()).any(|it| it == bytes);
        assert!(
            !has(SECRET.as_bytes()) && !has(&LENGTH.to_le_bytes()),
            "{operation:?}"
        );
        self.has_read_inside |= has(INSIDE.as_bytes());
        let reply = &reply[OUT_HEADER..len];
        match (operation, reply.u64_at(0)) {
            (Lookup | Symlink | Mknod | Mkdir | Link, Ok(new)) => self.nodes.push(new),
            (Open | Opendir, Ok(handle)) => self.handles.push((node, handle)),
            (Create, Ok(new)) => {
                let handle = reply.u64_at(128).expect("a handle");
                self.nodes.push(new);
                self.handles.push((new, handle));
                self.ask(
                    Getattr,
                    new,
                    [1, handle].map(u64::to_le_bytes).as_flattened(),
                );
            }
            _ => {}
        }
    }

    fn improvise(&mut self, next: &mut impl FnMut(usize) -> usize) {
        let (operation, fixed, names) = REQUESTS[next(REQUESTS.len())];
        let mut node = self.nodes[next(self.nodes.len())];
        let takes_a_handle = matches!(operation, Read | Write | Release | Readdir | Fallocate);
        let mut body = Vec::new();
        if matches!(operation, Rename | Rename2 | Link) {
            body.extend(self.nodes[next(self.nodes.len())].to_le_bytes());
        } else if takes_a_handle {
            let (its_node, handle) = self.handles[next(self.handles.len())];
            node = its_node;
            body.extend(handle.to_le_bytes());
        }
        while body.len() < fixed {
            body.extend(NUMBERS[next(NUMBERS.len())].to_le_bytes());
            body.extend(takes_a_handle.then_some([0; 4]).into_iter().flatten());
        }
        for _ in 0..names {
            body.extend(self.names[next(self.names.len())].as_os_str().as_bytes());
            body.push(0);
        }
        if next(16) == 15 {
            body.truncate(next(body.len() + 1));
        }
        self.ask(operation, node, &body);
    }
}

/// Makes requests out of `input`, for exports in the empty folder `top`. It panics if one shows or changes
/// anything outside them, or changes a read-only one. Returns whether it has read a file and made
/// one, as it may.
pub fn fuzz_share(input: &[u8], top: &Path) -> (bool, bool) {
    let exports = make_files(top).expect("the files");
    let untouchable = || ["outside", "ro"].map(|name| state_of(&top.join(name)));
    let (before, share) = (
        untouchable(),
        Share::open("tag", &exports).expect("a share"),
    );
    let play = || {
        take_own_umask().expect("a umask");
        let names = [
            "a",
            "b",
            "d",
            "f",
            "l",
            "m",
            ".",
            "..",
            "",
            "l/a",
            "../outside/a",
            "../outside",
            "user.a",
            "trusted.a",
        ];
        let mut guest = Guest {
            session: Session::new(&share),
            nodes: vec![1],
            handles: vec![(1, 0)],
            names: names
                .map(PathBuf::from)
                .into_iter()
                .chain([top.join("outside/a")])
                .collect(),
            has_read_inside: false,
        };
        guest.ask(Init, 0, [7, 33, 0, 0].map(u32::to_le_bytes).as_flattened());
        ["rw\0", "ro\0", "one\0"]
            .iter()
            .for_each(|name| guest.ask(Lookup, 1, name.as_bytes()));
        let mut bytes = input.iter();
        while bytes.len() > 0 {
            guest.improvise(&mut |count| usize::from(*bytes.next().unwrap_or(&0)) % count);
        }
        guest.has_read_inside
    };
    let has_read =
        std::thread::scope(|scope| scope.spawn(play).join()).expect("no reply shows a secret");
    assert_eq!(untouchable(), before);
    assert_eq!(fs::read_dir(top).expect("the folder").count(), 3);
    (has_read, top.join("rw/b").symlink_metadata().is_ok())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_request_reaches_outside_its_export_and_those_inside_work() {
        let outcomes = Vec::from_iter((0..100).map(|seed| {
            let (mut input, folder) = (vec![0; 20_000], tempfile::tempdir().unwrap());
            fastrand::Rng::with_seed(seed).fill(&mut input);
            super::fuzz_share(&input, folder.path())
        }));
        assert!(
            outcomes.iter().filter(|it| it.0).count() > 10,
            "{outcomes:?}"
        );
        assert!(
            outcomes.iter().filter(|it| it.1).count() > 10,
            "{outcomes:?}"
        );
    }
}
