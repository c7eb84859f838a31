//! A TPM that stops answering holds up no wipe, which takes the private keys and says what it
//! has missed.
//!
//! Each signer is a child process, since a memory whose TPM fails ends its process.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use control::{Client, Identity, LockSettings, Recipients, Server, Socket};
use integration::signer::{RSA, Search};
use integration::{eventually, relay_to_tpm, sh, this_test};
use lab::Swtpm;
use memory_backend::{KeyRoot, Protection, scrubbed_deeply};
use signer::wire::{self, DigestRequest, LIST, PublicKey, SIGN, Scheme};
use signer::{PrivateKey, Signer};
use tempfile::TempDir;

use crate::support::CHILD;

/// How long a memory waits for a simulated TPM.
const TPM_DEADLINE: Duration = Duration::from_secs(30);

/// A signer whose TPM has just been sent a command that it will never answer.
struct Stuck {
    child: Child,
    api: Client,
    since: Instant,
    folder: TempDir,
    _tpm: (Swtpm, UnixStream),
}

impl Stuck {
    /// If `when_cold`, the signature is stuck before it has its key, and otherwise as it seals it
    /// again. In the child this never returns.
    fn in_a_signature(when_cold: bool) -> Self {
        if std::env::var_os(CHILD).is_some() {
            serve(Duration::from_millis(if when_cold {
                10
            } else {
                3_600_000
            }));
        }
        let (folder, tpm) = (tempfile::tempdir().unwrap(), Swtpm::start().unwrap());
        let path = |name: &str| folder.path().join(name);
        sh(&format!("openssl genpkey {RSA} -out {:?}", path("key.pem")));
        let is_deaf = Arc::new(AtomicBool::new(false));
        let unanswered = relay_to_tpm(&path("tpm"), &tpm, Arc::clone(&is_deaf));

        let test = this_test();
        let mut command = Command::new(&test[0]);
        command.args(&test[1..]).env(CHILD, "").current_dir(&folder);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("serving")));
        let api = Client::new(path("api"));
        eventually("cold keys", || {
            (!when_cold || api.status().unwrap().warm_keys == 0).then_some(())
        });

        is_deaf.store(true, SeqCst);
        let client = UnixStream::connect(path("sock")).unwrap();
        wire::send(&client, LIST, &[]).unwrap();
        let keys = PublicKey::decode_all(&wire::receive(&client).unwrap().1).unwrap();
        let request = DigestRequest {
            id: &keys[0].id,
            scheme: Scheme::Pkcs1,
            hash_first: None,
            data: b"a digest",
        };
        let since = Instant::now();
        wire::send(&client, SIGN, &request.encode()).unwrap();
        let link = unanswered.recv_timeout(integration::PATIENCE).unwrap();
        Self {
            child,
            api,
            since,
            folder,
            _tpm: (tpm, link),
        }
    }

    /// How many pieces of the key the child has, in the memory that a debugger can read.
    fn pieces_of_the_key(&self) -> usize {
        let process = format!("/proc/{}", self.child.id());
        let memory = File::open(format!("{process}/mem")).unwrap();
        let maps = std::fs::read_to_string(format!("{process}/maps")).unwrap();
        let mut dump = Vec::new();
        for line in maps.lines().filter(|line| line.contains(" rw")) {
            let mut ends = line.split([' ', '-']);
            let [start, end] = [(); 2].map(|()| u64::from_str_radix(ends.next().unwrap(), 16));
            for address in (start.unwrap()..end.unwrap()).step_by(4096) {
                let mut page = [0; 4096];
                if memory.read_exact_at(&mut page, address).is_ok() && page != [0; 4096] {
                    dump.extend(page);
                }
            }
        }
        let path = self.folder.path();
        std::fs::write(path.join("dump"), dump).unwrap();
        Search::new(&path.join("key.pem")).pieces_in(&path.join("dump"))
    }

    fn wipe(&self) {
        let refusal = self.api.wipe().unwrap_err().to_string();
        assert!(refusal.contains("may have a key on its stack"), "{refusal}");
        let has_waited = self.since.elapsed() >= TPM_DEADLINE;
        assert!(!has_waited, "the wipe waited until the TPM was given up");
    }
}

impl Drop for Stuck {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn serve_api(signer: &Arc<Signer>) -> (Server, Socket) {
    let settings = LockSettings {
        recipients: Some(Recipients::parse(&[Identity::generate().1]).unwrap()),
        ..Default::default()
    };
    let life = Arc::new(signer::lifecycle(signer, settings, drop));
    let socket = Socket::bind("api".as_ref()).unwrap();
    (Server::serve(&socket, life).unwrap(), socket)
}

fn serve(drop_keys_after: Duration) -> ! {
    let protection = Protection {
        key_root: KeyRoot::Tpm("tpm".into()),
        drop_keys_after,
        ..Protection::default()
    };
    let signer = scrubbed_deeply(|| {
        let file = std::fs::read("key.pem").unwrap();
        let key = PrivateKey::parse(&file, &|| unreachable!()).unwrap();
        Arc::new(Signer::new(&[("key".into(), key)], protection).unwrap())
    });
    let _api = serve_api(&signer);
    let listener = UnixListener::bind("sock").unwrap();
    println!("serving");
    signer::serve(&signer, &listener)
}

#[test]
fn a_wipe_does_not_wait_for_a_signature_and_says_what_is_left() {
    Stuck::in_a_signature(true).wipe();
}

#[test]
fn neither_a_status_nor_a_wipe_waits_for_a_lock_that_waits_for_a_signature() {
    let stuck = Stuck::in_a_signature(true);
    let api = stuck.api.clone();
    let lock = thread::spawn(move || api.lock());
    for _ in 0..200 {
        assert!(!stuck.api.status().unwrap().locked);
    }
    stuck.wipe();
    drop(stuck);
    assert!(lock.join().unwrap().is_err());
}

#[test]
fn a_wipe_takes_the_key_from_a_signature_that_cannot_seal_it_again() {
    let stuck = Stuck::in_a_signature(false);
    assert!(stuck.pieces_of_the_key() > 0);
    stuck.wipe();
    assert_eq!(stuck.pieces_of_the_key(), 0);
}

#[test]
fn the_status_shows_a_thread_that_a_lock_has_missed_until_it_comes_back() {
    crate::support::in_a_child(|_| {
        memory_backend::host::reach_every_thread();
        let signer = Arc::new(Signer::new(&[], Protection::default()).unwrap());
        let (_server, api) = (serve_api(&signer), Client::new("api"));

        let ((hangs, is_hanging), (release, is_released)) = (channel(), channel::<()>());
        thread::spawn(move || scrubbed_deeply(|| (hangs.send(()), is_released.recv())));
        is_hanging.recv().unwrap();
        assert!(api.lock().unwrap_err().to_string().contains("registers"));
        let status = api.status().unwrap();
        assert!(status.locked && status.stuck_thread, "{status:?}");
        drop(release);
        api.lock().unwrap();
        assert!(!api.status().unwrap().stuck_thread);
    });
}
