//! What each request does.

use std::sync::Arc;

use control::{Machine, Reply, Routes, Target, read_body};
use serde_json::json;

use super::{Certified, NewCertificates, NewKey, Recipient, Removal, Removed, metrics};
use crate::store::Change;
use crate::{Certificates, Error, Locker, Signer};

/// It leaves room for a whole store of certificates, among which the signer finds a chain.
const LONGEST_BODY: usize = 2 << 20;
/// That of a file's name.
const LONGEST_LABEL: usize = 255;

/// All of a signer's routes, for [`control::Server::serve`].
pub struct Api {
    signer: Arc<Signer>,
    locker: Arc<Locker>,
}

impl Api {
    /// Those of the signer that `locker` locks.
    pub fn new(locker: Arc<Locker>) -> Self {
        let signer = Arc::clone(locker.signer());
        Self { signer, locker }
    }

    fn act(&self, method: &str, path: &str, body: &[u8]) -> Result<Reply, Error> {
        let signer = &*self.signer;
        Ok(match (method, path) {
            ("GET", "/keys") => Reply::Json(json!(signer.status())),
            ("POST", "/keys/recipient") => {
                let recipient = signer.expect_key();
                Reply::Json(json!(Recipient { recipient }))
            }
            ("POST", "/keys") => self.put(Change::Add, &read_body(body)?)?,
            ("PUT", "/keys") => self.put(Change::Replace, &read_body(body)?)?,
            ("DELETE", "/keys") => {
                let Removal { name, retired } = read_body(body)?;
                let removed = signer.remove(&name, retired)?;
                Reply::Json(json!(Removed { removed }))
            }
            ("PUT", "/certificates") => {
                let NewCertificates { pem } = read_body(body)?;
                let label = signer.set_certificates(&Certificates::parse(pem.as_bytes())?)?;
                Reply::Json(json!(Certified { label }))
            }
            ("GET", "/metrics") => {
                let is_locked = self.locker.wrapped_key().is_some();
                Reply::Prometheus(metrics::text(signer, is_locked))
            }
            _ => return Err(Error::NoSuchRoute(format!("{method} {path}"))),
        })
    }

    fn put(&self, change: Change, new: &NewKey) -> Result<Reply, Error> {
        if !(1..=LONGEST_LABEL).contains(&new.label.len()) {
            self.signer.stop_expecting(&new.recipient);
            return Err(Error::LabelLength(LONGEST_LABEL));
        }
        let signer = &self.signer;
        signer.receive_key(change, &new.label, &new.recipient, &new.key_file)?;
        Ok(Reply::Done)
    }
}

impl Routes for Api {
    fn target(&self) -> Result<Target, String> {
        let memory = Arc::clone(self.signer.memory());
        Ok(Target::new(Some(memory), self.locker.clone()))
    }

    fn answer(&self, method: &str, path: &str, body: &[u8]) -> Result<Reply, String> {
        let reply = self.act(method, path, body);
        reply.map_err(|error| error.to_string())
    }

    fn max_body(&self) -> usize {
        LONGEST_BODY
    }
}
