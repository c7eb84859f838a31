//! The `/clear` routes, their types and their client, on a Unix socket that other
//! [`Routes`] can share.
//!
//! | Request | Reply |
//! |---|---|
//! | `GET /clear` | 200 and a [`Report`] |
//! | `PATCH /clear` with `{"pages": n}` | 204, once the new bound holds |
//! | `PUT /clear/actions` with `{"action_type": …}` | 204, once it is done |
//! | `PUT /clear/advice` with `{"milliseconds": n}` | 200 and an [`Advice`], after that long |
//! | `GET /clear/lock` | 200 and `{"wrapped_key": "…"}`, while locked |
//! | anything wrong | 400 and `{"fault_message": "…"}` |
#![forbid(unsafe_code)]

mod advice;
mod body;
mod client;
mod connections;
mod identity_file;
mod input;
mod json;
mod lock_keys;
mod machine;
mod program;
mod routes;
mod server;
mod socket;
pub mod text;
mod threads;
mod types;
mod wrap;

pub use advice::{Advice, Forecast};
pub use body::{BodyError, parse_body, read_body};
pub use client::{Client, ClientError};
pub use connections::{MAX_CLIENTS, MAX_HEAD};
pub use identity_file::{IdentityError, IdentityFile, read_passphrase, read_secret};
pub use input::{read_file, stop_waiting_for_input, wait_for_input};
pub use json::{JsonFileError, NotJson, json_text, read_json_file};
pub use lock_keys::LockKeys;
pub use machine::{Clear, KeyAction, Machine, Reply, Routes, Target};
pub use program::{ProcessStatus, ProgramStatus, Report};
pub use server::Server;
pub use socket::{Socket, SocketError};
#[cfg(feature = "fuzzing")]
pub use types::fuzz_body;
pub use types::{ClearStatus, KeyRoot};
pub use wrap::{Identity, Recipients, WrapError};
