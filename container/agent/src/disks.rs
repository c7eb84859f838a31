//! Mounts what a container is given: the served disk, the scratch one, the layer, the volumes and the share.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use container_protocol::{
    Bay, Container, Devices, Filling, Mount, ROOT, Source, Volume, tag_of_share,
};
use rustix::mount::MountFlags;

use crate::covered::Covered;
use crate::error::{Answer, During, Reason};
use crate::ext4::Disk;
use crate::files::{self, mount_new};
use crate::merge::merge;
use crate::places::{self, Places};
use crate::{bays, copy, kubelet, sys};

/// The largest served file that is read at the start, since engines rewrite theirs.
const SMALL: u64 = 1 << 20;
/// How long a stop may spend on giving back room.
const TRIMMING: Duration = Duration::from_secs(5);

/// The layers of the container's root, from the top down. The last is the image.
pub fn layers_of_root(container: &Container) -> Vec<PathBuf> {
    let places = Places::of(&container.id);
    let is_kept = container.layer.as_ref().map(|layer| layer.takes_writes);
    let scratch = (is_kept != Some(true)).then(|| places.root().with_extension("upper"));
    let kept = is_kept.map(|_| places.layer().join("upper"));
    [scratch, kept, Some(places.served(ROOT))]
        .into_iter()
        .flatten()
        .collect()
}

/// What to bind for `source`, once all is mounted.
pub fn path_of(source: &Source, container: &Container) -> Option<PathBuf> {
    let places = Places::of(&container.id);
    match source {
        Source::Kernel { .. } => None,
        Source::Served(name) | Source::Ephemeral(name) => {
            [places.staged(name), places.served(name)]
                .into_iter()
                .find(|path| path.exists())
        }
        Source::Volume(disk) => Some(places::volume(container.devices.kept[*disk])),
        Source::PodsMemory { name, .. } => Some(places::pods_memory(name)),
        Source::Shared(path) => Some(places.shared().join(path)),
    }
}

/// Takes up the devices, and formats the disks that hold nothing yet. It comes before Clear shrinks.
pub fn prepare(places: &Places, devices: &Devices) -> Answer<()> {
    devices
        .all()
        .try_for_each(bays::take_up)
        .during("take up a device")?;
    mount_new("tmpfs", "tmpfs", places.top(), MountFlags::empty(), "")?;
    match devices.scratch {
        Some(bay) => Disk::in_bay(bay)?.make_scratch(&places.staged(""))?,
        None => fs::create_dir(places.staged("")).during("make a folder")?,
    }
    for &bay in &devices.blank {
        Disk::in_bay(bay)?.format_to_grow()?;
    }
    devices.share.map_or(Ok(()), |bay| {
        let mounted = mount_new(
            "virtiofs",
            &tag_of_share(bay),
            places.shared(),
            MountFlags::empty(),
            "",
        );
        mounted.map_err(|error| {
            Reason::new(format!(
                "{error}. An older guest lacks it: `cryptvmm-oci guest --refresh`"
            ))
        })
    })
}

pub fn mount_all(container: &Container) -> Answer<()> {
    let (places, devices) = (Places::of(&container.id), &container.devices);
    let served = Disk::in_bay(devices.served)?.node();
    mount_new("erofs", &served, places.served(""), MountFlags::RDONLY, "")?;
    if let Some(layer) = &container.layer {
        let mounted = Disk::in_bay(devices.kept[layer.disk])?.mount(&places.layer(), false, true);
        mounted.during("provide the container's layer")?;
        Covered::by(container)
            .save_in_layer(&places)
            .during("write the container's layer")?;
    }
    overlay(&layers_of_root(container), &places.root())?;
    if container.layer.as_ref().is_some_and(|layer| layer.is_new) {
        sync(&places.layer()).during("write the container's layer")?;
    }
    for volume in &container.volumes {
        mount_volume(volume, devices.kept[volume.disk], &places)
            .during(format_args!("provide {}", volume.place.display()))?;
    }
    for mount in &container.mounts {
        let is_small = |name| {
            fs::metadata(places.served(name)).is_ok_and(|it| it.is_file() && it.len() <= SMALL)
        };
        match &mount.source {
            Source::Served(name) if is_small(name) || holds_another(container, mount) => {
                make_writable(name, &places)
            }
            Source::Ephemeral(name) => make_writable(name, &places),
            Source::PodsMemory { name, options } if !places::pods_memory(name).exists() => {
                let path = places::pods_memory(name);
                mount_new("tmpfs", "shm", path, MountFlags::empty(), options)
            }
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
fn make_writable(name: &str, places: &Places) -> Answer<()> {
    let (lower, path) = (places.served(name), places.staged(name));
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

fn mount_volume(volume: &Volume, bay: Bay, places: &Places) -> Answer<()> {
    let (disk, path) = (Disk::in_bay(bay)?, places::volume(bay));
    if path.exists() {
        // Another container of the pod has it.
        return Ok(());
    }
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
    if let Some(filling) = filling.or(volume.filling.as_ref()) {
        fill(&path, filling, &volume.place, places).during("fill the volume")?;
    }
    volume.group.map_or(Ok(()), |group| {
        let given = kubelet::give_to_group(&path, group).and_then(|()| sync(&path));
        given.during("apply fsGroup")
    })
}

fn fill(path: &Path, filling: &Filling, place: &Path, places: &Places) -> io::Result<()> {
    let served = |name: &str| places.served(name);
    let (contents, attributes) = match filling {
        Filling::Folder(name) => (Some(served(name)), Some(served(name))),
        Filling::More(name) => return merge(&served(name), path).and_then(|()| sync(path)),
        Filling::Image {
            folder,
            keeps_owner,
        } => {
            let covered = Some(files::resolve(&places.root(), place)?).filter(|it| it.is_dir());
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

/// Writes out every volume and layer of these containers, also after one has failed. Those that are
/// leaving give back room. With `for_good` they are left as if unmounted, and take no more writes.
pub fn write_out(
    containers: &[&Container],
    is_leaving: impl Fn(Bay) -> bool,
    for_good: bool,
) -> Answer<()> {
    let mut all = BTreeMap::new();
    for container in containers {
        let bays = &container.devices.kept;
        for it in container.volumes.iter().filter(|it| !it.read_only) {
            all.insert(
                bays[it.disk],
                (places::volume(bays[it.disk]), it.grows, &*it.place),
            );
        }
        if let Some(it) = &container.layer {
            let path = Places::of(&container.id).layer();
            all.insert(bays[it.disk], (path, true, Path::new("/")));
        }
    }
    let mut result = Ok(());
    for (path, _, place) in all.values() {
        result = result.and(sync(path).during(format_args!("write out {}", place.display())));
    }
    let deadline = Instant::now() + TRIMMING;
    for (&bay, (path, grows, place)) in all.iter().filter(|(bay, _)| is_leaving(**bay)) {
        let finish = || {
            if *grows {
                Disk(bays::disk_in(bay)?).trim(path, deadline)?;
            }
            match for_good {
                true => sys::freeze(&File::open(path)?),
                false => Ok(()),
            }
        };
        result = result.and(finish().during(format_args!("unmount {}", place.display())));
    }
    result
}
