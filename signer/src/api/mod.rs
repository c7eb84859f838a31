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

mod bodies;
mod client;
mod metrics;
mod routes;

pub use client::ApiClient;
pub use routes::Api;
