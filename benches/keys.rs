//! What the cold-boot defences cost, natively: the time to lock and to wipe, and the TPM root.

use std::time::Instant;

use benches::{Samples, Table, touch};
use control::{Identity, Recipients};
use lab::Swtpm;
use memory_backend::{Config, EncryptedMemory, KeyRoot, LockKey, Memory, PAGE_SIZE};
use nix::sys::prctl::set_thp_disable;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

const ROUNDS: usize = 5;
const SECTION: usize = 512 << 10;

fn milliseconds<T>(samples: &mut Samples, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    samples.push(start.elapsed().as_secs_f64() * 1e3);
    result
}

/// The worst case: a warm key for every section, and a full Clear with no two pages adjacent.
fn lock_and_wipe() {
    let mut table = Table::new(
        "lock",
        &format!("native, a Clear of 1024 pages, {ROUNDS} rounds"),
        &["Guest, MiB", "Lock, ms", "Unlock, ms", "Wipe, ms"],
    );
    let recipients = Recipients::parse(&[Identity::generate().1]).expect("a recipient");
    for mib in [256, 8 << 10, 64 << 10] {
        let [mut lock, mut unlock, mut wipe] = <[Samples; 3]>::default();
        for _ in 0..ROUNDS {
            let mut config = Config::new(mib << 20);
            config.protection.drop_keys_after *= 1000;
            let memory = EncryptedMemory::new(config).expect("encrypted memory");
            let pages = memory.size() / PAGE_SIZE;
            let warm_up = || {
                for offset in (0..memory.size()).step_by(SECTION) {
                    memory.write(offset, &[1]).expect("a write");
                }
                (0..2048).for_each(|step| touch(&memory, step * (pages / 2048) + 1));
            };
            warm_up();
            let key = milliseconds(&mut lock, || {
                let key = LockKey::generate().expect("a key");
                let bytes = key.expose().to_vec();
                recipients.wrap(&bytes).expect("a wrapped key");
                memory.lock(key, &[1; 8192]).map(|()| bytes).expect("lock")
            });
            milliseconds(&mut unlock, || memory.unlock(&key).expect("unlock"));
            warm_up();
            milliseconds(&mut wipe, || memory.wipe().expect("wipe"));
        }
        table.row([mib.into(), lock.into(), unlock.into(), wipe.into()]);
    }
}

fn large_lock() {
    const PAGES: usize = 65_536;
    let method = format!("native, 256 MiB in Clear, {ROUNDS} rounds");
    let columns = ["One pass of the cipher, ms", "Lock, ms", "Ratio"];
    let mut table = Table::new("large-lock", &method, &columns);
    let mut config = Config::new(PAGES * PAGE_SIZE);
    config.clear_pages = 2 * PAGES;
    let memory = EncryptedMemory::new(config).expect("encrypted memory");
    (0..PAGES).for_each(|page| touch(&memory, page));
    let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &[1; 32]).expect("a key"));
    let mut bytes = vec![1; PAGES * PAGE_SIZE];
    let round = || {
        let [mut pass, mut lock] = <[Samples; 2]>::default();
        milliseconds(&mut pass, || {
            for page in bytes.chunks_mut(PAGE_SIZE) {
                let nonce = Nonce::assume_unique_for_key([0; 12]);
                let tag = key.seal_in_place_separate_tag(nonce, Aad::empty(), page);
                let _ = std::hint::black_box(tag);
            }
        });
        let key = LockKey::generate().expect("a key");
        let copy = key.expose().to_vec();
        milliseconds(&mut lock, || memory.lock(key, &[]).expect("lock"));
        memory.unlock(&copy).expect("unlock");
        (pass.median(), lock.median())
    };
    table.row(Samples::paired(ROUNDS, round).map(Into::into));
}

fn roots() {
    const PAGES: usize = 65_536;
    const FAULTS: usize = 20_000;
    let path = std::env::var_os("TPM").map(Into::into);
    let simulator = path.is_none().then(|| Swtpm::start().expect("swtpm"));
    let tpm = path
        .or(simulator.as_ref().map(Swtpm::socket))
        .expect("one or the other");
    let kind = (simulator.as_ref()).map_or("the TPM in $TPM", |_| "swtpm: SIMULATED");
    let mut table = Table::new(
        "root",
        &format!("native, writes to 256 MiB, a Clear of 1024 pages, 64 warm keys, {kind}"),
        &["Order", "Root in memory, µs/page", "TPM, µs/page", "Ratio"],
    );
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = |pages| (0..FAULTS).map(|_| rng.usize(..pages)).collect();
    let orders: [(_, Vec<_>); 3] = [
        ("striped", (0..PAGES).collect()),
        ("random, within 24 MiB", random(6144)),
        ("random", random(PAGES)),
    ];
    for (name, order) in orders {
        let time = |root| {
            let mut config = Config::new(PAGES * PAGE_SIZE);
            config.protection.key_root = root;
            let memory = EncryptedMemory::new(config).expect("encrypted memory");
            (0..PAGES).for_each(|page| touch(&memory, page));
            let start = Instant::now();
            order.iter().for_each(|&page| touch(&memory, page));
            start.elapsed().as_secs_f64() * 1e6 / order.len() as f64
        };
        let round = || (time(KeyRoot::Memory), time(KeyRoot::Tpm(tpm.clone())));
        let [base, ours, ratio] = Samples::paired(ROUNDS, round).map(Into::into);
        table.row([name.into(), base, ours, ratio]);
    }
}

fn main() {
    large_lock();
    // With huge pages, one page in each section would give the arena its whole size in RAM.
    set_thp_disable(true).expect("prctl");
    lock_and_wipe();
    set_thp_disable(false).expect("prctl");
    roots();
}
