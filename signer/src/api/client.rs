//! A blocking client for the routes.

use std::path::PathBuf;

use control::{ClientError, Recipients};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::bodies::{Certified, NewCertificates, NewKey, Recipient, Removal, Removed};
use crate::error::Error;
use crate::key::PrivateKey;
use crate::key::certificates::Certificates;
use crate::key_file;
use crate::store::KeyStatus;

/// Talks to the API socket of a signer in another process.
#[derive(Clone, Debug)]
pub struct ApiClient(control::Client);

impl ApiClient {
    /// A client for the socket at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(control::Client::new(path))
    }

    /// As [`Signer::status`](crate::Signer::status).
    pub fn status(&self) -> Result<Vec<KeyStatus>, Error> {
        read(&self.call("GET", "/keys", "")?)
    }

    /// As [`Signer::add`](crate::Signer::add). Call it on scrubbed stack.
    pub fn add(&self, label: &str, key: PrivateKey) -> Result<(), Error> {
        self.deliver("POST", label, key)
    }

    /// As [`Signer::replace`](crate::Signer::replace). Call it on scrubbed stack.
    pub fn replace(&self, label: &str, key: PrivateKey) -> Result<(), Error> {
        self.deliver("PUT", label, key)
    }

    /// As [`Signer::set_certificates`](crate::Signer::set_certificates).
    pub fn set_certificates(&self, certificates: &Certificates) -> Result<String, Error> {
        let pem = certificates.to_pem();
        let body = json!(NewCertificates { pem }).to_string();
        let Certified { label } = read(&self.call("PUT", "/certificates", &body)?)?;
        Ok(label)
    }

    /// As [`Signer::remove`](crate::Signer::remove).
    pub fn remove(&self, name: &str, only_retired: bool) -> Result<usize, Error> {
        let (name, retired) = (name.into(), only_retired);
        let body = json!(Removal { name, retired }).to_string();
        let Removed { removed } = read(&self.call("DELETE", "/keys", &body)?)?;
        Ok(removed)
    }

    /// The metrics, in Prometheus' text format.
    pub fn metrics(&self) -> Result<String, Error> {
        self.call("GET", "/metrics", "")
    }

    fn deliver(&self, method: &str, label: &str, key: PrivateKey) -> Result<(), Error> {
        let Recipient { recipient } = read(&self.call("POST", "/keys/recipient", "")?)?;
        let recipients = Recipients::of_a_peer(&recipient)?;
        let new = NewKey {
            label: label.into(),
            recipient,
            key_file: key_file::encrypt(&key, &recipients)?,
        };
        // The signer may have to wait for a TPM.
        drop(key);
        self.call(method, "/keys", &json!(new).to_string())?;
        Ok(())
    }

    fn call(&self, method: &str, path: &str, body: &str) -> Result<String, Error> {
        let reply = self.0.call(method, path, body);
        reply.map_err(|error| match error {
            ClientError::Unreachable { path, cause } => Error::Unreachable(path, cause),
            other => other.into(),
        })
    }
}

fn read<T: DeserializeOwned>(reply: &str) -> Result<T, Error> {
    serde_json::from_str(reply).map_err(|_| ClientError::BadReply.into())
}
