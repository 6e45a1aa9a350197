//! The HTTP routes of the metrics port, which share one authorization check.

mod catalogue;
mod metrics;
mod press;
mod status;

use std::{sync::Arc, time::Instant};

use axum::{
    Extension,
    extract::{Query, Request, State},
    http::{HeaderMap, StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse as _, Redirect, Response},
    routing::get,
};
use base64::{Engine as _, engine::general_purpose::STANDARD as BASE64};
pub use metrics::{Generation, View};
pub use status::{Level, Monitor, Summary};

use crate::router::Router;
use crate::sources::kubernetes::{Reviewer, Verdict};
use crate::telemetry::CONTENT_TYPE;
use press::Press;
use status::Selection;

const NO_SUCH_PAGE: &str = "no such page; this port serves /status, /status.json and /metrics\n";
const NEEDS_TOKEN: &str = "a valid token is needed, as the bearer or as the password\n\n\
    Make one for a service account that may get the non-resource URL /metrics:\n  \
    kubectl create token ACCOUNT\n";
const LACKS_RIGHT: &str = "this token may not get /metrics\n\n\
    Give its account that right, which covers the status page too:\n  \
    kubectl create clusterrole usher-viewer --verb=get --non-resource-url=/metrics\n  \
    kubectl create clusterrolebinding usher-viewer --clusterrole=usher-viewer \
    --serviceaccount=NAMESPACE:ACCOUNT\n";
const CANNOT_CHECK: &str = "the token could not be checked; usher's log says why\n\n\
    Either the API server does not answer, or usher's own service account may not create\n\
    tokenreviews and subjectaccessreviews. To give it those rights:\n  \
    kubectl create clusterrolebinding usher-auth --clusterrole=system:auth-delegator \
    --serviceaccount=NAMESPACE:ACCOUNT\n\
    With --metrics-endpoint-auth=false, anyone who reaches this port may read it instead.\n";

pub struct Pages {
    pub router: Arc<Router>,
    pub monitor: Arc<Monitor>,
    pub view: View,
    /// The checker of tokens. Without one, the routes are open.
    pub reviewer: Option<Reviewer>,
}

type Shared = State<Arc<Pages>>;

impl Pages {
    pub fn into_router(self) -> axum::Router {
        let pages = Arc::new(self);
        axum::Router::new()
            .route("/metrics", get(metrics))
            .route("/status", get(status::assets::page))
            .route("/status/{file}", get(status::assets::file))
            .route("/status.json", get(status_data))
            .route_layer(middleware::from_fn_with_state(Arc::clone(&pages), authorize))
            // These are relative, so that they work behind a proxy that adds a prefix.
            .route("/", get(Redirect::temporary("status")))
            .route("/status/", get(Redirect::temporary("../status")))
            .fallback((StatusCode::NOT_FOUND, NO_SUCH_PAGE))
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
    let data = move || status::data(&pages.monitor, &pages.view, &selection).to_string();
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
                _ => ("Basic realm=\"usher\"", NEEDS_TOKEN),
            };
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, scheme)], text).into_response()
        }
        Verdict::Forbidden => (StatusCode::FORBIDDEN, LACKS_RIGHT).into_response(),
        Verdict::Unknown => (StatusCode::INTERNAL_SERVER_ERROR, CANNOT_CHECK).into_response(),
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
