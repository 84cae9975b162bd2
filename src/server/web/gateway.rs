//! `POST /api/v1/METHOD`: turns JSON into a gRPC call to this coordinator, and its answer back. So each
//! call has one implementation, and one rule for who may make it.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::{Path, State};
use axum::http::{Extensions, HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use futures_util::stream;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor, SerializeOptions};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::metadata::MetadataMap;
use tonic::service::Routes;
use tonic::{Result, Status, Streaming};

use crate::model::{Caller, Refusal, RefusalKind, Role, Text, UserName, limits};
use crate::server::Coordinator;
use crate::server::access::rules;
use crate::server::answers::aside;
use crate::server::shares::Turns;
use crate::wire::{
    self, CA_HEADER, CA_REVISION_HEADER, GENERATION_HEADER, LEADER_HEADER, MEMBERS_HEADER, RECEIPT_HEADER,
    Verbatim, api,
};

/// A larger message is converted off the threads that serve calls, and only for a caller with the role.
const SMALL: usize = 16 << 10;
const UPLOAD: Duration = Duration::from_secs(30);
const UPLOADS: usize = 16;
const UPLOADS_PER_USER: usize = 2;
const ANSWER_BYTES: usize = 64 << 20;

/// All but the calls of agents.
pub fn methods() -> &'static [MethodDescriptor] {
    static METHODS: LazyLock<Vec<MethodDescriptor>> = LazyLock::new(|| {
        let pool = DescriptorPool::decode(wire::DESCRIPTOR).expect("the build made it");
        pool.services()
            .filter(|it| it.name() != "Agents")
            .flat_map(|it| it.methods().collect::<Vec<_>>())
            .collect()
    });
    &METHODS
}

fn method(name: &str) -> Result<&'static MethodDescriptor> {
    let unknown = || format!("there is no call {}; {} lists them", Text::clip(name), super::openapi::PATH);
    Ok(methods()
        .iter()
        .find(|it| it.name().eq_ignore_ascii_case(name))
        .ok_or_else(|| Refusal::new(RefusalKind::NotFound, unknown()))?)
}

fn path_of(method: &MethodDescriptor) -> String {
    format!("/{}/{}", method.parent_service().full_name(), method.name())
}

/// Work of which only so much is done at once. A user waits for one of their own turns before they
/// join the queue that all share, so that nobody has many places in it.
struct Stage {
    own: Turns,
    shared: Arc<Semaphore>,
}

impl Stage {
    fn new(per_user: usize, in_all: usize) -> Arc<Stage> {
        Arc::new(Stage { own: Turns::new(per_user), shared: Arc::new(Semaphore::new(in_all)) })
    }

    async fn enter(&self, user: &UserName) -> [OwnedSemaphorePermit; 2] {
        [self.own.take(user).await, self.shared.clone().acquire_owned().await.expect("it is never closed")]
    }
}

#[derive(Clone)]
struct Gateway {
    coordinator: Coordinator,
    services: Routes,
    /// Large bodies that are in memory.
    uploads: Arc<Stage>,
    /// Large requests are converted one at a time, and so are large answers.
    reading: Arc<Stage>,
    writing: Arc<Stage>,
}

pub(super) fn routes(coordinator: &Coordinator, services: Routes) -> Router {
    let answer = async |State(gateway): State<Gateway>,
                        Path(name): Path<String>,
                        verb: Method,
                        headers: HeaderMap,
                        extensions: Extensions,
                        body: Body| {
        let own = &gateway.coordinator;
        own.connections.claim(&extensions, || own.known_caller(&headers));
        let mut response = match verb {
            Method::POST => {
                gateway.answer(&name, &headers, body).await.unwrap_or_else(|status| failure(&status))
            }
            Method::OPTIONS => {
                let allowed = [
                    (
                        header::ACCESS_CONTROL_ALLOW_HEADERS,
                        "authorization, content-type, gpulease-generation, gpulease-receipt",
                    ),
                    (header::ACCESS_CONTROL_MAX_AGE, "7200"),
                ];
                (StatusCode::NO_CONTENT, allowed).into_response()
            }
            _ => {
                let wrong = failure(&invalid("every call is a POST; with curl, add -d '{}'".into()).into());
                (StatusCode::METHOD_NOT_ALLOWED, [(header::ALLOW, "POST")], wrong).into_response()
            }
        };
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        response.headers_mut().insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
        response
    };
    Router::new().route("/api/v1/{method}", any(answer)).with_state(Gateway {
        coordinator: coordinator.clone(),
        services,
        uploads: Stage::new(UPLOADS_PER_USER, UPLOADS),
        reading: Stage::new(1, 1),
        writing: Stage::new(1, 1),
    })
}

