//! The page's own files, which are built into the binary.

use axum::{
    extract::Path,
    http::{StatusCode, header},
    response::{IntoResponse as _, Response},
};

/// Under this, the page can load only usher's own files and data.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src data:; connect-src 'self'; base-uri 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("page/", $name)))),*] };
}

#[rustfmt::skip]
const FILES: &[(&str, &str)] = &files![
    "charts.js", "dom.js", "endpoints.js", "events.js", "explain.js", "feed.js", "format.js",
    "header.js", "main.js", "plot.js", "prompts.js", "queues.js", "requests.js", "style.css",
    "summary.js", "table.js", "traffic.js"
];

pub async fn page() -> Response {
    reply("text/html; charset=utf-8", include_str!("page/index.html"))
}

pub async fn file(Path(wanted): Path<String>) -> Response {
    match FILES.iter().find(|(name, _)| *name == wanted) {
        Some((name, text)) if name.ends_with(".css") => reply("text/css; charset=utf-8", text),
        Some((_, text)) => reply("text/javascript; charset=utf-8", text),
        None => (StatusCode::NOT_FOUND, "the status page has no such file\n").into_response(),
    }
}

fn reply(content_type: &'static str, text: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        // An upgrade must not leave a browser with files of two versions.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}
