//! The block device, natively: random reads beside `fio`, and an encrypted disk and a volume beside a plain one.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use benches::block::{Driver, Load};
use benches::{Cell, Samples, Table, result_path};
use memory_backend::{Config, EncryptedMemory, Memory, PAGE_SIZE, key_section};
use virtio_devices::Device;
use virtio_devices::block::{Disk, Encryption};

const MIB: usize = 1 << 20;
const SIZE: usize = 256 * MIB;
const RAM: usize = 8 * MIB;
const ROUNDS: usize = 9;
const READS: usize = 30_000;

fn filled_file() -> tempfile::TempPath {
    // Not in /tmp, which may be RAM.
    let mut file = tempfile::NamedTempFile::new_in(result_path("")).expect("a temporary file");
    let noise: Vec<_> = (0..MIB).map(|_| fastrand::u8(..)).collect();
    (0..SIZE / MIB).for_each(|_| file.write_all(&noise).expect("room for a disk"));
    file.as_file().sync_all().expect("fsync");
    file.into_temp_path()
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Encrypted,
    /// A container's, which grows.
    Volume,
}

fn attach(path: &Path, kind: Kind) -> Driver {
    let mut config = Config::new(RAM);
    config.key_sections = 1;
    let memory = Arc::new(EncryptedMemory::new(config).expect("encrypted memory"));
    let mut disk = Disk::open(path, false).expect("a disk");
    if kind != Kind::Plain {
        let key: Vec<_> = (0..luks::KEY_BYTES).map(|_| fastrand::u8(..)).collect();
        let page = key_section(RAM, 0).start;
        memory.write(page * PAGE_SIZE, &key).expect("a write");
        let layout = luks::Layout {
            offset: if kind == Kind::Volume {
                luks::DATA_OFFSET
            } else {
                0
            },
            len: None,
            sector: if kind == Kind::Volume { 512 } else { PAGE_SIZE },
            first_tweak: 0,
        };
        let encryption = Encryption::new(layout, page, memory.clone());
        disk = disk.encrypted(if kind == Kind::Volume {
            encryption.growing()
        } else {
            encryption
        });
    }
    Driver::new(Device::block(disk), memory)
}

fn fio(path: &Path) -> f64 {
    let mut fio = Command::new("fio");
    fio.args("--name=read --rw=randread --bs=4k --iodepth=32 --ioengine=libaio".split(' '));
    fio.args(["--direct=1", "--norandommap", "--output-format=json"]);
    fio.arg(format!("--number_ios={READS}")).arg("--filename");
    let report = integration::stdout_of(fio.arg(path));
    let report: serde_json::Value = serde_json::from_str(&report).expect("fio's report");
    report["jobs"][0]["read"]["iops"].as_f64().expect("a rate")
}

fn main() {
    let files = [(); 2].map(|()| filled_file());
    let (mut plain, mut encrypted) = (
        attach(&files[0], Kind::Plain),
        attach(&files[1], Kind::Encrypted),
    );
    let method = format!("native, direct I/O on a file of 256 MiB, {ROUNDS} rounds");

    let columns = ["Work", "fio, each second", "Ours", "Ratio"];
    let mut table = Table::new("disk-random", &method, &columns);
    let load = Load {
        is_write: false,
        len: PAGE_SIZE,
        depth: 32,
    };
    let offsets = || (0..READS).map(|_| fastrand::usize(..SIZE / PAGE_SIZE) * PAGE_SIZE);
    let round = || (fio(&files[0]), READS as f64 / plain.run(load, offsets()));
    let [base, ours, ratio] = Samples::paired(ROUNDS, round).map(Cell::from);
    table.row(["4 KiB random reads at depth 32".into(), base, ours, ratio]);

    let columns = ["In requests of 1 MiB", "Plain, ms", "Encrypted, ms", "Time"];
    let mut table = Table::new("disk-sequential", &method, &columns);
    for (name, is_write) in [("Write", true), ("Read", false)] {
        let (len, depth) = (MIB, 2);
        let load = Load {
            is_write,
            len,
            depth,
        };
        let time = |driver: &mut Driver| 1e3 * driver.run(load, (0..SIZE).step_by(len));
        let round = || (time(&mut plain), time(&mut encrypted));
        let [base, ours, ratio] = Samples::paired(ROUNDS, round).map(Cell::from);
        table.row([name.into(), base, ours, ratio]);
    }
    compare_with_a_volume(&mut plain, &method);
}

/// The loads are those of fio's usual jobs. The first round writes all of the volume.
fn compare_with_a_volume(plain: &mut Driver, method: &str) {
    let file = tempfile::NamedTempFile::new_in(result_path("")).expect("a temporary file");
    let mut volume = attach(file.path(), Kind::Volume);
    let mut table = Table::new(
        "disk-volume",
        method,
        &["Work", "Plain, ms", "A volume, ms", "Time"],
    );
    for (name, is_write, len, depth) in [
        ("Writes of 1 MiB", true, MIB, 2),
        ("Reads of 1 MiB", false, MIB, 2),
        ("Random writes of 4 KiB, 32 at once", true, PAGE_SIZE, 32),
        ("Random reads of 4 KiB, 32 at once", false, PAGE_SIZE, 32),
        ("Random reads of 4 KiB, one at a time", false, PAGE_SIZE, 1),
    ] {
        let (load, count) = (
            Load {
                is_write,
                len,
                depth,
            },
            (SIZE / len).min(READS),
        );
        let place = |index| {
            len * if len == MIB {
                index
            } else {
                fastrand::usize(..SIZE / len)
            }
        };
        let time = |driver: &mut Driver| 1e3 * driver.run(load, (0..count).map(place));
        let [base, ours, ratio] =
            Samples::paired(ROUNDS, || (time(plain), time(&mut volume))).map(Cell::from);
        table.row([name.into(), base, ours, ratio]);
    }
}
