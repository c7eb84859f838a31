//! The devices on real encrypted memory, under a mock driver.
#![allow(unsafe_code, clippy::cast_possible_truncation)]

mod balloon;
mod block;
mod copying;
mod drive;
mod driver;
mod encrypted;
mod entropy;
mod growing;
mod net;
mod offload;
mod share;
mod snapshot;
mod stream;
mod transport;
mod vsock;
mod vsock_driver;

fn random_bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
