//! The routes that look at and change a running signer, beside the `/clear` routes.
//!
//! | Request | Reply |
//! |---|---|
//! | `GET /keys` | 200 and a list of [`KeyStatus`](crate::KeyStatus) |
//! | `POST /keys/recipient` | 200 and `{"recipient": …}`, which is good for one key |
//! | `POST /keys` with `{"label", "recipient", "key_file"}` | 204, once the key is added |
//! | `PUT /keys` with the same | 204, once the label has passed to the key |
//! | `DELETE /keys` with `{"name", "retired"}` | 200 and `{"removed": n}` |
//! | `PUT /certificates` with `{"pem": …}` | 200 and the key's `{"label": …}` |
//! | `GET /metrics` | 200 and Prometheus text |

mod client;
mod metrics;
mod routes;

use serde::{Deserialize, Serialize};

pub use client::ApiClient;
pub use routes::Api;

#[derive(Serialize, Deserialize)]
struct Recipient {
    recipient: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NewKey {
    label: String,
    recipient: String,
    key_file: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Removal {
    name: String,
    #[serde(default)]
    retired: bool,
}

#[derive(Serialize, Deserialize)]
struct Removed {
    removed: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NewCertificates {
    pem: String,
}

#[derive(Serialize, Deserialize)]
struct Certified {
    label: String,
}
