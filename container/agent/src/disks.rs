//! Mounts what the VM is given: the served disk, the scratch one, the layer, the volumes and the share.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use container_protocol::{
    BLANK, Container, Filling, Mount, ON_DEMAND, ROOT, SCRATCH, SHARE, Source, Volume,
};
use rustix::mount::MountFlags;

use crate::copy;
use crate::covered::Covered;
use crate::error::{Answer, During, Reason};
use crate::ext4::Disk;
use crate::files::{self, mount_new};
use crate::merge::merge;

const SERVED: &str = "/served";
/// The scratch disk, or else a tmpfs.
const STAGE: &str = "/stage";
const LAYER: &str = "/layer";
const SHARED: &str = "/shared";
/// The largest served file that is read at the start, since engines rewrite theirs.
const SMALL: u64 = 1 << 20;
/// How long a stop may spend on giving back room.
const TRIMMING: Duration = Duration::from_secs(5);

/// Where the container's root is put together.
pub fn root() -> PathBuf {
    staged(ROOT)
}

/// The layers of that root, from the top down. The last is the image.
pub fn layers_of_root(container: &Container) -> Vec<PathBuf> {
    let is_kept = container.layer.as_ref().map(|layer| layer.takes_writes);
    let scratch = (is_kept != Some(true)).then(|| root().with_extension("upper"));
    let kept = is_kept.map(|_| Path::new(LAYER).join("upper"));
    [scratch, kept, Some(served(ROOT))]
        .into_iter()
        .flatten()
        .collect()
}

fn staged(name: &str) -> PathBuf {
    Path::new(STAGE).join(name)
}

fn served(name: &str) -> PathBuf {
    Path::new(SERVED).join(name)
}

pub fn place_of_volume(disk: u8) -> PathBuf {
    staged(&format!("volume{disk}"))
}

/// What to bind for `source`, once all is mounted.
pub fn path_of(source: &Source) -> Option<PathBuf> {
    match source {
        Source::Kernel { .. } => None,
        Source::Served(name) | Source::Ephemeral(name) => [staged(name), served(name)]
            .into_iter()
            .find(|path| path.exists()),
        Source::Volume(disk) => Some(place_of_volume(*disk)),
        Source::Shared(path) => Some(Path::new(SHARED).join(path)),
    }
}

/// Formats the disks that hold nothing yet. It comes before Clear shrinks.
pub fn format_new() -> Answer<()> {
    let mut has_scratch = false;
    for entry in fs::read_dir("/sys/block")
        .during("list the disks")?
        .flatten()
    {
        let disk = Disk(entry.file_name().to_string_lossy().into());
        let serial = fs::read_to_string(entry.path().join("serial")).unwrap_or_default();
        if serial == SCRATCH {
            disk.make_scratch(STAGE)?;
            has_scratch = true;
        } else if serial.starts_with(BLANK) {
            disk.format_to_grow()?;
        }
    }
    match has_scratch {
        true => Ok(()),
        false => mount_new("tmpfs", "tmpfs", STAGE, MountFlags::empty(), ""),
    }
}

/// From then on, the kernel finds its modules.
pub fn mount_served() -> Answer<()> {
    mount_new(
        "erofs",
        &Disk::numbered(0).node(),
        SERVED,
        MountFlags::RDONLY,
        "",
    )?;
    let modprobe = served(ON_DEMAND).join("modprobe");
    symlink(served(ON_DEMAND).join("lib/modules"), "/lib/modules")
        .and_then(|()| fs::write("/proc/sys/kernel/modprobe", modprobe.as_os_str().as_bytes()))
        .during("provide the modules")
}

