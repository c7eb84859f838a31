//! A shared folder, through the rings. `src/share/fuzzing.rs` has the hostile guest.

use std::fs;

use memory_backend::Memory;
use virtio_devices::Device;
use virtio_devices::share::{Export, Share};

use crate::driver::{Driver, PAYLOAD};
use crate::random_bytes;

const REPLY: usize = PAYLOAD + (256 << 10);
const DATA: usize = 64 << 10;
const MKDIR: u64 = 9;
const READ: u64 = 15;
const WRITE: u64 = 16;
const INIT: u64 = 26;
const CREATE: u64 = 35;

fn words(all: &[u64]) -> Vec<u8> {
    all.iter().flat_map(|it| it.to_le_bytes()).collect()
}

/// The reply after its header, or the error.
fn ask(driver: &mut Driver, (operation, node): (u64, u64), body: &[u8]) -> Result<Vec<u8>, i32> {
    let len = 40 + body.len();
    let header = words(&[len as u64 | operation << 32, 7, node, 0, 0]);
    driver
        .memory
        .write(PAYLOAD, &[&header, body].concat())
        .unwrap();
    driver.offer(1, &[(PAYLOAD, len)], &[(REPLY, 16), (REPLY + 16, DATA)]);
    let written = driver.wait(1).unwrap();
    let reply = driver.read(REPLY, written);
    match i32::from_le_bytes(reply[4..8].try_into().unwrap()) {
        0 => Ok(reply[16..].into()),
        error => Err(-error),
    }
}

fn mounted(folder: &tempfile::TempDir) -> Driver {
    let export = Export {
        name: None,
        path: folder.path().into(),
        read_only: false,
    };
    let mut driver = Driver::new(Device::share(&Share::open("tag", &[export]).unwrap()));
    let reply = ask(
        &mut driver,
        (INIT, 0),
        &words(&[7 | 33 << 32, 1 << 22 << 32]),
    )
    .unwrap();
    assert_eq!(
        (&reply[20..24], &reply[28..30]),
        (&(DATA as u32).to_le_bytes()[..], &[16, 0][..])
    );
    driver
}

#[test]
fn the_largest_write_and_read_pass_outside_clear_and_leave_the_umask_alone() {
    let umask = || {
        fs::read_to_string("/proc/self/status")
            .unwrap()
            .lines()
            .nth(1)
            .unwrap()
            .to_owned()
    };
    let (folder, before, data) = (tempfile::tempdir().unwrap(), umask(), random_bytes(DATA, 1));
    let mut driver = mounted(&folder);
    let made = ask(
        &mut driver,
        (CREATE, 1),
        &[&words(&[2 | 0o666 << 32, 0])[..], b"a\0"].concat(),
    )
    .unwrap();
    let [node, handle] = [0, 128].map(|at| u64::from_le_bytes(made[at..][..8].try_into().unwrap()));
    let place = words(&[handle, 0, DATA as u64, 0, 0]);
    ask(&mut driver, (WRITE, node), &[&place[..], &data].concat()).unwrap();
    assert!(fs::read(folder.path().join("a")).unwrap() == data);
    assert!(ask(&mut driver, (READ, node), &place).unwrap() == data);
    driver.assert_no_payload_entered_clear();
    let mode = std::os::unix::fs::MetadataExt::mode(&folder.path().join("a").metadata().unwrap());
    assert!(mode & 0o777 == 0o666 && before.starts_with("Umask") && umask() == before);
}

#[test]
fn a_request_that_a_lock_interrupts_has_its_effect_once() {
    let folder = tempfile::tempdir().unwrap();
    let mut driver = mounted(&folder);
    let (transport, memory) = (driver.transport.clone(), driver.memory.clone());
    for number in 0..500 {
        let body = [&words(&[0o755])[..], format!("{number}\0").as_bytes()].concat();
        let header = words(&[(40 + body.len() as u64) | MKDIR << 32, 7, 1, 0, 0]);
        driver
            .memory
            .write(PAYLOAD, &[header, body.clone()].concat())
            .unwrap();
        driver.offer(1, &[(PAYLOAD, 40 + body.len())], &[(REPLY, 200)]);
        (0..number * 40).for_each(|_| std::hint::spin_loop());
        Driver::lock_and_unlock(&transport, &memory);
        assert_eq!(
            (driver.wait(1), driver.read(REPLY + 4, 4)),
            (Some(144), vec![0; 4])
        );
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 500);
}