fn invalid(message: String) -> Refusal {
    Refusal::new(RefusalKind::Invalid, message)
}

fn from_json(kind: MessageDescriptor, body: &[u8]) -> Result<Vec<u8>, Refusal> {
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let mut reader =
        serde_json::Deserializer::from_slice(if text.trim_ascii().is_empty() { b"{}" } else { text });
    let read =
        DynamicMessage::deserialize(kind.clone(), &mut reader).and_then(|it| reader.end().map(|()| it));
    read.map(|message| message.encode_to_vec()).map_err(|error| {
        let (error, fields) = (Text::clip(&error.to_string()), kind.fields().map(|it| it.name().to_string()));
        let fields = fields.collect::<Vec<_>>().join(", ");
        invalid(format!("the body is not the JSON of {} {{{fields}}}: {error}", kind.name()))
    })
}

fn to_json(kind: MessageDescriptor, message: &[u8]) -> Result<Vec<u8>, Refusal> {
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .stringify_64_bit_integers(false)
        .skip_default_fields(false);
    let (mut writer, unreadable) = (serde_json::Serializer::new(Vec::new()), |error: String| {
        Refusal::new(RefusalKind::Conflict, format!("the leader's answer cannot be read: {error}"))
    });
    let message = DynamicMessage::decode(kind, message).map_err(|error| unreadable(error.to_string()))?;
    message.serialize_with_options(&mut writer, &options).map_err(|error| unreadable(error.to_string()))?;
    let mut line = writer.into_inner();
    line.push(b'\n');
    Ok(line)
}

/// The status and the line of JSON that say so.
fn error_of(status: &Status) -> (StatusCode, String) {
    let refusal = wire::refusal_in(status);
    let code = match refusal.as_ref().map(|it| it.kind) {
        Some(RefusalKind::Invalid) => StatusCode::BAD_REQUEST,
        Some(RefusalKind::Unauthenticated) => StatusCode::UNAUTHORIZED,
        Some(RefusalKind::Forbidden) => StatusCode::FORBIDDEN,
        Some(RefusalKind::NotFound) => StatusCode::NOT_FOUND,
        Some(RefusalKind::Lost) => StatusCode::GONE,
        Some(RefusalKind::NeverFits) => StatusCode::UNPROCESSABLE_ENTITY,
        Some(_no_room_or_conflict) => StatusCode::CONFLICT,
        None => StatusCode::SERVICE_UNAVAILABLE,
    };
    let mut error = json!({
        "kind": refusal.as_ref().map_or("unavailable", |it| it.kind.as_str()),
        "message": refusal.as_ref().map_or(status.message(), |it| &it.message),
        "may_have_taken_effect": refusal.is_none() && !wire::is_unapplied(status),
    });
    if let Some(wait) = wire::retry_after(status) {
        error["retry_after_ms"] = json!(wait.as_millis());
    }
    (code, format!("{}\n", json!({ "error": error })))
}

