//! What each request does.

use std::sync::Arc;

use axum::body::{Body, HttpBody, to_bytes};
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use axum::{Json, Router};
use memory_backend::EncryptedMemory;

use crate::advice::Watch;
use crate::types::{Action, ActionType, Fault, Lock, Resize, parse};
use crate::{Advice, ClearStatus, Machine};

const MAX_BODY: usize = 16 << 10;

/// What the routes act on.
#[derive(Clone)]
pub(crate) struct Target {
    /// `None` when encryption is off.
    pub(crate) memory: Option<Arc<EncryptedMemory>>,
    pub(crate) machine: Arc<dyn Machine>,
}

impl Target {
    fn memory(&self) -> Result<&EncryptedMemory, Fault> {
        let none = || fault("there is no Clear: this VM runs with --encryption off");
        self.memory.as_deref().ok_or_else(none)
    }
}

pub(crate) fn router(target: Target) -> Router {
    Router::new()
        .route("/clear", get(status).patch(resize))
        .route("/clear/actions", put(act))
        .route("/clear/advice", put(advise))
        .route("/clear/lock", get(lock))
        .method_not_allowed_fallback(unknown)
        .fallback(unknown)
        .with_state(target)
}

async fn status(State(target): State<Target>) -> Result<Json<ClearStatus>, Fault> {
    Ok(Json(ClearStatus::of(target.memory()?, &*target.machine)))
}

async fn lock(State(target): State<Target>) -> Result<Json<Lock>, Fault> {
    target.memory()?;
    let wrapped_key = target.machine.wrapped_key();
    let wrapped_key = wrapped_key.ok_or_else(|| fault("the VM is not locked"))?;
    Ok(Json(Lock { wrapped_key }))
}

async fn resize(State(target): State<Target>, body: Body) -> Result<StatusCode, Fault> {
    let Resize { pages } = parse(&read(body).await?).map_err(fault)?;
    on_a_thread(move || (target.memory()?.resize(pages)).map_err(|e| fault(format!("pages: {e}"))))
        .await
}

async fn act(State(target): State<Target>, body: Body) -> Result<StatusCode, Fault> {
    let action = Action::parse(&read(body).await?).map_err(fault)?;
    on_a_thread(move || {
        let (memory, machine) = (target.memory()?, &target.machine);
        match action.action_type {
            ActionType::Seal => memory.seal().map_err(fault),
            ActionType::Rekey => memory.rekey().map_err(fault),
            ActionType::Lock => machine.lock().map_err(fault),
            ActionType::Unlock => machine.unlock(&action.key().map_err(fault)?).map_err(fault),
            ActionType::Ping => machine.ping().map_err(fault),
            ActionType::Wipe => {
                machine.wipe();
                Ok(())
            }
        }
    })
    .await
}

async fn advise(State(target): State<Target>, body: Body) -> Result<Json<Advice>, Fault> {
    let watch: Watch = parse(&read(body).await?).map_err(fault)?;
    let period = watch.period().map_err(fault)?;
    let work = move || target.memory()?.advise(period).map_err(fault);
    let advice = tokio::task::spawn_blocking(work).await.map_err(fault)??;
    Ok(Json(advice.into()))
}

/// A body that says it is too long is refused before any of it is read.
async fn read(body: Body) -> Result<axum::body::Bytes, Fault> {
    let refusal = || fault(format!("the body is cut short, or over {MAX_BODY} bytes"));
    if body.size_hint().lower() > MAX_BODY as u64 {
        return Err(refusal());
    }
    to_bytes(body, MAX_BODY).await.map_err(|_| refusal())
}

/// Each on its own, so that a lock or a wipe never queues behind a long rekey or resize.
async fn on_a_thread(
    work: impl FnOnce() -> Result<(), Fault> + Send + 'static,
) -> Result<StatusCode, Fault> {
    tokio::task::spawn_blocking(work).await.map_err(fault)??;
    Ok(StatusCode::NO_CONTENT)
}

async fn unknown(method: Method, uri: Uri) -> Fault {
    let path = uri.path();
    fault(format!(
        "there is no {method} {path}: the routes are GET /clear, PATCH /clear, \
         PUT /clear/actions, PUT /clear/advice and GET /clear/lock"
    ))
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
