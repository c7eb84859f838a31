//! A copy of a disk that is made while the guest writes.

use std::fs;

use memory_backend::Memory;
use virtio_devices::Device;
use virtio_devices::block::{Disk, DiskCopy, Drive, DriveOptions};

use crate::block::{OUT, image};
use crate::driver::Driver;
use crate::encrypted::{encryption, memory_with_key, place, together};
use crate::random_bytes;

const LEN: usize = (6 << 20) + 512;

#[test]
fn it_has_the_disk_as_it_was_whatever_is_written_before_and_during_it() {
    for (seed, sector) in [(1, None), (2, Some(512)), (3, Some(4096))] {
        let (file, copy) = (image(&random_bytes(LEN / 2, seed)), image(&[]));
        file.as_file().set_len(LEN as u64).unwrap();
        let (memory, mut disk) = (memory_with_key(), Disk::open(file.path(), false).unwrap());
        if let Some(sector) = sector {
            disk = disk.encrypted(encryption(sector, &memory));
        }
        let drive = Drive::new(disk, DriveOptions::default());
        let (mut driver, mut rng) = (
            Driver::on(Device::drive(&drive), memory.clone()),
            fastrand::Rng::with_seed(seed),
        );
        (0..3).for_each(|index| memory.write(place(index), &[7; 72 << 10]).unwrap());
        let mut write = || {
            let count = rng.usize(1..=3);
            let requests = Vec::from_iter(
                (0..count).map(|_| (OUT, rng.usize(..12_000), 512 * rng.usize(1..=144))),
            );
            assert_eq!(together(&mut driver, &requests), vec![0; count]);
        };
        write();
        let before = fs::read(&file).unwrap();
        let copying = DiskCopy::begin(
            drive.disk(),
            Disk::open(copy.path(), false).unwrap(),
            &*memory,
        );
        (0..10).for_each(|_| write());
        std::thread::scope(|scope| {
            let finishing = scope.spawn(|| copying.finish(&*memory, |_| ()).unwrap());
            while !finishing.is_finished() {
                write();
            }
        });
        assert!(fs::read(&copy).unwrap() == before && fs::read(&file).unwrap() != before);
    }
}

#[test]
fn one_that_fails_fails_no_write() {
    let (file, copy) = (image(&[1; 8192]), image(&[]));
    let drive = Drive::new(
        Disk::open(file.path(), false).unwrap(),
        DriveOptions::default(),
    );
    let memory = memory_with_key();
    let mut driver = Driver::on(Device::drive(&drive), memory.clone());
    let copying = DiskCopy::begin(
        drive.disk(),
        Disk::open(copy.path(), true).unwrap(),
        &*memory,
    );
    assert_eq!(together(&mut driver, &[(OUT, 0, 512)]), [0]);
    assert!(copying.finish(&*memory, |_| ()).is_err());
}
