//! What the signer costs, natively, and how often a dump of it under load has its key, in the lab.
//!
//! The argument `speed` or `exposure` chooses one of those.

use std::io::stderr;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use benches::{Samples, Table};
use integration::signer::{Keyring, RSA, Search};
use integration::{lab_for, role, stdout_of};
use memory_backend::Protection;
use signer::wire::{self, LIST, PublicKey, Request, SIGN, Scheme};
use signer::{PrivateKey, Signer, Unprotected};

const ROUNDS: usize = 15;
const SIGNATURES: usize = 400;
const HANDSHAKES: usize = 300;
const DUMPS: usize = 20;
/// The client rests for this many times as long as each signature took.
const LOADS: [(&str, u32); 2] = [
    ("Signing without a pause", 0),
    ("Signing a tenth of the time", 9),
];

fn main() {
    if role().is_some() {
        return be_dumped_under_load();
    }
    let folder = tempfile::tempdir().expect("a temporary folder");
    let keyring = Keyring::new(folder.path());
    keyring.add("web", RSA);
    let is_chosen = |part: &str| std::env::args().any(|word| word == part);
    if !is_chosen("exposure") {
        speed(&keyring);
    }
    if !is_chosen("speed") {
        exposure(&keyring);
    }
}

fn request(key: &PublicKey) -> Request<'_> {
    Request {
        id: &key.id,
        scheme: Scheme::Pkcs1,
        hash_first: None,
        data: &[7; 51],
    }
}

/// Something that has the signer on the keyring's socket sign.
fn client(keyring: &Keyring) -> impl Fn() {
    let stream = UnixStream::connect(keyring.0.join("sock")).expect("the signer");
    let ask = move |kind, body: &[u8]| {
        let reply = wire::send(&stream, kind, body).and_then(|()| wire::receive(&stream));
        let (status, body) = reply.expect("the signer");
        assert_eq!(status, 0);
        body
    };
    let request = request(&PublicKey::decode_all(&ask(LIST, &[])).expect("keys")[0]).encode();
    move || drop(ask(SIGN, &request))
}

fn speed(keyring: &Keyring) {
    let pem = std::fs::read(keyring.0.join("web.pem")).expect("the key");
    let key = PrivateKey::parse(&pem, &|| Ok(String::new())).expect("the key");
    let (plain, public) = (
        Unprotected::new(&key).expect("the key"),
        key.public("").expect("the key"),
    );
    let sealed = Signer::new(&[("web".into(), key)], Protection::default()).expect("a signer");
    let _signer = keyring.serve(&["--key=web.age"]);
    let mut table = Table::new(
        "signer",
        &format!("native, RSA-2048, {ROUNDS} rounds"),
        &["Each second", "Unprotected", "With the signer", "Share"],
    );
    let mut compare = |name: &str, round: &dyn Fn() -> (f64, f64)| {
        round();
        let [base, ours, share] = Samples::paired(ROUNDS, round);
        table.row([
            name.into(),
            base.into(),
            ours.into(),
            share.map(|s| 100.0 * s).into(),
        ]);
    };
    // In turns of ten, so that both meet the same noise.
    let rates = |ours: &dyn Fn()| {
        let unprotected = || drop(plain.sign(&request(&public)).expect("a signature"));
        let mut spent = [Duration::ZERO; 2];
        for _ in 0..SIGNATURES / 10 {
            for (sign, spent) in [&unprotected, ours].into_iter().zip(&mut spent) {
                let start = Instant::now();
                (0..10).for_each(|_| sign());
                *spent += start.elapsed();
            }
        }
        spent
            .map(|spent| SIGNATURES as f64 / spent.as_secs_f64())
            .into()
    };
    let in_process = || drop(sealed.sign(&request(&public)).expect("a signature"));
    compare("Signatures, in one process", &|| rates(&in_process));
    let over_the_socket = client(keyring);
    compare("Signatures, over the socket", &|| rates(&over_the_socket));

    let nginx = lab::nginx().expect("nginx");
    let [with_file, with_signer] =
        [false, true].map(|from_signer| keyring.nginx(&nginx, "web", from_signer));
    for clients in [1, 8] {
        let handshakes = |port| {
            let mut ab = Command::new("ab");
            ab.args(["-q", &format!("-n{HANDSHAKES}"), &format!("-c{clients}")]);
            1.0 / benches::ab::seconds_each(
                &stdout_of(ab.arg(format!("https://127.0.0.1:{port}/"))),
                HANDSHAKES,
            )
        };
        let name = format!("nginx handshakes, {clients} at a time");
        compare(&name, &|| {
            (handshakes(with_file.1), handshakes(with_signer.1))
        });
    }
}

fn exposure(keyring: &Keyring) {
    let (search, mut exposed) = (Search::new(&keyring.0.join("web.pem")), [0; LOADS.len()]);
    let mut lab = lab_for(
        vec![std::env::current_exe().expect("own path").into()],
        "dumped",
    );
    (lab.folder, lab.memory_mib, lab.retries) = (keyring.0.clone(), 320, 0);
    let status = lab.run_observed(&mut stderr(), &mut stderr(), &mut |load, ram| {
        exposed[load.parse::<usize>().expect("a load")] += usize::from(search.pieces_in(ram) > 0);
    });
    assert!(matches!(status, Ok(0)), "in the lab: {status:?}");
    let method = "EMULATED, dumps of all of the lab's RAM at random moments";
    let mut table = Table::new(
        "signer-exposure",
        method,
        &["Load", "Dumps", "With a piece of the key"],
    );
    for ((name, _), exposed) in LOADS.into_iter().zip(exposed) {
        table.row([name.into(), DUMPS.into(), exposed.into()]);
    }
}

fn be_dumped_under_load() {
    let keyring = Keyring::in_the_lab(&["web.age"]);
    let _signer = keyring.serve(&["--key=web.age"]);
    for (index, (_, rest)) in LOADS.into_iter().enumerate() {
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let (sign, mut shortest) = (client(&keyring), Duration::MAX);
                while !is_done.load(Relaxed) {
                    let start = Instant::now();
                    sign();
                    shortest = shortest.min(start.elapsed());
                    std::thread::sleep(shortest * rest);
                }
            });
            for _ in 0..DUMPS {
                std::thread::sleep(Duration::from_millis(fastrand::u64(500..1000)));
                lab::request_image(&index.to_string()).expect("an image");
            }
            is_done.store(true, Relaxed);
        });
    }
}
