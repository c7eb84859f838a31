//! The routes, over a real socket, on real encrypted memory.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;

use control::{Client, Server, Socket};
use memory_backend::{Config, EncryptedMemory, Memory};

struct Api {
    _server: Server,
    _socket: Socket,
    path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Api {
    fn serving(memory: Option<Arc<EncryptedMemory>>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a sock, é");
        let socket = Socket::bind(&path).unwrap();
        Self {
            _server: Server::start(&socket, memory).unwrap(),
            _socket: socket,
            path,
            _folder: folder,
        }
    }

    fn new() -> Self {
        let memory = EncryptedMemory::new(Config::new(1 << 20)).unwrap();
        memory.write(0, &[1; 8192]).unwrap();
        Self::serving(Some(Arc::new(memory)))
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
    ];
    for (field, value) in expected {
        assert_eq!(body[field], value, "{field}");
    }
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
fn with_encryption_off_the_routes_say_so() {
    let api = Api::serving(None);
    let error = Client::new(&api.path).resize(512).unwrap_err();
    assert!(error.to_string().contains("--encryption off"));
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
