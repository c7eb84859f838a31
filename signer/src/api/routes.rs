//! What each request does.

use std::sync::Arc;

use control::{Failure, Lifecycle, Reply, Routes, read_body};
use serde_json::json;

use super::bodies::{Certified, NewCertificates, NewKey, Recipient, Removal, Removed};
use super::metrics;
use crate::error::Error;
use crate::key::certificates::Certificates;
use crate::store::{Change, Signer};

/// It leaves room for a whole store of certificates, among which the signer finds a chain.
const LONGEST_BODY: usize = 2 << 20;
/// That of a file's name.
const LONGEST_LABEL: usize = 255;

/// All of a signer's routes, for [`control::Server::serve`].
pub struct Api {
    signer: Arc<Signer>,
    life: Lifecycle,
}

impl Api {
    /// Those of `signer`, whose [`lifecycle`](crate::lifecycle) is `life`.
    pub fn new(signer: Arc<Signer>, life: Lifecycle) -> Self {
        Self { signer, life }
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
    fn target(&self) -> Result<Lifecycle, Failure> {
        Ok(self.life.clone())
    }

    fn answer(&self, method: &str, path: &str, body: &[u8]) -> Result<Reply, Failure> {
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
            ("GET", "/metrics") => Reply::Prometheus(metrics::text(signer, &self.life.report()?)),
            _ => return Err(Error::NoSuchRoute(format!("{method} {path}")).into()),
        })
    }

    fn max_body(&self) -> usize {
        LONGEST_BODY
    }
}
