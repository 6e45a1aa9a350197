//! The HTTP routes of the metrics port, which share one authorization check.

mod metrics;
mod press;
mod status;

use std::{sync::Arc, time::Instant};

use axum::{
    Extension,
    extract::{Query, Request, State},
    http::{HeaderMap, StatusCode, header},
    middleware::{self, Next},
    response::{Html, IntoResponse as _, Response},
    routing::get,
};
use base64::{Engine as _, engine::general_purpose::STANDARD as BASE64};
pub use metrics::{Generation, View};

use crate::router::Router;
use crate::sources::kubernetes::{Reviewer, Verdict};
use crate::telemetry::CONTENT_TYPE;
use press::Press;
use status::Selection;

pub struct Pages {
    pub router: Arc<Router>,
    pub view: View,
    /// The checker of tokens. Without one, the routes are open.
    pub reviewer: Option<Reviewer>,
}

type Shared = State<Arc<Pages>>;

impl Pages {
    pub fn into_router(self) -> axum::Router {
        let pages = Arc::new(self);
        let page = async || {
            ([(header::CONTENT_SECURITY_POLICY, status::CONTENT_POLICY)], Html(status::PAGE))
        };
        axum::Router::new()
            .route("/metrics", get(metrics))
            .route("/status", get(page))
            .route("/status.json", get(status_data))
            .route_layer(middleware::from_fn_with_state(Arc::clone(&pages), authorize))
            .layer(Extension(Arc::new(Press::default())))
            .with_state(pages)
    }
}

async fn metrics(State(pages): Shared, press: Extension<Arc<Press>>) -> Response {
    press.render(CONTENT_TYPE, move || pages.view.render(&pages.router, Instant::now())).await
}

async fn status_data(
    State(pages): Shared,
    press: Extension<Arc<Press>>,
    Query(selection): Query<Selection>,
) -> Response {
    let data =
        move || status::data(&pages.router, &pages.view, &selection, Instant::now()).to_string();
    press.render("application/json", data).await
}

async fn authorize(State(pages): Shared, request: Request, next: Next) -> Response {
    let verdict = match &pages.reviewer {
        Some(reviewer) => {
            reviewer.review_token(&token(request.headers()).unwrap_or_default()).await
        }
        None => Verdict::Allowed,
    };
    match verdict {
        Verdict::Allowed => next.run(request).await,
        Verdict::Unauthenticated => {
            let (scheme, text) = match request.uri().path() {
                "/metrics" => ("Bearer", "a valid bearer token is needed\n"),
                _ => (
                    "Basic realm=\"usher\"",
                    "a valid token is needed, as the bearer or as the password\n",
                ),
            };
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, scheme)], text).into_response()
        }
        Verdict::Forbidden => {
            (StatusCode::FORBIDDEN, "this token may not get /metrics\n").into_response()
        }
        Verdict::Unknown => {
            let text = "the token could not be checked; usher's log says why\n";
            (StatusCode::INTERNAL_SERVER_ERROR, text).into_response()
        }
    }
}

/// The request's bearer token, or its Basic password, which is all that a browser can send.
fn token(headers: &HeaderMap) -> Option<String> {
    let (scheme, value) =
        headers.get(header::AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    if scheme.eq_ignore_ascii_case("basic") {
        let pair = String::from_utf8(BASE64.decode(value.trim()).ok()?).ok()?;
        return Some(pair.split_once(':')?.1.trim().to_owned());
    }
    scheme.eq_ignore_ascii_case("bearer").then(|| value.trim().to_owned())
}
