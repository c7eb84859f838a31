//! Mimosa's experiment, for each kind of key.

use std::os::unix::net::UnixStream;
use std::path::Path;

use integration::signer::{ED25519, KINDS, Keyring, Search, handshake};
use integration::{observe_in_lab, role, stdout_of};
use lab::request_image;
use ring::signature::Ed25519KeyPair;
use signer::wire::{DigestRequest, Entry, Hash, KeyKind, LIST_ALL, Request, Scheme};

use super::{ask, keyring};

/// What one dump gives.
#[derive(Debug, PartialEq)]
struct Found {
    pieces: [bool; KINDS.len()],
    by_rsakeyfind: bool,
}

#[test]
#[ignore = "test-lab"]
fn no_piece_of_any_key_is_in_a_dump_of_an_idle_signer() {
    if role().is_some() {
        return be_dumped();
    }
    let prepare = |lab: &mut lab::Lab| {
        let keyring = Keyring::new(&lab.folder);
        KINDS.iter().for_each(|kind| keyring.add(kind.0, kind.1));
        keyring.sh("openssl rsa -in rsa.pem -traditional -outform DER -out rsa.der");
        std::fs::copy(lab::nginx().unwrap(), lab.folder.join("nginx")).unwrap();
        lab.memory_mib = 320;
    };
    let mut dumps = Vec::new();
    observe_in_lab(prepare, |label, ram, folder| {
        let searches = KINDS.map(|(name, _)| Search::new(&folder.join(format!("{name}.pem"))));
        // Most of the RAM has never been used.
        let all = std::fs::read(ram).unwrap();
        let used = Vec::from_iter(all.chunks(4096).filter(|&page| page != [0; 4096])).concat();
        let found = Found {
            by_rsakeyfind: searches[0].rsakeyfind(ram),
            pieces: searches.map(|search| search.pieces_among(&used) > 0),
        };
        dumps.push((label.to_owned(), found));
    });
    let of = |label: &str| &dumps.iter().find(|dump| dump.0 == label).unwrap().1;
    let nothing = Found {
        pieces: [false; _],
        by_rsakeyfind: false,
    };
    assert_eq!([of("started"), of("idle after load")], [&nothing; 2]);
    assert_eq!(of("nginx with the keys").pieces, [true; KINDS.len()]);
    assert!(of("the key in DER").by_rsakeyfind);
}

