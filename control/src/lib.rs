//! The `/clear` routes, their types and their client, on a Unix socket.
//!
//! | Request | Reply |
//! |---|---|
//! | `GET /clear` | 200 and a [`ClearStatus`] |
//! | `PATCH /clear` with `{"pages": n}` | 204, once the new bound holds |
//! | anything wrong | 400 and `{"fault_message": "…"}` |

mod client;
mod routes;
mod server;
mod socket;
mod types;

pub use client::{Client, ClientError};
pub use server::Server;
pub use socket::{Socket, SocketError};
pub use types::ClearStatus;
