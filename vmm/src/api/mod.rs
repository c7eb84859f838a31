//! Firecracker's REST API and configuration file. docs/openapi.yaml describes the routes.
//!
//! Before the boot, requests change a [`Description`], which is checked after each as the
//! [`VmConfig`](crate::VmConfig) that it gives. After it, they go to the VM's [`Controller`](crate::Controller).

mod after_boot;
mod before_boot;
mod bodies;
mod log;
mod metadata;
mod metrics;
mod refusal;
mod report;
mod routes;
mod sink;
mod state;

#[cfg(feature = "fuzzing")]
pub use crate::config::fuzz_description;
pub use crate::config::{Description, JsonError, Level, LoggerConfig};
pub use log::{Log, LogError};
pub use metrics::Startup;
pub use mmds::MAX_LIMIT as MAX_MMDS_LIMIT;
pub use refusal::Refusal;
pub use sink::Sink;
pub use state::{Api, DEFAULT_ID, DEFAULT_MAX_BODY, FIRECRACKER_VERSION, Launcher};
