//! A disk whose file is only as long, and takes only as much room, as its data.

use std::collections::BTreeMap;
use std::os::unix::fs::{FileExt, MetadataExt};

use luks::{DATA_OFFSET, Layout};
use memory_backend::Memory;
use tempfile::NamedTempFile;
use virtio_devices::Device;
use virtio_devices::block::{Disk, Encryption, GROWING_CAPACITY, GROWTH_STEP};

use crate::block::{IN, OUT};
use crate::driver::Driver;
use crate::encrypted::{key_page, memory_with_key, place, together};
use crate::random_bytes;

const DISCARD: u32 = 11;
/// Each is at the start of a stretch of `APART` sectors.
const PIECE: usize = 72 << 10;
const APART: usize = 9 << 11;

fn attach(file: &NamedTempFile) -> Driver {
    let (memory, disk) = (memory_with_key(), Disk::open(file.path(), false).unwrap());
    assert!(luks::grows(&disk).unwrap());
    let layout = Layout {
        offset: DATA_OFFSET,
        len: None,
        sector: 512,
        first_tweak: 0,
    };
    let disk = disk.encrypted(Encryption::new(layout, key_page(), memory.clone()).growing());
    assert_eq!(disk.sectors() * 512, GROWING_CAPACITY);
    Driver::on(Device::block(disk), memory)
}

fn discard(driver: &mut Driver, sector: usize, sectors: usize) -> u8 {
    driver
        .memory
        .write(
            place(0),
            [sector, sectors].map(usize::to_le_bytes).as_flattened(),
        )
        .unwrap();
    together(driver, &[(DISCARD, 0, 16)])[0]
}

#[test]
fn it_follows_a_model_and_its_file_follows_what_is_in_use() {
    let file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (least, about) = (DATA_OFFSET + GROWTH_STEP, || {
        file.as_file().metadata().unwrap()
    });
    let (at, record) = luks::record_of_length(least);
    file.as_file()
        .set_len(least)
        .and_then(|()| file.as_file().write_all_at(&record, at))
        .unwrap();
    let (mut driver, mut model, mut rng) =
        (attach(&file), BTreeMap::new(), fastrand::Rng::with_seed(28));
    let mut longest = 0;
    for round in 0..400 {
        // Small requests go as a batch, and large ones are staged.
        let (piece, len) = (rng.usize(..20), *rng.choice(&[4096, PIECE]).unwrap());
        let other = (IN, 21 * APART, 4096);
        match rng.u8(..3) {
            0 => {
                let bytes = random_bytes(len, round);
                driver.memory.write(place(0), &bytes).unwrap();
                assert_eq!(
                    together(&mut driver, &[(OUT, piece * APART, len), other]),
                    [0, 0]
                );
                model.entry(piece).or_insert(vec![0; PIECE])[..len].copy_from_slice(&bytes);
            }
            1 => {
                let count = rng.usize(1..8);
                assert_eq!(discard(&mut driver, piece * APART, count * APART), 0);
                model.retain(|it, _| !(piece..piece + count).contains(it));
            }
            _ => {
                assert_eq!(
                    together(&mut driver, &[(IN, piece * APART, len), other]),
                    [0, 0]
                );
                let expected = model.get(&piece).cloned().unwrap_or(vec![0; PIECE]);
                assert!(
                    driver.read(place(0), len) == expected[..len],
                    "round {round}"
                );
            }
        }
        assert!(luks::grows(&Disk::open_unclaimed(file.path(), true).unwrap()).unwrap());
        longest = longest.max(about().len());
    }
    assert!(longest > 10 * GROWTH_STEP && !model.is_empty());
    assert_eq!(discard(&mut driver, usize::MAX, 8), 1);
    assert_eq!(discard(&mut driver, 0, 1 << 32), 2);
    assert_eq!(discard(&mut driver, 0, 40 * APART), 0);
    assert!(
        about().len() == least && about().blocks() < 200,
        "{:?}",
        about()
    );

    file.as_file().set_len(least - 4096).unwrap();
    let cut = luks::grows(&Disk::open_unclaimed(file.path(), true).unwrap());
    assert!(matches!(cut, Err(luks::Error::Shortened(_))));
}
