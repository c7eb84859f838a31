//! Firecracker's API, as a launcher uses it.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::Value;

use crate::{Guest, Launch, cryptvmm, eventually};

/// Sends one request, and returns the status, the headers in lower case, and the body.
pub fn exchange(socket: &Path, route: &str, body: &str) -> io::Result<(u16, String, String)> {
    let mut stream = UnixStream::connect(socket)?;
    let head = format!(
        "Host: x\r\nConnection: close\r\nContent-Length: {}",
        body.len()
    );
    stream.write_all(format!("{route} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    let (head, body) = reply
        .split_once("\r\n\r\n")
        .ok_or(io::ErrorKind::UnexpectedEof)?;
    let status = head[9..12].parse().map_err(io::Error::other)?;
    Ok((status, head.to_lowercase(), body.into()))
}

impl Guest {
    /// `cryptvmm` with no subcommand, and more `arguments`.
    pub fn firecracker(arguments: &[&str]) -> Launch {
        Launch::new(cryptvmm(arguments))
    }

    /// Waits until the API answers.
    pub fn serving(self) -> Self {
        eventually("the API", || {
            let messages = self.messages.text();
            let has_failed = messages.contains("error: ") || messages.contains("panicked");
            assert!(!has_failed, "{messages}");
            exchange(&self.socket(), "GET /", "").ok()
        });
        self
    }

    /// The JSON at `path`.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.expect(200, &format!("GET {path}"), "")).expect("JSON")
    }

    /// Sends a request such as `PUT /actions`, whose reply must be 204.
    #[track_caller]
    pub fn ask(&self, route: &str, body: impl ToString) {
        self.expect(204, route, &body.to_string());
    }

    /// Sends one whose reply must be 400, with a message that has `named` in it.
    #[track_caller]
    pub fn refuses(&self, route: &str, body: impl ToString, named: &str) {
        let reply = self.expect(400, route, &body.to_string());
        let reply: Value = serde_json::from_str(&reply).expect("JSON");
        let message = reply["fault_message"].as_str().expect("a fault_message");
        assert!(message.contains(named), "{route}: {message}");
    }

    /// Sends a request whose reply must have `status`, and returns its body.
    #[track_caller]
    pub fn expect(&self, status: u16, route: &str, body: &str) -> String {
        let (actual, _, reply) = exchange(&self.socket(), route, body).expect("the API answers");
        assert_eq!(actual, status, "{route} {body}: {reply}");
        reply
    }
}