/// All but the served disk.
pub fn mount_all(container: &Container) -> Answer<()> {
    if let Some(layer) = &container.layer {
        let mounted = Disk::numbered(layer.disk).mount(LAYER.as_ref(), false, true);
        mounted.during("provide the container's layer")?;
        Covered::by(container)
            .save_in_layer()
            .during("write the container's layer")?;
    }
    overlay(&layers_of_root(container), &root())?;
    if container.layer.as_ref().is_some_and(|layer| layer.is_new) {
        sync(LAYER.as_ref()).during("write the container's layer")?;
    }
    for volume in &container.volumes {
        mount_volume(volume).during(format_args!("provide {}", volume.place.display()))?;
    }
    if container
        .mounts
        .iter()
        .any(|it| matches!(it.source, Source::Shared(_)))
    {
        mount_new("virtiofs", SHARE, SHARED, MountFlags::empty(), "").map_err(|error| {
            Reason::new(format!(
                "{error}. An older guest lacks it: `cryptvmm-oci guest --refresh`"
            ))
        })?;
    }
    for mount in &container.mounts {
        let is_small =
            |name| fs::metadata(served(name)).is_ok_and(|it| it.is_file() && it.len() <= SMALL);
        match &mount.source {
            Source::Served(name) if is_small(name) || holds_another(container, mount) => {
                make_writable(name)
            }
            Source::Ephemeral(name) => make_writable(name),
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

/// Copies a served file to the stage, or lays the stage over a served folder.
fn make_writable(name: &str) -> Answer<()> {
    let (lower, path) = (served(name), staged(name));
    if lower.is_dir() {
        return overlay(&[path.with_extension("upper"), lower], &path);
    }
    let copied = fs::copy(&lower, &path).and_then(|_| copy::attributes(&lower, &path));
    copied.during("copy it")
}

/// The first of the `layers` takes the writes, and is made if it is missing.
fn overlay(layers: &[PathBuf], path: &Path) -> Answer<()> {
    let (upper, lowers) = (&layers[0], &layers[1..]);
    let work = upper.with_extension("work");
    if !upper.exists() {
        fs::create_dir(&work)
            .and_then(|()| fs::create_dir(upper))
            .and_then(|()| copy::attributes(&lowers[0], upper))
            .during("make a layer")?;
    }
    let lowers = Vec::from_iter(lowers.iter().map(|it| it.to_string_lossy())).join(":");
    let (upper, work) = (upper.display(), work.display());
    let options = format!("lowerdir={lowers},upperdir={upper},workdir={work},redirect_dir=on");
    mount_new("overlay", "overlay", path, MountFlags::empty(), &options)
}

fn mount_volume(volume: &Volume) -> Answer<()> {
    let (disk, path) = (Disk::numbered(volume.disk), place_of_volume(volume.disk));
    let is_blank = !volume.grows && disk.is_blank().during("read the volume")?;
    if is_blank && volume.read_only {
        return Err(Reason::new(
            "the volume is blank. Run a container with it once without :ro",
        ));
    } else if is_blank {
        disk.format(&["-E", "nodiscard"], None)?;
    }
    disk.mount(&path, volume.read_only, volume.grows)?;
    let filling = is_blank.then_some(&Filling::Image {
        folder: None,
        keeps_owner: false,
    });
    match filling.or(volume.filling.as_ref()) {
        Some(filling) => fill(&path, filling, &volume.place).during("fill the volume"),
        None => Ok(()),
    }
}

fn fill(path: &Path, filling: &Filling, place: &Path) -> io::Result<()> {
    let (contents, attributes) = match filling {
        Filling::Folder(name) => (Some(served(name)), Some(served(name))),
        Filling::More(name) => return merge(&served(name), path).and_then(|()| sync(path)),
        Filling::Image {
            folder,
            keeps_owner,
        } => {
            let covered = Some(files::resolve(&root(), place)?).filter(|it| it.is_dir());
            let of_image = covered.clone().filter(|_| !keeps_owner);
            (covered, of_image.or(folder.as_deref().map(served)))
        }
    };
    contents.map_or(Ok(()), |from| copy::contents(&from, path))?;
    // Databases refuse a folder that is not empty. One that has files stays.
    let _ = fs::remove_dir(path.join("lost+found"));
    attributes.map_or(Ok(()), |from| copy::attributes(&from, path))?;
    sync(path)
}

fn sync(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(path)?)?)
}

/// Leaves every volume and the layer as if it had been unmounted, also after one has failed.
pub fn write_out(container: &Container) -> Answer<()> {
    let volumes = container.volumes.iter().filter(|it| !it.read_only);
    let volumes = volumes.map(|it| (it.disk, place_of_volume(it.disk), it.grows, &*it.place));
    let layer = container
        .layer
        .iter()
        .map(|it| (it.disk, LAYER.into(), true, Path::new("/")));
    let (all, mut result) = (Vec::from_iter(volumes.chain(layer)), Ok(()));
    for (_, path, _, place) in &all {
        result = result.and(sync(path).during(format_args!("write out {}", place.display())));
    }
    let deadline = Instant::now() + TRIMMING;
    for (disk, path, grows, place) in &all {
        let finished = Disk::numbered(*disk).finish(path, grows.then_some(deadline));
        result = result.and(finished.during(format_args!("unmount {}", place.display())));
    }
    result
}
