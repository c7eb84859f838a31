//! The [`Lifecycle`] of anything that holds secrets: its locks, its wipe, its signals and its metrics.
//! With it come the `/clear` routes and their client, on a Unix socket that other [`Routes`] can share.
//!
//! ```no_run
//! # fn serve(subject: std::sync::Arc<dyn control::Subject>) -> Result<(), control::Failure> {
//! let signals = control::Signals::block()?;
//! let life = control::Lifecycle::new(subject, control::LockSettings::default());
//! let socket = control::Socket::bind("api.sock".as_ref())?;
//! let _server = control::Server::serve(&socket, std::sync::Arc::new(life.clone()))?;
//! let _dead_man = life.watch_for_pings()?;
//! signals.obey(&life)?;
//! # Ok(()) }
//! ```
//!
//! | Request | Reply |
//! |---|---|
//! | `GET /clear` | 200 and a [`Report`] |
//! | `PATCH /clear` with `{"pages": n}` | 204, once the new bound holds |
//! | `PUT /clear/actions` with `{"action_type": …}` | 204, once it is done |
//! | `PUT /clear/advice` with `{"milliseconds": n}` | 200 and an [`Advice`], after that long |
//! | `GET /clear/lock` | 200 and `{"wrapped_key": "…"}`, while locked |
//! | `PUT /clear/recipients` with the host's, from root | 204 |
//! | anything wrong | 400 and `{"fault_message": "…"}` |

mod advice;
mod body;
mod client;
mod connections;
mod fan_out;
pub mod host;
mod identity_file;
mod input;
mod json;
mod lifecycle;
pub mod metrics;
mod program;
pub mod recipient;
mod routes;
mod server;
mod service;
mod signals;
mod socket;
mod sys;
pub mod text;
mod threads;
mod types;
mod wrap;

pub use advice::Advice;
pub use body::{BodyError, read_body};
pub use client::{Client, ClientError};
pub use connections::MAX_HEAD;
pub use fan_out::{NoOutcome, fan_out};
pub use identity_file::{IdentityError, IdentityFile, read_key_file, read_passphrase};
pub use input::{read_file, read_secret, wait_for_input};
pub use json::{JsonFileError, NotJson, json_text, read_json_file};
pub use lifecycle::deadline::Deadline;
pub use lifecycle::error::{Failure, LifecycleError};
pub use lifecycle::keys::Attempt;
pub use lifecycle::subject::Subject;
pub use lifecycle::{DeadMan, Lifecycle, LockSettings, OnLock};
pub use program::{ProcessStatus, ProgramStatus};
pub use server::Server;
pub use service::{Reply, Routes};
pub use signals::{End, Signals};
pub use socket::{Socket, SocketError};
pub use threads::MAX_CLIENTS;
#[cfg(feature = "fuzzing")]
pub use types::fuzz_body;
pub use types::{ClearStatus, Report};
pub use wrap::{Identity, Recipients, WrapError};
