//! Answers one request of the guest. Every reply ends its connection.

use std::ops::RangeInclusive;
use std::time::Duration;

use httparse::{EMPTY_HEADER, Request, Status};
use serde_json::Value;

use crate::store::{MAX_REQUEST, Open};
use crate::{Error, Version, token};

const TOKEN_PATH: &str = "/latest/api/token";
const TOKEN: &str = "X-metadata-token";
const LIFETIME: &str = "X-metadata-token-ttl-seconds";
const LIFETIMES: RangeInclusive<u64> = 1..=21_600;
const JSON: &str = "application/json";

const OK: &str = "200 OK";
const BAD_REQUEST: &str = "400 Bad Request";
const UNAUTHORIZED: &str = "401 Unauthorized";
const NOT_FOUND: &str = "404 Not Found";

struct Reply {
    status: &'static str,
    content_type: &'static str,
    body: String,
}

fn text(status: &'static str, body: impl Into<String>) -> Reply {
    Reply {
        status,
        content_type: "text/plain",
        body: body.into(),
    }
}

/// The whole reply, or `None` while `received` is only the start of a request.
pub(crate) fn answer(
    received: &[u8],
    version: Version,
    store: &mut Open<'_>,
) -> Result<Option<Vec<u8>>, Error> {
    let mut headers = [EMPTY_HEADER; 64];
    let mut request = Request::new(&mut headers);
    let reply = match request.parse(&received[..received.len().min(MAX_REQUEST)]) {
        Ok(Status::Complete(_)) => route(&request, version, store)?,
        Ok(Status::Partial) if received.len() < MAX_REQUEST => return Ok(None),
        Ok(Status::Partial) => text(
            "431 Request Header Fields Too Large",
            format!("The request's head is over {MAX_REQUEST} bytes."),
        ),
        Err(error) => text(BAD_REQUEST, format!("The request is not HTTP: {error}.")),
    };
    let allowed = match version {
        Version::V1 => "GET",
        Version::V2 => "GET, PUT",
    };
    let head = format!(
        "HTTP/1.{} {}\r\nConnection: close\r\nAllow: {allowed}\r\n\
         Content-Type: {}\r\nContent-Length: {}\r\n\r\n",
        request.version.unwrap_or(1),
        reply.status,
        reply.content_type,
        reply.body.len(),
    );
    Ok(Some((head + &reply.body).into()))
}

fn route(
    request: &Request<'_, '_>,
    version: Version,
    store: &mut Open<'_>,
) -> Result<Reply, Error> {
    let Some(pointer) = request.path.and_then(pointer) else {
        return Ok(text(BAD_REQUEST, "The path must start with a slash."));
    };
    Ok(match (request.method.unwrap_or_default(), version) {
        ("GET", Version::V1) => look_up(request, &pointer, &store.value()?),
        ("GET", Version::V2) => match header(request, TOKEN) {
            Some(given) if token::is_valid(&store.token_key()?, given, token::now()) => {
                look_up(request, &pointer, &store.value()?)
            }
            Some(_) => text(UNAUTHORIZED, "The token is wrong, or has expired."),
            None => text(
                UNAUTHORIZED,
                format!("Give a token in {TOKEN}. PUT {TOKEN_PATH} makes one."),
            ),
        },
        ("PUT", Version::V2) if pointer == TOKEN_PATH => new_token(request, store)?,
        ("PUT", Version::V2) => text(NOT_FOUND, format!("Only {TOKEN_PATH} takes a PUT.")),
        _ => text("405 Method Not Allowed", "The method is not allowed."),
    })
}

fn header<'a>(request: &Request<'_, 'a>, name: &str) -> Option<&'a [u8]> {
    let mut headers = request.headers.iter();
    let found = headers.find(|header| header.name.eq_ignore_ascii_case(name));
    found.map(|header| header.value.trim_ascii())
}

/// The JSON pointer (RFC 6901) that a request names. Doubled and final slashes mean nothing.
fn pointer(target: &str) -> Option<String> {
    let path = match target.strip_prefix("http://") {
        Some(rest) => rest.split_once('/').map_or("", |(_host, path)| path),
        None => target.strip_prefix('/')?,
    };
    let names = path.split('/').filter(|name| !name.is_empty());
    Some(names.flat_map(|name| ["/", name]).collect())
}

/// As JSON if that is asked for, and otherwise as EC2's IMDS: a string, or a list of names.
fn look_up(request: &Request<'_, '_>, pointer: &str, document: &Value) -> Reply {
    let accepted = header(request, "Accept").unwrap_or_default();
    match document.pointer(pointer) {
        None => text(NOT_FOUND, format!("Resource not found: {pointer}.")),
        Some(value) if accepted.eq_ignore_ascii_case(JSON.as_bytes()) => Reply {
            content_type: JSON,
            ..text(OK, value.to_string())
        },
        Some(Value::String(string)) => text(OK, string),
        Some(Value::Object(members)) => {
            let line = |(name, value): (&String, &Value)| match value {
                Value::Object(_) => format!("{name}/"),
                _ => name.clone(),
            };
            text(OK, members.iter().map(line).collect::<Vec<_>>().join("\n"))
        }
        Some(_) => text(
            "501 Not Implemented",
            format!("Only strings and objects have a plain form. Ask with Accept: {JSON}."),
        ),
    }
}

fn new_token(request: &Request<'_, '_>, store: &mut Open<'_>) -> Result<Reply, Error> {
    if header(request, "X-Forwarded-For").is_some() {
        return Ok(text(BAD_REQUEST, "No token goes through a proxy."));
    }
    let seconds =
        header(request, LIFETIME).and_then(|text| str::from_utf8(text).ok()?.parse().ok());
    let Some(seconds) = seconds.filter(|seconds| LIFETIMES.contains(seconds)) else {
        let (least, most) = LIFETIMES.into_inner();
        let why = format!("Give {LIFETIME}, from {least} to {most}.");
        return Ok(text(BAD_REQUEST, why));
    };
    let expiry = token::now() + Duration::from_secs(seconds);
    Ok(text(OK, token::issue(&store.token_key()?, expiry)))
}
