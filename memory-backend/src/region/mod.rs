//! One mapping that many threads use, such as a VM's RAM.
//!
//! Each module uses only those above it here, and each part holds only the parts that it needs.
//!
//! | Module | Job |
//! |---|---|
//! | `gate` | Counts the threads that move frames or use keys, and keeps them out |
//! | `mover` | The system calls that move frames |
//! | `pool` | The frames, and the count that bounds them |
//! | `clear` | Which pages have them |
//! | `wipe` | Destroys keys and Clear |
//! | `steps` | Runs work inside the gate, and fails closed |
//! | `recency`, `trace` | Learn of hits, and record faults |
//! | `publisher` | Makes pages public, and private again |
//! | `evictor` | **An eviction** |
//! | `pager` | **A fault** |
//! | `accessor` | Reads and writes for devices |
//! | `resize`, `rekey`, `scout`, `keeper`, `lock`, `save`, `watch` | One action each |
//! | `config`, `engine`, `encrypted` | The settings, the wiring and the public handle |

mod accessor;
mod clear;
pub(crate) mod config;
pub(crate) mod encrypted;
mod engine;
mod evictor;
mod gate;
#[cfg(feature = "test-hooks")]
pub mod hooks;
mod keeper;
mod lock;
#[cfg(test)]
pub(crate) mod model;
pub(crate) mod mover;
mod pager;
mod pool;
mod publisher;
pub(crate) mod recency;
mod rekey;
mod resize;
pub(crate) mod save;
mod scout;
mod steps;
mod trace;
pub(crate) mod watch;
mod wipe;
