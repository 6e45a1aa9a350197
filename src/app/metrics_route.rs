//! The route `/metrics`.

use std::{sync::Arc, time::Instant};

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse as _, Response},
    routing::get,
};

use crate::{
    cluster::{Reviewer, Verdict},
    picker::Picker,
    telemetry::{CONTENT_TYPE, View},
};

pub struct MetricsRoute {
    pub picker: Arc<Picker>,
    pub view: View,
    /// Without one, the route is open.
    pub reviewer: Option<Reviewer>,
}

impl MetricsRoute {
    pub fn into_router(self) -> Router {
        Router::new().route("/metrics", get(page)).with_state(Arc::new(self))
    }
}

async fn page(State(route): State<Arc<MetricsRoute>>, headers: HeaderMap) -> Response {
    if let Some(reviewer) = &route.reviewer {
        match reviewer.judge(bearer_token(&headers).unwrap_or_default()).await {
            Verdict::Allowed => {}
            Verdict::Unauthenticated => {
                let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
                return (StatusCode::UNAUTHORIZED, challenge, "a valid bearer token is needed\n")
                    .into_response();
            }
            Verdict::Forbidden => {
                return (StatusCode::FORBIDDEN, "this token may not get /metrics\n")
                    .into_response();
            }
            Verdict::Unknown => {
                let text = "the token could not be checked; usher's log says why\n";
                return (StatusCode::INTERNAL_SERVER_ERROR, text).into_response();
            }
        }
    }
    // A page with thousands of series would otherwise hold up the scrapes.
    match tokio::task::spawn_blocking(move || route.view.render(&route.picker, Instant::now()))
        .await
    {
        Ok(text) => ([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) =
        headers.get(header::AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}
