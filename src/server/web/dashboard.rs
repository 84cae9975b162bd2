//! The dashboard's files, which are built into the program. They hold no data, so they need no token.

use axum::Router;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use crate::config::origin_of;
use crate::server::Coordinator;

macro_rules! files {
    ($($path:literal)*) => { [$(($path, include_str!(concat!("../../../dashboard/site", $path)))),*] };
}

const PAGE: &str = include_str!("../../../dashboard/site/index.html");
const FILES: &[(&str, &str)] = &files![
    "/icon.svg" "/style.css" "/app.js" "/api.js" "/dom.js" "/format.js" "/parts.js" "/chart.js" "/colours.js" "/map.js"
    "/log.js" "/pages/fleet.js" "/pages/node.js" "/pages/jobs.js" "/pages/job.js" "/pages/queues.js" "/pages/usage.js"
    "/pages/members.js" "/pages/why-idle.js" "/actions.js" "/search.js" "/csv.js" "/update.js" "/pages/gpu-hours.js"
    "/pages/recovery.js"
];

pub fn paths() -> impl Iterator<Item = &'static str> {
    FILES.iter().map(|(path, _)| *path).chain(["/"])
}

pub fn routes(coordinator: &Coordinator) -> Router {
    let add = |router: Router<Coordinator>, &(path, text): &(&str, &'static str)| {
        let kind = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            _ => "image/svg+xml",
        };
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    };
    FILES.iter().fold(Router::new().route("/", get(page)), add).with_state(coordinator.clone())
}

/// It may call this coordinator, and the others when this one has gone, and nobody else.
async fn page(State(coordinator): State<Coordinator>) -> Response {
    let origin = |(id, address): (u64, String)| {
        coordinator.dashboard_origin(id).unwrap_or_else(|| origin_of(&address))
    };
    let is_plain = |origin: &String| origin.chars().all(|c| c.is_ascii_alphanumeric() || ".-:/".contains(c));
    let origins = coordinator.roll().into_iter().map(origin).filter(is_plain).collect::<Vec<_>>().join(" ");
    let policy = format!(
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self' {origins}; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    );
    // All at once, and not one import after another.
    let scripts = paths()
        .filter(|path| path.ends_with(".js"))
        .map(|path| format!(r#"<link rel="modulepreload" href="{path}">"#));
    let head =
        format!(r#"<meta name="coordinators" content="{origins}">{}</head>"#, scripts.collect::<String>());
    let headers = [
        (header::CONTENT_TYPE, "text/html; charset=utf-8".into()),
        (header::CONTENT_SECURITY_POLICY, policy),
    ];
    (headers, PAGE.replacen("</head>", &head, 1)).into_response()
}
