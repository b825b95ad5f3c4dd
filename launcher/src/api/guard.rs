//! Admits only the user's dashboard page. Other users, other sites and containers can reach the
//! port too. There is no cookie: a browser would send that to every port of the host.

use axum::http::HeaderMap;
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, SEC_WEBSOCKET_PROTOCOL};
use axum::http::uri::Authority;
use subtle::ConstantTimeEq;

use crate::model::error::{ErrorCode, Failure};

/// A browser's WebSocket can set no header but its list of protocols.
const TOKEN_PROTOCOL: &str = "slipway.token.";

fn refusal(cause: &str) -> Failure {
    Failure::new(ErrorCode::Forbidden, cause, "open the link that `slipway dashboard` printed")
}

/// Checks `Host` and `Origin`. Any port is accepted, because SSH may forward from a different one.
pub fn check_site(headers: &HeaderMap) -> Result<(), Failure> {
    let host = headers.get(HOST).and_then(|header| header.to_str().ok()).unwrap_or_default();
    let is_ours = |authority: Authority| ["127.0.0.1", "localhost"].contains(&authority.host());
    if host.contains('@') || !host.parse().is_ok_and(is_ours) {
        return Err(refusal("the request names another host"));
    }
    match headers.get_all(ORIGIN).iter().all(|origin| *origin == format!("http://{host}")) {
        true => Ok(()),
        false => Err(refusal("the request comes from another site")),
    }
}

pub fn check_token(headers: &HeaderMap, token: &str) -> Result<(), Failure> {
    let text = |name| headers.get(name).and_then(|header| header.to_str().ok()).unwrap_or_default();
    let mut protocols = text(SEC_WEBSOCKET_PROTOCOL).split(',');
    let given = (text(AUTHORIZATION).strip_prefix("Bearer "))
        .or_else(|| protocols.find_map(|protocol| protocol.trim().strip_prefix(TOKEN_PROTOCOL)));
    match given.is_some_and(|given| given.as_bytes().ct_eq(token.as_bytes()).into()) {
        true => Ok(()),
        false => Err(refusal("the request lacks this dashboard's token")),
    }
}
