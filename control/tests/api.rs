//! The routes, over a real socket, on real encrypted memory.

mod mock;

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;

use control::{Client, LockSettings, Server, Socket};
use memory_backend::Memory;
use mock::Rig;

struct Api {
    _server: Server,
    rig: Rig,
    _socket: Socket,
    path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Api {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a sock, é");
        let socket = Socket::bind(&path).unwrap();
        let rig = Rig::new(LockSettings::default());
        rig.mock.memory.write(0, &[1; 8192]).unwrap();
        Self {
            _server: Server::serve(&socket, Arc::new(rig.life.clone())).unwrap(),
            rig,
            _socket: socket,
            path,
            _folder: folder,
        }
    }

    /// Sends no `Content-Type`.
    fn raw(&self, request_line: &str, body: &str) -> (u16, String) {
        let mut stream = UnixStream::connect(&self.path).unwrap();
        let head = format!(
            "Host: x\r\nConnection: close\r\nContent-Length: {}",
            body.len()
        );
        let request = format!("{request_line} HTTP/1.1\r\n{head}\r\n\r\n{body}");
        stream.write_all(request.as_bytes()).unwrap();
        let mut reply = String::new();
        // A refusal that leaves the body unread ends in a reset.
        let _ = stream.read_to_string(&mut reply);
        (
            reply[9..12].parse().unwrap(),
            reply.split_once("\r\n\r\n").unwrap().1.into(),
        )
    }

    fn fault(&self, request_line: &str, body: &str) -> String {
        let (status, reply) = self.raw(request_line, body);
        assert_eq!(status, 400, "{request_line} {body}");
        let reply: serde_json::Value = serde_json::from_str(&reply).unwrap();
        reply["fault_message"].as_str().unwrap().into()
    }

    fn pages(&self) -> usize {
        Client::new(&self.path).status().unwrap().pages
    }
}

#[test]
fn get_has_the_documented_fields() {
    let (status, body) = Api::new().raw("GET /clear", "");
    let body: serde_json::Value = serde_json::from_str(&body).unwrap();
    assert_eq!(status, 200);
    let expected = [
        ("pages", 1024),
        ("resident", 0),
        ("peak", 1),
        ("crypt", 2),
        ("faults", 0),
        ("evictions", 0),
        ("warm_keys", 1),
        ("exposed", 2),
    ];
    for (field, value) in expected {
        assert_eq!(body[field], value, "{field}");
    }
    assert!(body["key_root"] == "memory" && body["can_lock"] == true && body["locked"] == false);
}

