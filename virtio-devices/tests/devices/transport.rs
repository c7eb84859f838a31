//! A broken driver stops its own device until a reset, and nothing else.

use std::sync::Arc;

use memory_backend::{Config, EncryptedMemory, KernelCode, Memory};
use virtio_devices::Device;

use crate::block::{HEADER, STATUS_BYTE, attach, image, request};
use crate::driver::{Descriptor, Driver, NEEDS_RESET, NEXT, PAYLOAD, RAM, STATUS, WRITE};

#[test]
fn a_corrupt_chain_fails_the_device_and_a_reset_mends_it() {
    let file = image(&[7; 4096]);
    let mut driver = attach(&file, false);
    let header = (HEADER as u64, 16, NEXT, 1);
    let status = STATUS_BYTE as u64;
    let chains: [&[Descriptor]; 7] = [
        &[header, (status, 1, WRITE | NEXT, 1)],
        &[header, (status, 1, WRITE | NEXT, 999)],
        &[header, (RAM as u64, 1, WRITE, 0)],
        &[header, (u64::MAX, 2, WRITE, 0)],
        &[header, (status, 1, WRITE | NEXT, 2), (status, 1, 0, 0)],
        &[header, (status, 0, WRITE, 0)],
        &[(HEADER as u64, 15, NEXT, 1), (status, 1, WRITE, 0)],
    ];
    for chain in chains {
        driver.offer_raw(0, chain);
        assert_eq!(driver.wait(0), None, "{chain:?}");
        driver.set_up();
        assert_eq!(request(&mut driver, 0, 0, &[(PAYLOAD, 512)]), 0);
    }
}

#[test]
fn random_chains_and_register_writes_leave_a_device_that_works() {
    let file = image(&[7; 4096]);
    let mut driver = attach(&file, true);
    let mut rng = fastrand::Rng::with_seed(7);
    let (mut served, mut failed) = (0, 0);
    for _ in 0..1000 {
        let descriptor = |index: u16| {
            let address = rng.u64(PAYLOAD as u64..RAM as u64 + 100_000);
            let next = if rng.u8(..8) == 0 {
                rng.u16(..)
            } else {
                index + 1
            };
            (
                address,
                rng.u32(..2000),
                *rng.choice(&[1, 1, 2, 2, 3, 4, 0]).unwrap(),
                next,
            )
        };
        driver.offer_raw(0, &(0..16).map(descriptor).collect::<Vec<_>>());
        if driver.wait(0).is_some() {
            served += 1;
            continue;
        }
        failed += 1;
        for _ in 0..20 {
            let value = rng.u32(..) >> rng.u32(..32);
            driver.set(rng.u64(..0x48) * 4, value);
            driver
                .transport
                .read(rng.u64(..0x1000), &mut [0; 8][..rng.usize(..=8)]);
        }
        driver.set(STATUS, 0);
        let _ = driver.transport.interrupt_event().read();
        driver.set_up();
    }
    assert!(served > 50 && failed > 50, "{served} {failed}");
    assert_eq!(request(&mut driver, 0, 0, &[(PAYLOAD, 512)]), 0);
    assert_eq!(driver.read(PAYLOAD, 512), [7; 512]);
}

#[test]
fn a_driver_that_skips_the_handshake_is_refused() {
    let file = image(&[]);
    let driver = attach(&file, false);
    assert_eq!(
        [0, 4, 8].map(|register| driver.get(register)),
        [0x7472_6976, 2, 2]
    );
    driver.set(STATUS, 0);
    // No VIRTIO_F_VERSION_1.
    driver.set(STATUS, 11);
    assert_eq!(driver.get(STATUS), 3);
    driver.set(STATUS, 15);
    assert_ne!(driver.get(STATUS) & NEEDS_RESET, 0);
}

#[test]
fn a_second_set_up_of_a_device_ends_the_trust_in_the_kernels_code() {
    let mut config = Config::new(RAM);
    config.public_pages = true;
    let memory = Arc::new(EncryptedMemory::new(config).unwrap());
    let code = KernelCode::new(PAYLOAD, &[0x90; 8192]);
    memory.set_kernel_code(code.clone());
    let mut driver = Driver::on(Device::entropy(Default::default()), memory.clone());
    assert_eq!(memory.kernel_code(), code);
    driver.set_up();
    assert_eq!(memory.kernel_code(), KernelCode::default());
}