fn be_dumped() {
    let keyring = Keyring::in_the_lab(&["*.age", "*.crt", "nginx"]);
    let files = KINDS.map(|(name, _)| format!("--key={name}.age"));
    let mut flags = vec!["--api-sock=api", "--agent-socket=agent"];
    flags.extend(files.iter().map(String::as_str));
    let _signer = keyring.serve(&flags);
    request_image("started").unwrap();

    // The other way in.
    for (name, _) in KINDS {
        let manage = |words: &[&str]| stdout_of(keyring.signer(words).arg("--api-sock=api"));
        manage(&["remove", name]);
        manage(&["add", &format!("{name}.age"), "--identity=identity"]);
    }
    let nginx = keyring.0.join("nginx");
    let (_nginx, port) = keyring.nginx(&nginx, "rsa", true);
    let works = |version| handshake(&format!("127.0.0.1:{port}"), version, Path::new("rsa.crt"));
    assert!(works("1.2") && works("1.3"));
    let stream = UnixStream::connect(keyring.0.join("sock")).unwrap();
    for Entry { key, .. } in Entry::decode_all(&ask(&stream, LIST_ALL, &[]).1).unwrap() {
        let (id, data) = (&key.id[..], &b"load"[..]);
        let hashed = |scheme| {
            Request::Digest(DigestRequest {
                id,
                scheme,
                hash_first: Some(Hash::Sha256),
                data,
            })
        };
        // RSA goes past two renewals of its blinding.
        let (request, count) = match key.kind() {
            KeyKind::Rsa => (hashed(Scheme::Pkcs1), 70),
            KeyKind::Ed25519 => (Request::Ed25519 { id, message: data }, 10),
            _ => (hashed(Scheme::Ecdsa), 10),
        };
        let (kind, body) = request.encode();
        (0..count).for_each(|_| assert_eq!(ask(&stream, kind, &body).0, 0));
    }
    keyring.sh("ssh-add -L | split -l 1 - key-
         for key in key-??; do ssh-keygen -Y sign -f $key -n test <nginx.pid; done");
    request_image("idle after load").unwrap();

    let _controls = KINDS.map(|(name, _)| {
        let file = format!("{name}.pem");
        std::fs::copy(&file, keyring.0.join(&file)).unwrap();
        keyring.nginx(&nginx, name, false)
    });
    request_image("nginx with the keys").unwrap();
    std::fs::copy("rsa.der", "/run/rsa.der").unwrap();
    request_image("the key in DER").unwrap();
}

#[test]
#[ignore = "test-full"]
fn no_piece_is_left_of_a_signer_that_is_killed_in_the_middle_of_a_signature() {
    if role().is_some() {
        return be_killed();
    }
    let prepare = |lab: &mut lab::Lab| {
        Keyring::new(&lab.folder).add(KINDS[0].0, KINDS[0].1);
        (lab.key_module, lab.memory_mib) = (true, 320);
    };
    let mut pieces = Vec::new();
    observe_in_lab(prepare, |_, ram, folder| {
        pieces.push(Search::new(&folder.join("rsa.pem")).pieces_in(ram));
        if pieces.last() != Some(&0) {
            std::fs::write(folder.join("caught"), "").unwrap();
        }
    });
    println!("{pieces:?}");
    assert!(matches!(pieces[..], [.., (1..), 0]), "{pieces:?}");
}

fn be_killed() {
    let (keyring, cgroup) = (
        Keyring::in_the_lab(&["*.age"]),
        lab::Cgroup::named("signer").unwrap(),
    );
    let _signer = cgroup.around(|| keyring.serve(&["--key=rsa.age"])).unwrap();
    let stream = UnixStream::connect(keyring.0.join("sock")).unwrap();
    let keys = Entry::decode_all(&ask(&stream, LIST_ALL, &[]).1).unwrap();
    let request = DigestRequest {
        id: &keys[0].key.id[..],
        scheme: Scheme::Pkcs1,
        hash_first: Some(Hash::Sha256),
        data: b"load",
    };
    let (kind, body) = Request::Digest(request).encode();
    // Its last request fails.
    std::thread::spawn(move || while ask(&stream, kind, &body).0 == 0 {});
    let set_frozen = |state: &str| {
        cgroup.set("cgroup.freeze", state).unwrap();
        let is_done = || {
            cgroup
                .get("cgroup.events")
                .unwrap()
                .contains(&format!("frozen {state}"))
        };
        integration::eventually("the freezer", || is_done().then_some(()));
    };
    integration::eventually("a signature in progress", || {
        set_frozen("1");
        request_image("frozen").unwrap();
        let is_caught = std::fs::exists("caught").unwrap();
        if !is_caught {
            set_frozen("0");
        }
        is_caught.then_some(())
    });
    cgroup.kill().unwrap();
    cgroup.wait_until_empty().unwrap();
    lab::wait_for_the_key_module().unwrap();
    request_image("killed").unwrap();
}

/// nginx keeps only the seed. This is the control for the form that the signer computes with.
#[test]
fn the_search_finds_an_ed25519_key_as_ring_holds_it() {
    use std::os::unix::fs::FileExt;
    let (keyring, folder) = keyring(&[]);
    keyring.make_key("ed", ED25519);
    keyring.sh("openssl pkey -in ed.pem -outform DER | tail -c 32 >seed");
    let seed = std::fs::read(folder.path().join("seed")).unwrap();
    let pair = std::hint::black_box(Box::new(
        Ed25519KeyPair::from_seed_unchecked(&seed).unwrap(),
    ));
    let (mut bytes, address) = ([0; size_of::<Ed25519KeyPair>()], (&raw const *pair).addr());
    let memory = std::fs::File::open("/proc/self/mem").unwrap();
    memory.read_exact_at(&mut bytes, address as u64).unwrap();
    assert!(!bytes.windows(seed.len()).any(|part| part == seed));
    let search = Search::new(&folder.path().join("ed.pem"));
    assert!(search.pieces_among(&bytes) >= 2);
}