#[test]
fn patch_resizes_whatever_the_editor_did_to_the_json() {
    let api = Api::new();
    for (body, pages) in [
        (r#"{"pages":200}"#, 200),
        ("\u{feff}{\"pages\": 300}", 300),
        ("\r\n{\r\n\t\"pages\": 400\r\n}\r\n", 400),
        (r#"{"pages":18446744073709551615}"#, usize::MAX),
    ] {
        assert_eq!(api.raw("PATCH /clear", body), (204, String::new()));
        assert_eq!(api.pages(), pages);
    }
}

#[test]
fn a_bad_body_is_named_and_changes_nothing() {
    let api = Api::new();
    for (body, named) in [
        (r#"{"pgaes": 512}"#, "pgaes"),
        (r#"{"pages": 512, "extra": 1}"#, "extra"),
        (r#"{"pages": 512, "pages": 600}"#, "duplicate field `pages`"),
        (r#"{"pages": -1}"#, "pages"),
        (r#"{"pages": 512.5}"#, "pages"),
        (r#"{"pages": 18446744073709551616}"#, "pages"),
        (r#"{"pages": "512"}"#, "pages"),
        (r#"{"pages": 127}"#, "at least 128"),
        ("{}", "pages"),
        ("[512]", "JSON object"),
        ("", "JSON object"),
        (r#"{"pages": 512} x"#, "trailing"),
        (&" ".repeat(20_000), "over 16384 bytes"),
    ] {
        let message = api.fault("PATCH /clear", body);
        assert!(message.contains(named), "{message}");
        assert_eq!(api.pages(), 1024);
    }
}

#[test]
fn each_action_reaches_the_memory_or_the_machine() {
    let api = Api::new();
    let (client, done) = (Client::new(&api.path), (204, String::new()));
    let act = |fields: &str| {
        api.raw(
            "PUT /clear/actions",
            &format!(r#"{{"action_type": {fields}}}"#),
        )
    };
    assert_eq!(
        (act(r#""Seal""#), act(r#""Rekey""#)),
        (done.clone(), done.clone())
    );
    assert_eq!(client.status().unwrap().rekeys, 1);
    assert!(api.fault("GET /clear/lock", "").contains("not locked"));
    for (body, cause) in [
        (r#"{"milliseconds": 10}"#, "cannot be seen"),
        (r#"{"milliseconds": 0}"#, "from 10 ms"),
        (r#"{"seconds": 1}"#, "seconds"),
    ] {
        assert!(api.fault("PUT /clear/advice", body).contains(cause));
    }
    assert_eq!(act(r#""Lock""#), done);
    assert!(client.status().unwrap().locked);
    assert_eq!(client.wrapped_key().ok(), api.rig.life.wrapped_key());
    let metrics = client.call("GET", "/metrics", "").unwrap();
    assert!(metrics.contains("\ncryptvmm_clear_locked 1\n"));
    assert!(metrics.contains("_rekeys_total counter\ncryptvmm_clear_rekeys_total 1\n"));
    assert_eq!(
        act(&format!(
            r#""Unlock", "key": "{}\r\n""#,
            hex::encode_upper(&*api.rig.key())
        )),
        done
    );
    assert!(client.ping().unwrap_err().to_string().contains("no pings"));
    assert_eq!(act(r#""Wipe""#), done);
    assert_eq!(api.rig.calls_so_far(), ["lock", "unlock", "wipe"]);
}

#[test]
fn a_subject_whose_pages_are_back_is_not_called_locked() {
    let api = Api::new();
    let client = Client::new(&api.path);
    client.lock().unwrap();
    assert!(client.status().unwrap().locked, "the control");
    api.rig.mock.parts.lock()[0].key = None;
    assert!(!client.status().unwrap().locked);
    client.unlock(&api.rig.key()).unwrap();
}

#[test]
fn a_bad_action_is_named_and_does_nothing() {
    let api = Api::new();
    for (body, named) in [
        (r#"{"action_type": "wipe"}"#, "`Wipe`"),
        (r#"{"action": "Wipe"}"#, "action_type"),
        (r#"{"action_type": "Wipe", "later": true}"#, "later"),
        (r#"{"action_type": "Wipe", "key": "00"}"#, "only Unlock"),
        (r#"{"action_type": "Unlock"}"#, "GET /clear/lock"),
        (
            r#"{"action_type": "Unlock", "key": "0011"}"#,
            "64 hexadecimal",
        ),
        (
            r#"{"action_type": "AGE-SECRET-KEY-1QQQQ"}"#,
            "never send an identity",
        ),
    ] {
        let message = api.fault("PUT /clear/actions", body);
        assert!(
            message.contains(named) && !message.contains("QQQQ"),
            "{message}"
        );
    }
    assert!(api.rig.calls_so_far().is_empty());
}

#[test]
fn a_body_that_is_too_long_is_refused_without_waiting_for_its_end() {
    let api = Api::new();
    let chunk = format!(
        "Transfer-Encoding: chunked\r\n\r\n5000\r\n{}",
        " ".repeat(0x5000)
    );
    for rest in ["Content-Length: 9999999999\r\n\r\n", &chunk] {
        let mut stream = UnixStream::connect(&api.path).unwrap();
        stream
            .set_read_timeout(Some(std::time::Duration::from_secs(120)))
            .unwrap();
        write!(stream, "PUT /clear/actions HTTP/1.1\r\nHost: x\r\n{rest}").unwrap();
        let mut status = [0; 12];
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 400");
    }
}

#[test]
fn an_unknown_route_or_method_is_a_fault() {
    let api = Api::new();
    assert!(api.fault("GET /clearr", "").contains("no GET /clearr"));
    assert!(api.fault("PUT /clear", "{}").contains("no PUT /clear"));
}

#[test]
fn a_silent_client_holds_up_no_other() {
    let api = Api::new();
    let mut silent = UnixStream::connect(&api.path).unwrap();
    silent
        .write_all(b"PATCH /clear HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        .unwrap();
    assert_eq!(api.pages(), 1024);
}

#[test]
fn the_socket_is_private_and_only_a_dead_ones_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vm.sock");
    let refusal = |path| Socket::bind(path).err().unwrap().to_string();

    drop(UnixListener::bind(&path).unwrap());
    let live = Socket::bind(&path).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(refusal(&path).contains("a running process"));
    assert!(UnixStream::connect(&path).is_ok());
    drop(live);
    assert!(!path.exists());

    std::fs::write(&path, "notes").unwrap();
    assert!(refusal(&path).contains("not a socket"));
    assert_eq!(std::fs::read(&path).unwrap(), b"notes");
    let long = folder.path().join("x".repeat(108));
    assert!(refusal(&long).contains("107 bytes"));
}
