//! What the signer costs, natively, and how often a dump of it under load has its key, in the lab.
//!
//! The arguments `signatures`, `handshakes` and `exposure` choose parts. `speed` is the first two.

use std::io::{BufReader, stderr};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use benches::{Samples, Table};
use integration::signer::{ED25519, Keyring, P256, P384, RSA, Search};
use integration::{lab_for, role, stdout_of};
use memory_backend::{Protection, Spinner};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use signer::wire::{self, DigestRequest, Entry, KeyKind, LIST_ALL, PublicKey, Request, Scheme};
use signer::{PrivateKey, Signer};

const ROUNDS: usize = 15;
/// In each round, the two sides take this many turns of so many signatures.
const TURNS: usize = 40;
const SIGNATURES: usize = 10;
/// How long each side of a round keeps all cores busy.
const LOADED: Duration = Duration::from_millis(500);
const CLIENTS_PER_CORE: [usize; 2] = [1, 4];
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
    let is_all = !["speed", "signatures", "handshakes", "exposure"]
        .into_iter()
        .any(is_chosen);
    let is_speed = is_all || is_chosen("speed");
    if is_speed || is_chosen("signatures") {
        signatures(&keyring);
    }
    if is_speed || is_chosen("handshakes") {
        handshakes(&keyring);
    }
    if is_all || is_chosen("exposure") {
        exposure(&keyring);
    }
}

fn request(key: &PublicKey) -> Request<'_> {
    let (id, data) = (&key.id[..], &[7; 51][..]);
    let scheme = match key.kind() {
        KeyKind::Ed25519 => return Request::Ed25519 { id, message: data },
        KeyKind::Rsa => Scheme::Pkcs1,
        _ => Scheme::Ecdsa,
    };
    Request::Digest(DigestRequest {
        id,
        scheme,
        hash_first: None,
        data,
    })
}

/// Something that has the signer on the keyring's socket sign, with the module's system calls.
fn client(keyring: &Keyring) -> impl Fn() + use<> {
    let stream = UnixStream::connect(keyring.0.join("sock")).expect("the signer");
    let ask = asker(stream);
    let entries = Entry::decode_all(&ask(LIST_ALL, &[])).expect("keys");
    let (kind, body) = request(&entries[0].key).encode();
    move || drop(ask(kind, &body))
}

fn asker(stream: UnixStream) -> impl Fn(u8, &[u8]) -> Vec<u8> {
    move |kind, body| {
        wire::send(&stream, kind, body).expect("the signer");
        let mut reply = [PollFd::new(stream.as_fd(), PollFlags::POLLIN)];
        poll(&mut reply, PollTimeout::NONE).expect("the signer");
        let (status, body) = wire::receive(BufReader::new(&stream)).expect("the signer");
        assert_eq!(status, 0);
        body
    }
}

/// The same for a thread that waits as the signer's do and protects nothing: the socket's own cost.
fn client_of_a_bare_server(pem: Vec<u8>, public: &PublicKey) -> impl Fn() + use<> {
    let (stream, served) = UnixStream::pair().expect("a socket");
    std::thread::spawn(move || -> std::io::Result<()> {
        let plain = parse(&pem).unprotected().expect("the key");
        let mut spinner = Spinner::default();
        let look = |timeout| {
            let mut wanted = [PollFd::new(served.as_fd(), PollFlags::POLLIN)];
            Ok((poll(&mut wanted, timeout)? > 0).then_some(()))
        };
        loop {
            if spinner.find(|| look(PollTimeout::ZERO))?.is_none() {
                look(PollTimeout::NONE)?;
            }
            let (kind, body) = wire::receive(BufReader::new(&served))?;
            let request = Request::decode(kind, &body).expect("a request");
            wire::send(&served, 0, &plain.sign(&request).expect("a signature"))?;
        }
    });
    let (ask, (kind, body)) = (asker(stream), request(public).encode());
    move || drop(ask(kind, &body))
}

fn speed_table(name: &str, method: &str) -> Table {
    let columns = ["Each second", "Unprotected", "With the signer", "Share"];
    Table::new(
        name,
        &format!("native, {ROUNDS} rounds, {method}"),
        &columns,
    )
}

