//! A blocking client for the routes.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use memory_backend::ClearRange;
use rustix::net::sockopt::socket_peercred;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use crate::advice::{Advice, Watch};
use crate::types::{ActionType, ClearStatus, Fault, Lock, Report, Resize};

const STATUS_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY: u64 = 64 << 20;

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// Nothing answered.
    #[error("nothing answers at {}: {cause}. Is a VM, program or signer running with that --api-sock?", path.display())]
    Unreachable {
        /// The socket.
        path: PathBuf,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// The server refused, with this message.
    #[error("{0}")]
    Refused(String),
    /// The reply made no sense.
    #[error("the reply was cut short, or is not cryptvmm's")]
    BadReply,
}

/// Talks to the socket at a path, with a connection for each request.
#[derive(Clone, Debug)]
pub struct Client {
    path: PathBuf,
}

impl Client {
    /// A client for the socket at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    /// Reads the counters.
    pub fn status(&self) -> Result<ClearStatus, ClientError> {
        Ok(self.report()?.clear)
    }

    /// The same, with the processes of a program.
    pub fn report(&self) -> Result<Report, ClientError> {
        self.get("/clear")
    }

    /// Resizes Clear, and returns once the new bound holds.
    pub fn resize(&self, pages: impl Into<ClearRange>) -> Result<(), ClientError> {
        let range = pages.into();
        let pages = range.least();
        let most_pages = Some(range.most()).filter(|&most| most > pages);
        let body = serde_json::json!(Resize { pages, most_pages }).to_string();
        self.request("PATCH /clear", &body, None).map(drop)
    }

    /// Watches the guest for up to `period`, and predicts what other sizes of Clear would cost it.
    pub fn advise(&self, period: Duration) -> Result<Advice, ClientError> {
        let milliseconds = period.as_millis().try_into().unwrap_or(u64::MAX);
        let body = serde_json::json!(Watch { milliseconds }).to_string();
        json(&self.request("PUT /clear/advice", &body, None)?)
    }

    /// The same for a `first` period, and twice more, each four times as long, while the work keeps
    /// using new pages. Work that thrashes gets the longest at once. `announce` is told of each.
    pub fn advise_until_settled(
        &self,
        first: Duration,
        announce: impl Fn(Duration),
    ) -> Result<Advice, ClientError> {
        let mut period = first;
        loop {
            announce(period);
            let advice = self.advise(period)?;
            match advice.next_watch(period, 16 * first) {
                Some(next) => period = next,
                None => return Ok(advice),
            }
        }
    }

    /// Empties Clear.
    pub fn seal(&self) -> Result<(), ClientError> {
        self.act(ActionType::Seal)
    }

    /// Replaces every section key, and returns when the old ones are gone.
    pub fn rekey(&self) -> Result<(), ClientError> {
        self.act(ActionType::Rekey)
    }

    /// Locks the VM, and returns when no page and no key is left.
    pub fn lock(&self) -> Result<(), ClientError> {
        self.act(ActionType::Lock)
    }

    /// The key of the lock, for [`Identity::unwrap`](crate::Identity::unwrap).
    pub fn wrapped_key(&self) -> Result<String, ClientError> {
        self.get("/clear/lock").map(|lock: Lock| lock.wrapped_key)
    }

    /// Resumes the VM, given the unwrapped key.
    pub fn unlock(&self, key: &[u8]) -> Result<(), ClientError> {
        let mut digits = Zeroizing::new(vec![0; 2 * key.len()]);
        hex::encode_to_slice(key, &mut digits).expect("there are two digits for each byte");
        let parts = [
            br#"{"action_type": "Unlock", "key": ""#,
            &digits[..],
            br#""}"#,
        ];
        let body = Zeroizing::new(parts.concat());
        self.request("PUT /clear/actions", &body, None).map(drop)
    }

    /// Gives it the host's recipients, unless it has its own. Only root may.
    pub fn set_recipients(&self, of_host: &impl serde::Serialize) -> Result<(), ClientError> {
        let body = serde_json::json!(of_host).to_string();
        self.request("PUT /clear/recipients", &body, None).map(drop)
    }

    /// Puts off the automatic lock.
    pub fn ping(&self) -> Result<(), ClientError> {
        self.act(ActionType::Ping)
    }

    /// Ends the VM, and returns when its keys and Clear are gone.
    pub fn wipe(&self) -> Result<(), ClientError> {
        self.act(ActionType::Wipe)
    }

