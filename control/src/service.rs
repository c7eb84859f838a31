//! What a server answers for.

use crate::lifecycle::Lifecycle;
use crate::lifecycle::error::Failure;

const MAX_BODY: usize = 16 << 10;

/// All that a server answers for. An error becomes a 400.
pub trait Routes: Send + Sync {
    /// What the `/clear` routes act on. It must not wait.
    fn target(&self) -> Result<Lifecycle, Failure>;

    /// Answers any other request, on a thread of its own.
    fn answer(&self, method: &str, path: &str, body: &[u8]) -> Result<Reply, Failure>;

    /// The most bytes in a body.
    fn max_body(&self) -> usize {
        MAX_BODY
    }

    /// Whether the requests or replies at `path` hold secrets. Their connection then ends with the
    /// reply, which frees its buffers.
    fn holds_secrets(&self, _path: &str) -> bool {
        false
    }
}

/// A success.
#[derive(Debug)]
pub enum Reply {
    /// 204.
    Done,
    /// 200, with JSON.
    Json(serde_json::Value),
    /// 200, with Prometheus' text format.
    Prometheus(String),
}

#[derive(Debug, thiserror::Error)]
#[error("there is no {0} {1}: this is not a VM, so its routes are /metrics and those under /clear")]
struct NoRoute(String, String);

/// By itself, a life cycle adds only `GET /metrics`.
impl Routes for Lifecycle {
    fn target(&self) -> Result<Lifecycle, Failure> {
        Ok(self.clone())
    }

    fn answer(&self, method: &str, path: &str, _: &[u8]) -> Result<Reply, Failure> {
        match (method, path) {
            ("GET", "/metrics") => Ok(Reply::Prometheus(self.report()?.prometheus())),
            _ => Err(NoRoute(method.into(), path.into()).into()),
        }
    }
}