fn only(names: &[&'static str], headers: &HeaderMap) -> HeaderMap {
    let named = |&name| Some((header::HeaderName::from_static(name), headers.get(name)?.clone()));
    names.iter().filter_map(named).collect()
}

fn respond(metadata: &MetadataMap, kind: &'static str, body: impl Into<Body>) -> Response {
    let passed = only(
        &[LEADER_HEADER, MEMBERS_HEADER, GENERATION_HEADER, RECEIPT_HEADER, CA_HEADER],
        metadata.as_ref(),
    );
    (passed, [(header::CONTENT_TYPE, kind)], body.into()).into_response()
}

fn failure(status: &Status) -> Response {
    let (code, line) = error_of(status);
    let wait = wire::retry_after(status)
        .map(|wait| [(header::RETRY_AFTER, wait.as_millis().div_ceil(1_000).to_string())]);
    (code, wait, respond(status.metadata(), "application/json", line)).into_response()
}

impl Gateway {
    async fn call(
        &self,
        method: &MethodDescriptor,
        headers: &HeaderMap,
        message: Vec<u8>,
    ) -> Result<tonic::Response<Streaming<Vec<u8>>>> {
        let mut client =
            tonic::client::Grpc::new(self.services.clone()).max_decoding_message_size(ANSWER_BYTES);
        let metadata = MetadataMap::from_headers(only(
            &["authorization", GENERATION_HEADER, RECEIPT_HEADER, CA_REVISION_HEADER],
            headers,
        ));
        let request = tonic::Request::from_parts(metadata, Default::default(), message);
        let Ok(()) = client.ready().await;
        client.server_streaming(request, path_of(method).try_into().expect("names are plain"), Verbatim).await
    }

    async fn convert(
        stage: &Stage,
        user: &UserName,
        bytes: usize,
        work: impl FnOnce() -> Result<Vec<u8>, Refusal> + Send + 'static,
    ) -> Result<Vec<u8>> {
        if bytes <= SMALL {
            return Ok(work()?);
        }
        let turn = stage.enter(user).await;
        aside(move || (work(), turn).0).await
    }

    async fn next_line(
        &self,
        user: &UserName,
        method: &MethodDescriptor,
        answers: &mut Streaming<Vec<u8>>,
    ) -> Result<Option<Vec<u8>>> {
        let (Some(message), kind) = (answers.message().await?, method.output()) else { return Ok(None) };
        Gateway::convert(&self.writing, user, message.len(), move || to_json(kind, &message)).await.map(Some)
    }

    /// Early, before a large body is taken in. The call itself checks again.
    async fn check_role(&self, wanted: &MethodDescriptor, headers: &HeaderMap) -> Result<()> {
        let answer = self.call(method("WhoAmI")?, headers, Vec::new()).await?.into_inner().message().await?;
        let token = api::TokenInfo::decode(answer.unwrap_or_default().as_slice()).unwrap_or_default();
        let role = Role::named(&token.role);
        let Some((role, (needs, _))) = role.zip(rules::of(&path_of(wanted))) else { return Ok(()) };
        Ok(needs.check(&Caller::new(token.user.as_str().into(), role))?)
    }

    async fn answer(self, name: &str, headers: &HeaderMap, body: Body) -> Result<Response> {
        let wanted = method(name)?;
        let user = self.coordinator.known_user(headers);
        let mut place = None;
        if body.size_hint().upper().is_none_or(|bytes| bytes > SMALL as u64) && wanted.name() != "Join" {
            self.check_role(wanted, headers).await?;
            place = Some(self.uploads.enter(&user).await);
        }
        let most = if wanted.name() == "Join" { SMALL } else { limits::JSON_BYTES };
        let Ok(Ok(body)) = tokio::time::timeout(UPLOAD, axum::body::to_bytes(body, most)).await else {
            return Err(invalid(format!(
                "the body is over the limit of {} KiB, or was not sent within {} s",
                most >> 10,
                UPLOAD.as_secs()
            ))
            .into());
        };
        let message =
            Gateway::convert(&self.reading, &user, body.len(), move || from_json(wanted.input(), &body))
                .await?;
        drop(place);
        let (metadata, mut answers, _) = self.call(wanted, headers, message).await?.into_parts();
        if !wanted.is_server_streaming() {
            let line = self.next_line(&user, wanted, &mut answers).await?;
            return Ok(respond(
                &metadata,
                "application/json",
                line.ok_or_else(|| Status::unavailable("the leader did not answer"))?,
            ));
        }
        // A line is made when the reader has taken the last, so a slow one costs only itself.
        let lines = stream::unfold(Some((self, user, answers)), move |state| async move {
            let (gateway, user, mut answers) = state?;
            Some(match gateway.next_line(&user, wanted, &mut answers).await {
                Ok(line) => (Ok::<_, Infallible>(line?), Some((gateway, user, answers))),
                Err(status) => (Ok(error_of(&status).1.into_bytes()), None),
            })
        });
        Ok(respond(&metadata, "application/x-ndjson", Body::from_stream(lines)))
    }
}
