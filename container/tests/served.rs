//! The served disk, as erofs-utils reads it.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use container::ServedDisk;
use vmm::DiskSource;

fn output_of(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    output.stdout
}

/// Reads it in pieces of any size.
fn bytes_of(disk: &ServedDisk, rng: &mut fastrand::Rng) -> std::io::Result<Vec<u8>> {
    let (mut bytes, mut at) = (vec![0xee; disk.size().try_into().unwrap()], 0);
    while at < bytes.len() {
        let end = bytes.len().min(at + rng.usize(1..20_000));
        disk.read_at(&mut bytes[at..end], at as u64)?;
        at = end;
    }
    Ok(bytes)
}

fn fill(folder: &Path, depth: u32, rng: &mut fastrand::Rng) {
    for number in 0..if depth == 0 { 300 } else { rng.u32(..6) } {
        let len = *rng.choice(&[0, 1, 9, 200]).unwrap();
        let mut name: Vec<_> = (0..len)
            .map(|_| *rng.choice(b" !-.aZ\n\xc3\xff").unwrap())
            .collect();
        name.extend(format!("_{number}").bytes());
        let path = folder.join(OsStr::from_bytes(&name));
        match rng.u8(..6) {
            0 if depth < 3 => fs::create_dir(&path)
                .map(|()| fill(&path, depth + 1, rng))
                .unwrap(),
            1 => symlink("/etc/".repeat(rng.usize(1..400)), path).unwrap(),
            _ => {
                let len = *rng.choice(&[0, 1, 4095, 4096, 4097, 70_000]).unwrap();
                fs::write(&path, Vec::from_iter((0..len).map(|_| rng.u8(..)))).unwrap();
                fs::set_permissions(&path, Permissions::from_mode(0o600 | rng.u32(..0o200)))
                    .unwrap();
            }
        }
    }
}

#[test]
fn another_reader_extracts_the_same_tree() {
    for seed in 0..3 {
        let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let [tree, image, out] = ["tree", "image", "out"].map(|name| folder.path().join(name));
        fs::create_dir(&tree).unwrap();
        fill(&tree, 0, &mut rng);
        fs::write(tree.join("one"), "two names").unwrap();
        fs::hard_link(tree.join("one"), tree.join("other")).unwrap();
        let disk = ServedDisk::new(&[("root", &tree)], &[("file", &tree.join("one"))]).unwrap();
        fs::write(&image, bytes_of(&disk, &mut rng).unwrap()).unwrap();

        let extract = format!("--extract={}", out.display());
        output_of(
            Command::new("fsck.erofs")
                .args([&extract, "--preserve-perms"])
                .arg(&image),
        );
        let copy = out.join("root");
        output_of(
            Command::new("diff")
                .args(["-r", "--no-dereference"])
                .args([&tree, &copy]),
        );
        let listing = |root: &Path| {
            let script = "find . -printf '%p %y %m %Ts\\0' | LC_ALL=C sort -z";
            output_of(Command::new("sh").args(["-c", script]).current_dir(root))
        };
        assert!(listing(&tree).len() > 10_000 && listing(&tree) == listing(&copy));
        assert_eq!(fs::read(out.join("file")).unwrap(), b"two names");
        assert!(disk.read_at(&mut [0; 2], disk.size() - 1).is_err());
        assert!(disk.read_at(&mut [0; 2], u64::MAX).is_err());
    }
}

#[test]
fn a_file_that_changes_is_an_error_and_a_pinned_one_outlasts_its_name() {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let [file, other] = ["file", "other"].map(|name| folder.path().join(name));
    fs::write(&file, "what the walk saw").unwrap();
    fs::write(&other, "not for the guest").unwrap();
    let entry = [("file", file.as_path())];
    let [plain, pinned] =
        [ServedDisk::new(&entry, &[]), ServedDisk::new(&[], &entry)].map(Result::unwrap);
    fs::remove_file(&file)
        .and_then(|()| symlink(&other, &file))
        .unwrap();
    assert!(bytes_of(&plain, &mut rng).is_err());
    let bytes = bytes_of(&pinned, &mut rng).unwrap();
    assert!(bytes.windows(17).any(|part| part == b"what the walk saw"));

    let grown = ServedDisk::new(&[("file", &other)], &[]).unwrap();
    File::options()
        .write(true)
        .open(&other)
        .unwrap()
        .write_all_at(b"more", 17)
        .unwrap();
    assert!(bytes_of(&grown, &mut rng).is_err());
}

#[test]
fn a_file_above_four_gibibytes_is_served_to_its_end() {
    let folder = tempfile::tempdir().unwrap();
    let file = File::create(folder.path().join("large")).unwrap();
    file.write_all_at(b"end", 5 << 30).unwrap();
    let disk = ServedDisk::new(&[("root", folder.path())], &[]).unwrap();
    let mut last = [0; 4];
    disk.read_at(&mut last, disk.size() - 4096).unwrap();
    assert_eq!(&last, b"end\0");
}

#[test]
fn only_the_contents_of_the_images_files_are_public() {
    let folder = tempfile::tempdir().unwrap();
    let [image, mount] = ["image", "mount"].map(|name| folder.path().join(name));
    fs::write(&image, [b'i'; 5000]).unwrap();
    fs::write(&mount, [b'm'; 5000]).unwrap();
    let disk = ServedDisk::new(&[("root", &image)], &[("secret", &mount)]).unwrap();
    let bytes = bytes_of(&disk, &mut fastrand::Rng::with_seed(1)).unwrap();
    let blocks = bytes.chunks(4096).zip((0..).step_by(4096));
    let public = blocks.filter(|&(_, at)| disk.is_public(at..at + 4096));
    assert_eq!(Vec::from_iter(public.map(|(block, _)| block[0])), b"ii");
    assert!(!disk.is_public(0..disk.size()));
}