    /// Stops a VM's vCPUs and devices.
    pub fn pause(&self) -> Result<(), ClientError> {
        (self.call("PATCH", "/vm", r#"{"state": "Paused"}"#)).map(drop)
    }

    /// Undoes [`Self::pause`].
    pub fn resume(&self) -> Result<(), ClientError> {
        (self.call("PATCH", "/vm", r#"{"state": "Resumed"}"#)).map(drop)
    }

    /// Saves a paused VM in one file. A relative `path` is from the VMM's folder.
    pub fn snapshot(&self, path: &str) -> Result<(), ClientError> {
        let body = serde_json::json!({ "path": path }).to_string();
        self.call("PUT", "/snapshot/save", &body).map(drop)
    }

    /// Saves a VM and copies of its disks in a new folder, by the VM's own path to it.
    pub fn backup(&self, path: &str) -> Result<(), ClientError> {
        let body = serde_json::json!({ "path": path }).to_string();
        self.call("PUT", "/snapshot/backup", &body).map(drop)
    }

    /// The bytes of memory that a snapshot in progress has been through, and all of them.
    pub fn snapshot_progress(&self) -> Result<Option<(u64, u64)>, ClientError> {
        let reply: serde_json::Value = self.get("/snapshot/progress")?;
        let total = reply["total_bytes"].as_u64().filter(|&bytes| bytes > 0);
        Ok(reply["saved_bytes"].as_u64().zip(total))
    }

    /// Types Ctrl-Alt-Del, which asks the guest to shut down.
    pub fn send_ctrl_alt_del(&self) -> Result<(), ClientError> {
        (self.call("PUT", "/actions", r#"{"action_type": "SendCtrlAltDel"}"#)).map(drop)
    }

    /// Types Ctrl-Alt-Del, and waits until the VM has ended and been wiped. Returns false if it has
    /// not after `patience`.
    pub fn shut_down(&self, patience: Duration) -> Result<bool, ClientError> {
        // The server closes it only after the wipe, or to make room for another client.
        let mut witness = UnixStream::connect(&self.path).map_err(|e| self.unreachable(e))?;
        let (server, start) = (socket_peercred(&witness), Instant::now());
        self.send_ctrl_alt_del()?;
        loop {
            let left = patience.saturating_sub(start.elapsed());
            let waited = witness.set_read_timeout(Some(left.max(Duration::from_millis(1))));
            match waited.and_then(|()| witness.read_to_end(&mut Vec::new())) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() != io::ErrorKind::ConnectionReset => {
                    return Err(self.unreachable(error));
                }
                _ => {}
            }
            match UnixStream::connect(&self.path) {
                // Not a new VM at the same path.
                Ok(again) if socket_peercred(&again) == server => witness = again,
                _ => return Ok(true),
            }
        }
    }

    /// Reads any route that answers with JSON.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ClientError> {
        json(&self.request(&format!("GET {path}"), "", Some(STATUS_TIMEOUT))?)
    }

    /// Sends any request, and returns the body of a reply that is a success.
    pub fn call(&self, method: &str, path: &str, body: &str) -> Result<String, ClientError> {
        self.call_within(method, path, body, None)
    }

    /// The same, giving up on a server that is silent for `patience`.
    pub fn call_within(
        &self,
        method: &str,
        path: &str,
        body: &str,
        patience: Option<Duration>,
    ) -> Result<String, ClientError> {
        let reply = self.request(&format!("{method} {path}"), body, patience)?;
        String::from_utf8(reply).map_err(|_| ClientError::BadReply)
    }

    fn act(&self, action_type: ActionType) -> Result<(), ClientError> {
        let body = serde_json::json!({ "action_type": action_type }).to_string();
        self.request("PUT /clear/actions", &body, None).map(drop)
    }

    fn unreachable(&self, cause: io::Error) -> ClientError {
        let path = self.path.clone();
        ClientError::Unreachable { path, cause }
    }

    fn request(
        &self,
        route: &str,
        body: impl AsRef<[u8]>,
        timeout: Option<Duration>,
    ) -> Result<Vec<u8>, ClientError> {
        let body = body.as_ref();
        let head = format!(
            "{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        // The body may be a key.
        let request = Zeroizing::new([head.as_bytes(), body].concat());
        let mut reply = Vec::new();
        let exchange = UnixStream::connect(&self.path).and_then(|mut stream| {
            stream.set_read_timeout(timeout)?;
            stream.write_all(&request)?;
            stream.take(MAX_REPLY).read_to_end(&mut reply)
        });
        exchange.map_err(|cause| self.unreachable(cause))?;

        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut headers);
        let Ok(httparse::Status::Complete(body_start)) = head.parse(&reply) else {
            return Err(ClientError::BadReply);
        };
        let body = &reply[body_start..];
        match head.code {
            Some(200..300) => Ok(body.to_vec()),
            _ => Err(ClientError::Refused(json::<Fault>(body)?.fault_message)),
        }
    }
}

fn json<T: DeserializeOwned>(body: &[u8]) -> Result<T, ClientError> {
    serde_json::from_slice(body).map_err(|_| ClientError::BadReply)
}
