//! What each request does.

use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use memory_backend::EncryptedMemory;

use crate::ClearStatus;
use crate::types::{Fault, Resize, parse};

const MAX_BODY: usize = 16 << 10;

/// `None` when encryption is off.
pub(crate) type Target = Option<Arc<EncryptedMemory>>;

pub(crate) fn router(target: Target) -> Router {
    Router::new()
        .route("/clear", get(status).patch(resize).fallback(unknown))
        .fallback(unknown)
        .with_state(target)
}

async fn status(State(target): State<Target>) -> Result<Json<ClearStatus>, Fault> {
    Ok(Json(encrypted(target)?.stats().into()))
}

async fn resize(State(target): State<Target>, body: Body) -> Result<StatusCode, Fault> {
    let body = to_bytes(body, MAX_BODY).await;
    let body =
        body.map_err(|_| fault(format!("the body is cut short, or over {MAX_BODY} bytes")))?;
    let Resize { pages } = parse(&body).map_err(fault)?;
    let memory = encrypted(target)?;
    let resized = tokio::task::spawn_blocking(move || memory.resize(pages)).await;
    (resized.map_err(fault)?).map_err(|error| fault(format!("pages: {error}")))?;
    Ok(StatusCode::NO_CONTENT)
}

async fn unknown(method: Method, uri: Uri) -> Fault {
    let path = uri.path();
    fault(format!(
        "there is no {method} {path}: the routes are GET /clear and PATCH /clear"
    ))
}

fn encrypted(target: Target) -> Result<Arc<EncryptedMemory>, Fault> {
    target.ok_or_else(|| fault("there is no Clear: this VM runs with --encryption off"))
}

fn fault(message: impl ToString) -> Fault {
    let fault_message = message.to_string();
    Fault { fault_message }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        (StatusCode::BAD_REQUEST, Json(self)).into_response()
    }
}