fn compare(table: &mut Table, name: String, round: impl Fn() -> (f64, f64)) {
    round();
    let [base, ours, share] = Samples::paired(ROUNDS, round);
    let percent = share.map(|share| 100.0 * share);
    table.row([
        name.as_str().into(),
        base.into(),
        ours.into(),
        percent.into(),
    ]);
}

/// Signatures a second for each side, from its median signature. Short turns meet the same noise.
fn rates(sides: [&dyn Fn(); 2]) -> (f64, f64) {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..TURNS {
        for (sign, times) in sides.into_iter().zip(&mut times) {
            for _ in 0..SIGNATURES {
                let start = Instant::now();
                sign();
                times.push(start.elapsed().as_secs_f64());
            }
        }
    }
    let rate = |times| 1.0 / Samples::from_iter(times).median();
    times.map(rate).into()
}

/// Signatures a second in all, as on a server under load. Each of the `threads` signs with what
/// `prepare` gives it.
fn joint_rate<F: Fn()>(threads: usize, prepare: impl Fn() -> F + Sync) -> f64 {
    let all_are_ready = Barrier::new(threads);
    let count = || {
        let sign = prepare();
        sign();
        all_are_ready.wait();
        let start = Instant::now();
        let signatures = std::iter::repeat_with(sign).take_while(|()| start.elapsed() < LOADED);
        signatures.count()
    };
    let total: usize = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(count)).collect();
        let counts = threads.into_iter().map(|thread| thread.join());
        counts.map(|count| count.expect("a count")).sum()
    });
    total as f64 / LOADED.as_secs_f64()
}

/// Something that signs with the key in `pem`, in plain memory.
fn unprotected(pem: &[u8]) -> impl Fn() + use<> {
    let key = parse(pem);
    let plain = key.unprotected().expect("the key");
    let public = key.public("").expect("the key");
    move || drop(plain.sign(&request(&public)).expect("a signature"))
}

fn parse(pem: &[u8]) -> PrivateKey {
    PrivateKey::parse(pem, &|| Ok(String::new())).expect("the key")
}

fn signatures(keyring: &Keyring) {
    let mut table = speed_table("signer", "the median signature of each");
    for (name, options) in [
        ("RSA-2048", RSA),
        ("P-256", P256),
        ("P-384", P384),
        ("Ed25519", ED25519),
    ] {
        keyring.add(name, options);
        let pem = std::fs::read(keyring.0.join(format!("{name}.pem"))).expect("the key");
        let (key, plain) = (parse(&pem), unprotected(&pem));
        let public = key.public("").expect("the key");
        let sealed = Signer::new(&[(name.into(), key)], Protection::default()).expect("a signer");
        let _signer = keyring.serve(&[&format!("--key={name}.age")]);

        let in_process = || drop(sealed.sign(&request(&public)).expect("a signature"));
        let over_the_socket = client(keyring);
        compare(&mut table, format!("{name}, in one process"), || {
            rates([&plain, &in_process])
        });
        compare(&mut table, format!("{name}, over the socket"), || {
            rates([&plain, &over_the_socket])
        });
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for clients in CLIENTS_PER_CORE {
            let row = format!("{name}, all cores busy, clients for each: {clients}");
            compare(&mut table, row, || {
                let base = joint_rate(cores, || unprotected(&pem));
                (base, joint_rate(cores * clients, || client(keyring)))
            });
        }
        let bare = client_of_a_bare_server(pem, &public);
        compare(&mut table, format!("{name}, the socket alone"), || {
            rates([&plain, &bare])
        });
    }
}

fn handshakes(keyring: &Keyring) {
    let mut table = speed_table("signer-handshakes", "RSA-2048");
    let _signer = keyring.serve(&["--key=web.age"]);
    let nginx = lab::nginx().expect("nginx");
    let [with_file, with_signer] =
        [false, true].map(|from_signer| keyring.nginx(&nginx, "web", from_signer));
    for clients in [1, 8] {
        let handshakes = |port| {
            let mut ab = Command::new("ab");
            ab.args(["-q", &format!("-n{HANDSHAKES}"), &format!("-c{clients}")]);
            let report = stdout_of(ab.arg(format!("https://127.0.0.1:{port}/")));
            1.0 / benches::ab::seconds_each(&report, HANDSHAKES)
        };
        let name = format!("nginx handshakes, {clients} at a time");
        compare(&mut table, name, || {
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
