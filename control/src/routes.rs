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
use memory_backend::EncryptedMemory;

use crate::advice::Watch;
use crate::body::read_body;
use crate::machine::{Here, Place};
use crate::threads::{Group, Threads};
use crate::types::{Action, ActionType, Fault, Lock, Resize};
use crate::{Advice, Clear, ClearStatus, KeyAction, Reply, Report, Routes, Target};

type Shared = Arc<dyn Routes>;
type OnThreads = Extension<Threads>;

impl FromRequestParts<Shared> for Target {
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

impl Here {
    fn memory(&self) -> Result<&EncryptedMemory, Fault> {
        let none = || fault("there is no Clear: this VM runs with --encryption off");
        self.memory.as_deref().ok_or_else(none)
    }
}

pub(crate) fn router(routes: Shared) -> Router {
    Router::new()
        .route("/clear", get(status).patch(resize))
        .route("/clear/actions", put(act))
        .route("/clear/advice", put(advise))
        .route("/clear/lock", get(lock))
        .method_not_allowed_fallback(other)
        .fallback(other)
        .with_state(routes)
}

async fn status(target: Target, threads: OnThreads) -> Result<Json<Report>, Fault> {
    match target.0 {
        Place::Here(here) => {
            let clear = ClearStatus::of(here.memory()?, &*here.machine);
            Ok(Json(Report {
                clear,
                program: None,
            }))
        }
        Place::Elsewhere(clear) => {
            let report = threads.run(Group::Ordinary, move || clear.report()).await;
            report.map_err(fault)?.map_err(fault).map(Json)
        }
    }
}

async fn lock(target: Target) -> Result<Json<Lock>, Fault> {
    let wrapped_key = match target.0 {
        Place::Here(here) => {
            here.memory()?;
            here.machine.wrapped_key().ok_or("the VM is not locked")
        }
        Place::Elsewhere(clear) => clear.wrapped_key().ok_or("the program is not locked"),
    };
    let wrapped_key = wrapped_key.map_err(fault)?;
    Ok(Json(Lock { wrapped_key }))
}

async fn resize(
    target: Target,
    threads: OnThreads,
    Bounded(body): Bounded,
) -> Result<StatusCode, Fault> {
    let Resize { pages } = read_body(&body).map_err(fault)?;
    let work = move || {
        let result = match target.0 {
            Place::Here(here) => here.memory()?.resize(pages).map_err(|e| e.to_string()),
            Place::Elsewhere(clear) => clear.resize(pages),
        };
        result.map_err(|cause| fault(format!("pages: {cause}")))
    };
    threads.run(Group::Ordinary, work).await.map_err(fault)??;
    Ok(StatusCode::NO_CONTENT)
}

async fn act(
    target: Target,
    threads: OnThreads,
    Bounded(body): Bounded,
) -> Result<StatusCode, Fault> {
    let action = Action::parse(&body).map_err(fault)?;
    let group = match action.action_type {
        ActionType::Seal | ActionType::Rekey => Group::Ordinary,
        ActionType::Lock | ActionType::Unlock | ActionType::Ping => Group::Locking,
        ActionType::Wipe => Group::Wiping,
    };
    let work = move || match target.0 {
        Place::Here(here) => act_here(&here, &action),
        Place::Elsewhere(clear) => act_elsewhere(&*clear, &action),
    };
    threads.run(group, work).await.map_err(fault)??;
    Ok(StatusCode::NO_CONTENT)
}

fn act_here(here: &Here, action: &Action) -> Result<(), Fault> {
    let (memory, machine) = (here.memory()?, &here.machine);
    match action.action_type {
        ActionType::Seal => memory.seal().map_err(fault),
        ActionType::Rekey => memory.rekey().map_err(fault),
        ActionType::Lock => machine.lock().map_err(fault),
        ActionType::Unlock => machine.unlock(&action.key().map_err(fault)?).map_err(fault),
        ActionType::Ping => machine.ping().map_err(fault),
        ActionType::Wipe => machine.wipe().map_err(fault),
    }
}

fn act_elsewhere(clear: &dyn Clear, action: &Action) -> Result<(), Fault> {
    let result = match action.action_type {
        ActionType::Seal => clear.seal(),
        ActionType::Rekey => clear.act(KeyAction::Rekey),
        ActionType::Lock => clear.act(KeyAction::Lock),
        ActionType::Unlock => clear.act(KeyAction::Unlock(&action.key().map_err(fault)?)),
        ActionType::Ping => clear.act(KeyAction::Ping),
        ActionType::Wipe => clear.act(KeyAction::Wipe),
    };
    result.map_err(fault)
}

async fn advise(
    target: Target,
    threads: OnThreads,
    Bounded(body): Bounded,
) -> Result<Json<Advice>, Fault> {
    let watch: Watch = read_body(&body).map_err(fault)?;
    let period = watch.period().map_err(fault)?;
    let work = move || match target.0 {
        Place::Here(here) => here.memory()?.advise(period).map_err(fault),
        Place::Elsewhere(clear) => clear.advise(period).map_err(fault),
    };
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
