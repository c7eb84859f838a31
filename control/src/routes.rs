//! What each request does.

use std::sync::Arc;

use axum::body::{Bytes, HttpBody, to_bytes};
use axum::extract::{FromRequest, FromRequestParts, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use axum::{Extension, Json, Router};
use memory_backend::ClearRange;

use crate::advice::{Advice, Watch};
use crate::body::read_body;
use crate::host::HostRecipients;
use crate::lifecycle::Lifecycle;
use crate::lifecycle::error::LifecycleError;
use crate::service::{Reply, Routes};
use crate::threads::{Group, Threads};
use crate::types::{Action, ActionType, Fault, Lock, Report, Resize};

type Shared = Arc<dyn Routes>;
type OnThreads = Extension<Threads>;

impl FromRequestParts<Shared> for Lifecycle {
    type Rejection = Response;

    async fn from_request_parts(_: &mut Parts, routes: &Shared) -> Result<Self, Response> {
        routes.target().map_err(|why| fault(why).into_response())
    }
}

/// A body. One that says it is too long is refused before any of it is read.
struct Bounded(Bytes);

impl FromRequest<Shared> for Bounded {
    type Rejection = Fault;

    async fn from_request(request: Request, routes: &Shared) -> Result<Self, Fault> {
        let (body, limit) = (request.into_body(), routes.max_body());
        let refusal = || fault(format!("the body is cut short, or over {limit} bytes"));
        if body.size_hint().lower() > limit as u64 {
            return Err(refusal());
        }
        to_bytes(body, limit).await.map(Self).map_err(|_| refusal())
    }
}

pub(crate) fn router(routes: Shared) -> Router {
    Router::new()
        .route("/clear", get(status).patch(resize))
        .route("/clear/actions", put(act))
        .route("/clear/advice", put(advise))
        .route("/clear/lock", get(lock))
        .route("/clear/recipients", put(take_recipients))
        .method_not_allowed_fallback(other)
        .fallback(other)
        .with_state(routes)
}

async fn status(life: Lifecycle, threads: OnThreads) -> Result<Json<Report>, Fault> {
    // A Clear in this process is read here, so that no number of slow requests holds that up.
    let report = if life.subject().memory().is_ok() {
        life.report()
    } else {
        let report = threads.run(Group::Ordinary, move || life.report());
        report.await.map_err(fault)?
    };
    report.map(Json).map_err(fault)
}

async fn lock(life: Lifecycle) -> Result<Json<Lock>, Fault> {
    let none = || fault(LifecycleError::NotLocked(life.subject().name()));
    let wrapped_key = life.wrapped_key().ok_or_else(none)?;
    Ok(Json(Lock { wrapped_key }))
}

/// Whoever can choose the recipients can read a snapshot.
async fn take_recipients(
    life: Lifecycle,
    threads: OnThreads,
    request: Request,
) -> Result<StatusCode, Fault> {
    /// Room for as many post-quantum recipients as a lock can have.
    const LONGEST: usize = 1 << 20;
    if !threads.client.is_root {
        return Err(fault("only root may change the recipients"));
    }
    let body = to_bytes(request.into_body(), LONGEST)
        .await
        .map_err(fault)?;
    let of_host: HostRecipients = read_body(&body).map_err(fault)?;
    let work = move || life.take_recipients(&of_host).map_err(fault);
    threads.run(Group::Locking, work).await.map_err(fault)??;
    Ok(StatusCode::NO_CONTENT)
}

async fn resize(
    life: Lifecycle,
    threads: OnThreads,
    Bounded(body): Bounded,
) -> Result<StatusCode, Fault> {
    let Resize { pages, most_pages } = read_body(&body).map_err(fault)?;
    let range = ClearRange::new(pages, most_pages.unwrap_or(pages));
    let range = range.ok_or_else(|| fault("most_pages: it is less than pages"))?;
    let work = move || life.subject().resize(range);
    let outcome = threads.run(Group::Ordinary, work).await.map_err(fault)?;
    outcome.map_err(|cause| fault(format!("pages: {cause}")))?;
    Ok(StatusCode::NO_CONTENT)
}

async fn act(
    life: Lifecycle,
    threads: OnThreads,
    Bounded(body): Bounded,
) -> Result<StatusCode, Fault> {
    let action = Action::parse(&body).map_err(fault)?;
    let group = match action.action_type {
        ActionType::Seal | ActionType::Rekey => Group::Ordinary,
        ActionType::Lock | ActionType::Unlock | ActionType::Ping => Group::Locking,
        ActionType::Wipe => Group::Wiping,
    };
    let work = move || match action.action_type {
        ActionType::Seal => life.subject().seal().map_err(fault),
        ActionType::Rekey => life.subject().rekey().map_err(fault),
        ActionType::Lock => life.lock().map_err(fault),
        ActionType::Unlock => life.unlock(&action.key().map_err(fault)?).map_err(fault),
        ActionType::Ping => life.ping().map_err(fault),
        ActionType::Wipe => life.wipe().map_err(fault),
    };
    threads.run(group, work).await.map_err(fault)??;
    Ok(StatusCode::NO_CONTENT)
}

async fn advise(
    life: Lifecycle,
    threads: OnThreads,
    Bounded(body): Bounded,
) -> Result<Json<Advice>, Fault> {
    let watch: Watch = read_body(&body).map_err(fault)?;
    let period = watch.period().map_err(fault)?;
    let work = move || life.subject().advise(period).map_err(fault);
    let advice = threads.run(Group::Ordinary, work).await.map_err(fault)??;
    Ok(Json(advice.into()))
}

async fn other(
    State(routes): State<Shared>,
    threads: OnThreads,
    method: Method,
    uri: Uri,
    Bounded(body): Bounded,
) -> Result<Response, Fault> {
    let work = move || routes.answer(method.as_str(), uri.path(), &body);
    let answer = threads.run(Group::Ordinary, work).await.map_err(fault)?;
    Ok(match answer.map_err(fault)? {
        Reply::Done => StatusCode::NO_CONTENT.into_response(),
        Reply::Json(value) => Json(value).into_response(),
        Reply::Prometheus(text) => {
            ([(CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response()
        }
    })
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
