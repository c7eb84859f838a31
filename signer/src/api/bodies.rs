//! The bodies of requests and replies.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct Recipient {
    pub(super) recipient: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NewKey {
    pub(super) label: String,
    pub(super) recipient: String,
    pub(super) key_file: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Removal {
    pub(super) name: String,
    #[serde(default)]
    pub(super) retired: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Removed {
    pub(super) removed: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NewCertificates {
    pub(super) pem: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Certified {
    pub(super) label: String,
}
