//! However many clients there are and whatever they do, a lock and a wipe get through.

mod mock;

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use control::{
    Client, Failure, Lifecycle, LockSettings, MAX_CLIENTS, MAX_HEAD, Reply, Routes, Server, Socket,
};
use mock::{Mock, PATIENCE};
use parking_lot::RwLock;

const LOCK: &str = r#"{"action_type": "Lock"}"#;

/// `/stuck` waits while `requests` is held.
struct Slow {
    life: Lifecycle,
    mock: Arc<Mock>,
    requests: Arc<RwLock<()>>,
}

impl Routes for Slow {
    fn target(&self) -> Result<Lifecycle, Failure> {
        Ok(self.life.clone())
    }

    fn answer(&self, _: &str, path: &str, _: &[u8]) -> Result<Reply, Failure> {
        if path == "/stuck" {
            self.mock.note("stuck");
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
    mock: Arc<Mock>,
    requests: Arc<RwLock<()>>,
    started: Receiver<&'static str>,
    path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        let (folder, requests) = (tempfile::tempdir().unwrap(), Arc::default());
        let path = folder.path().join("sock");
        let mock::Rig {
            mock, life, calls, ..
        } = mock::Rig::new(LockSettings::default());
        let routes = Slow {
            life,
            mock: Arc::clone(&mock),
            requests: Arc::clone(&requests),
        };
        let socket = Socket::bind(&path).unwrap();
        Self {
            _server: Server::serve(&socket, Arc::new(routes)).unwrap(),
            _socket: socket,
            mock,
            requests,
            started: calls,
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
    let (client, requests) = (Client::new(&rig.path), rig.requests.write());
    let mut working = rig.occupy(16, STUCK, "stuck");
    let _waiting: Vec<_> = (0..200).map(|_| rig.client_that_sent(STUCK)).collect();
    client.status().unwrap();
    client.lock().unwrap();
    assert_eq!(rig.started.try_iter().collect::<Vec<_>>(), ["lock"]);

    let locks = rig.mock.locks.write();
    let len = LOCK.len();
    let lock = format!("PUT /clear/actions HTTP/1.1\r\nContent-Length: {len}\r\n\r\n{LOCK}");
    // The others that have a thread wait behind this one.
    working.extend(rig.occupy(1, &lock, "lock"));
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
