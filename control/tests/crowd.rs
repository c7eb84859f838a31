//! However many clients there are and whatever they do, a lock and a wipe get through.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use control::{Client, MAX_CLIENTS, MAX_HEAD, Machine, Reply, Routes, Server, Socket, Target};
use memory_backend::{Config, EncryptedMemory};
use parking_lot::RwLock;

const PATIENCE: Duration = Duration::from_secs(120);
const LOCK: &str = r#"{"action_type": "Lock"}"#;

/// `/stuck` waits while `requests` is held, and a lock while `locks` is.
#[derive(Clone)]
struct Mock {
    memory: Arc<EncryptedMemory>,
    requests: Arc<RwLock<()>>,
    locks: Arc<RwLock<()>>,
    started: Sender<&'static str>,
}

impl Machine for Mock {
    fn can_lock(&self) -> bool {
        true
    }

    fn wrapped_key(&self) -> Option<String> {
        None
    }

    fn lock(&self) -> Result<(), String> {
        let _ = self.started.send("lock");
        drop(self.locks.read());
        Ok(())
    }

    fn unlock(&self, _: &[u8]) -> Result<(), String> {
        Err("not locked".into())
    }

    fn ping(&self) -> Result<(), String> {
        Ok(())
    }

    fn wipe(&self) -> Result<(), String> {
        self.started.send("wipe").unwrap();
        Ok(())
    }
}

impl Routes for Mock {
    fn target(&self) -> Result<Target, String> {
        Ok(Target::new(
            Some(self.memory.clone()),
            Arc::new(self.clone()),
        ))
    }

    fn answer(&self, _: &str, path: &str, _: &[u8]) -> Result<Reply, String> {
        if path == "/stuck" {
            let _ = self.started.send("stuck");
            drop(self.requests.read());
        }
        Ok(Reply::Done)
    }

    fn holds_secrets(&self, path: &str) -> bool {
        path == "/secret"
    }
}

struct Rig {
    _server: Server,
    _socket: Socket,
    mock: Mock,
    started: Receiver<&'static str>,
    path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        let (folder, (sender, started)) = (tempfile::tempdir().unwrap(), channel());
        let path = folder.path().join("sock");
        let mock = Mock {
            memory: Arc::new(EncryptedMemory::new(Config::new(1 << 20)).unwrap()),
            requests: Arc::default(),
            locks: Arc::default(),
            started: sender,
        };
        let socket = Socket::bind(&path).unwrap();
        Self {
            _server: Server::serve(&socket, Arc::new(mock.clone())).unwrap(),
            _socket: socket,
            mock,
            started,
            path,
            _folder: folder,
        }
    }

    fn client_that_sent(&self, text: &str) -> UnixStream {
        let mut stream = UnixStream::connect(&self.path).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        // It may have been cut off already.
        let _ = stream.write_all(text.as_bytes());
        stream
    }

    /// Sends `request` from one client after another, until `count` of them are being worked on.
    fn occupy(&self, count: usize, request: &str, name: &str) -> Vec<UnixStream> {
        let start = |_| {
            let client = self.client_that_sent(request);
            assert_eq!(self.started.recv_timeout(PATIENCE), Ok(name));
            client
        };
        (0..count).map(start).collect()
    }
}

fn is_open(mut stream: &UnixStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    stream
        .read(&mut [0])
        .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

fn status(mut stream: &UnixStream) -> String {
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start[9..]).into()
}

#[test]
fn idle_and_slow_clients_make_room_the_quietest_first() {
    let rig = Rig::new();
    let beginnings = [
        "",
        "GET / HTTP/1.1\r\nX: unfinished",
        "PUT /clear/actions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{",
    ];
    let crowd: Vec<_> = (0..300)
        .map(|n| rig.client_that_sent(beginnings[n % 3]))
        .collect();
    Client::new(&rig.path).lock().unwrap();
    assert_eq!(rig.started.try_recv(), Ok("lock"));
    assert_eq!(
        crowd.iter().filter(|it| is_open(it)).count(),
        MAX_CLIENTS - 1
    );
    assert!(!is_open(&crowd[0]) && is_open(&crowd[299]));
}

#[test]
fn stuck_requests_hold_up_no_lock_and_stuck_locks_no_wipe() {
    const STUCK: &str = "GET /stuck HTTP/1.1\r\n\r\n";
    let rig = Rig::new();
    let (client, requests) = (Client::new(&rig.path), rig.mock.requests.write());
    let mut working = rig.occupy(16, STUCK, "stuck");
    let _waiting: Vec<_> = (0..200).map(|_| rig.client_that_sent(STUCK)).collect();
    client.lock().unwrap();
    assert_eq!(rig.started.try_iter().collect::<Vec<_>>(), ["lock"]);

    let locks = rig.mock.locks.write();
    let len = LOCK.len();
    let lock = format!("PUT /clear/actions HTTP/1.1\r\nContent-Length: {len}\r\n\r\n{LOCK}");
    working.extend(rig.occupy(8, &lock, "lock"));
    let _waiting_too: Vec<_> = (0..200).map(|_| rig.client_that_sent(&lock)).collect();
    client.wipe().unwrap();
    assert_eq!(rig.started.try_iter().collect::<Vec<_>>(), ["wipe"]);

    drop((requests, locks));
    assert!(working.iter().all(|client| status(client) == "204"));
}

#[test]
fn a_head_past_the_limit_is_refused_without_waiting_for_its_end() {
    let rig = Rig::new();
    let head = |len| format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(len));
    assert_eq!(status(&rig.client_that_sent(&head(4 * MAX_HEAD))), "431");
    assert_eq!(
        status(&rig.client_that_sent(&(head(MAX_HEAD - 100) + "\r\n\r\n"))),
        "204"
    );
}

#[test]
fn only_a_connection_that_has_carried_secrets_is_not_kept() {
    let rig = Rig::new();
    let get = |path| format!("GET {path} HTTP/1.1\r\n\r\n");
    let mut client = rig.client_that_sent(&(get("/a") + &get("/secret") + &get("/b")));
    let mut replies = String::new();
    client.read_to_string(&mut replies).unwrap();
    assert_eq!(replies.matches("HTTP/1.1 204").count(), 2);
}
