//! The VM's disks: the served one, the scratch one and the volumes.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use container_protocol::{Container, Mount, ROOT, Source};
use rustix::mount::{MountFlags, UnmountFlags, unmount};

use crate::copy;
use crate::error::{Answer, During, Reason};
use crate::files::{self, mount_new};

const SERVED: &str = "/served";
const SCRATCH: &str = "/scratch";
/// The largest mounted file that is read at the start, since engines rewrite theirs.
const SMALL: u64 = 1 << 20;

/// Where the container's root is put together.
pub fn root() -> PathBuf {
    staged(ROOT)
}

fn staged(name: &str) -> PathBuf {
    Path::new(SCRATCH).join(name)
}

fn device(disk: u8) -> String {
    format!("/dev/vd{}", char::from(b'a' + disk))
}

/// What to bind for `source`, once all is mounted.
pub fn path_of(source: &Source) -> Option<PathBuf> {
    match source {
        Source::Kernel { .. } => None,
        Source::Served(name) | Source::Ephemeral(name) => {
            let paths = [staged(name), Path::new(SERVED).join(name)];
            paths.into_iter().find(|path| path.exists())
        }
        Source::Volume(disk) => Some(staged(&format!("volume{disk}"))),
    }
}

fn format(device: &str, options: &[&str]) -> Answer<()> {
    let mut mke2fs = Command::new("/bin/mke2fs");
    mke2fs.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0"]);
    let output = mke2fs.args(options).arg(device).output();
    let output = output.during("run mke2fs")?;
    let said = String::from_utf8_lossy(&output.stderr);
    let formatted = output.status.success().then_some(()).ok_or(said.trim());
    formatted.during(format_args!("format {device}"))
}

/// Nothing on it outlasts the VM, so it has no journal and no spare superblocks.
pub fn make_scratch() -> Answer<()> {
    let features = "^has_journal,^resize_inode,sparse_super2";
    let lazily = "nodiscard,lazy_itable_init=1,num_backup_sb=0";
    format(&device(1), &["-O", features, "-E", lazily])?;
    let options = "noinit_itable,nobarrier,no_prefetch_block_bitmaps";
    mount_new("ext4", &device(1), SCRATCH, MountFlags::empty(), options)
}

pub fn mount_all(container: &Container) -> Answer<()> {
    mount_new("erofs", &device(0), SERVED, MountFlags::RDONLY, "")?;
    make_writable(ROOT)?;
    for mount in &container.mounts {
        let is_small = |name| {
            let about = fs::metadata(Path::new(SERVED).join(name));
            about.is_ok_and(|about| about.is_file() && about.len() <= SMALL)
        };
        match &mount.source {
            Source::Served(name) if is_small(name) || holds_another(container, mount) => {
                make_writable(name)
            }
            Source::Ephemeral(name) => make_writable(name),
            Source::Volume(disk) => mount_volume(*disk, mount),
            _ => Ok(()),
        }
        .during(format_args!("provide {}", mount.destination.display()))?;
    }
    Ok(())
}

/// Whether `mount` may need a mount point made in it.
pub fn holds_another(container: &Container, mount: &Mount) -> bool {
    let mut places = container.mounts.iter().map(|other| &other.destination);
    places.any(|place| *place != mount.destination && place.starts_with(&mount.destination))
}

/// Copies a served file to the scratch disk, or lays that disk over a served folder.
fn make_writable(name: &str) -> Answer<()> {
    let (lower, path) = (Path::new(SERVED).join(name), staged(name));
    if !lower.is_dir() {
        let copied = fs::copy(&lower, &path).and_then(|_| copy::attributes(&lower, &path));
        return copied.during("copy it");
    }
    let [upper, work] = ["upper", "work"].map(|kind| path.with_extension(kind));
    fs::create_dir(&work)
        .and_then(|()| fs::create_dir(&upper))
        .and_then(|()| copy::attributes(&lower, &upper))
        .during("write to the scratch disk")?;
    let [lower, upper, work] = [&lower, &upper, &work].map(|path| path.display());
    let layers = format!("lowerdir={lower},upperdir={upper},workdir={work},redirect_dir=on");
    mount_new("overlay", "overlay", path, MountFlags::empty(), &layers)
}

/// A blank volume is formatted, and starts with what the image has at its place.
fn mount_volume(disk: u8, mount: &Mount) -> Answer<()> {
    let (device, path) = (device(disk), staged(&format!("volume{disk}")));
    let flags = MountFlags::from_bits_retain(mount.flags) & MountFlags::RDONLY;
    let start = start_of(&device).during("read the volume")?;
    let is_new = start.iter().all(|&byte| byte == 0);
    if !flags.is_empty() && (is_new || has_unwritten_journal(&start)) {
        let state = match is_new {
            true => "is blank",
            false => "was not unmounted, and its journal has to be replayed",
        };
        return Err(Reason::new(format_args!(
            "the volume {state}. Run a container with it once without :ro"
        )));
    } else if is_new {
        format(&device, &["-E", "nodiscard"])?;
    }
    mount_new("ext4", &device, &path, flags, "")
        .map_err(|error| Reason::new(format!("{error}. A volume must be blank, or hold ext4")))?;
    let fill = || -> io::Result<()> {
        // Databases refuse a folder that is not empty.
        fs::remove_dir(path.join("lost+found"))?;
        let covered = files::resolve(&root(), &mount.destination)?;
        if covered.is_dir() {
            copy::contents(&covered, &path)?;
            copy::attributes(&covered, &path)?;
        }
        Ok(rustix::fs::syncfs(File::open(&path)?)?)
    };
    match is_new {
        true => fill().during("fill the new volume"),
        false => Ok(()),
    }
}

/// The first MiB, where every file system and partition table leaves a mark.
fn start_of(device: &str) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(device)?.take(1 << 20).read_to_end(&mut start)?;
    Ok(start)
}

/// To mount such an ext4 without its journal would hide writes that were synced.
fn has_unwritten_journal(start: &[u8]) -> bool {
    const MAGIC: usize = 0x438;
    const FEATURES: usize = 0x460;
    const NEEDS_RECOVERY: u8 = 4;
    let features = start.get(FEATURES).copied().unwrap_or(0);
    start.get(MAGIC..MAGIC + 2) == Some(&[0x53, 0xef]) && features & NEEDS_RECOVERY != 0
}

/// Writes out every volume, also after one has failed.
pub fn write_out(container: &Container) -> Answer<()> {
    let mut result = Ok(());
    for mount in &container.mounts {
        if let (Source::Volume(_), Some(path)) = (&mount.source, path_of(&mount.source)) {
            let synced = File::open(&path).and_then(|folder| Ok(rustix::fs::syncfs(folder)?));
            // If it is still busy, its journal is replayed at the next start.
            let _ = unmount(path, UnmountFlags::empty());
            let place = mount.destination.display();
            result = result.and(synced.during(format_args!("write out the volume at {place}")));
        }
    }
    result
}
