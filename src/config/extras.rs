//! The parts of `coordinator.toml` that are off unless an admin writes them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tonic::codegen::http::Uri;

use crate::input::amounts;
use crate::model::{Invalid, Span, limits};
use crate::wire::{EVENT_KINDS, within};

const USUAL_EVENTS: &str =
    "succeeded failed cancelled timed_out requeued paused idle sick well node_down node_up halted recovered";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BackupPlan {
    /// From the coordinator's directory, unless it is absolute.
    pub dir: PathBuf,
    every: Option<String>,
    keep: Option<usize>,
    /// The public keys of age to which each backup is encrypted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recipients: Vec<String>,
}

impl BackupPlan {
    pub fn every(&self) -> Result<Span, Invalid> {
        let every = amounts::duration("backup.every", self.every.as_deref().unwrap_or("1h"))?;
        within("backup.every", every, Span::secs(1), limits::MAX_TERM)
    }

    pub fn keep(&self) -> Result<usize, Invalid> {
        within("backup.keep", self.keep.unwrap_or(24), 1, 100_000)
    }
}

/// A certificate of the admin's own, for browsers. Paths are from the coordinator's directory, unless they are absolute.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dashboard {
    pub cert: PathBuf,
    pub key: PathBuf,
    /// The name in the dashboard's links. By default the coordinator's own host, or else the certificate's first.
    pub host: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    pub url: String,
    pub events: Option<Vec<String>>,
    /// Signs each delivery.
    pub secret: Option<String>,
    /// A PEM file to trust in place of the system's roots.
    pub ca: Option<PathBuf>,
}

impl Webhook {
    /// The error does not quote it, since it may hold a secret.
    pub fn uri(&self) -> Result<Uri, Invalid> {
        let is_usable = |uri: &Uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.authority().is_some_and(|it| !it.host().is_empty() && !it.as_str().contains('@'))
        };
        let problem = "must be like https://HOST/PATH or http://HOST:PORT/PATH, without a user";
        self.url.trim().parse().ok().filter(is_usable).ok_or_else(|| Invalid::new("webhooks.url", problem))
    }

    pub fn kinds(&self) -> Result<Vec<&'static str>, Invalid> {
        let Some(listed) = &self.events else { return Ok(USUAL_EVENTS.split_whitespace().collect()) };
        let known = |word: &String| {
            let found = EVENT_KINDS.split_whitespace().find(|kind| kind.eq_ignore_ascii_case(word.trim()));
            found.ok_or_else(|| {
                Invalid::value("webhooks.events", word, format!("is unknown; the kinds are {EVENT_KINDS}"))
            })
        };
        listed.iter().map(known).collect()
    }
}

pub(super) fn check(backup: Option<&BackupPlan>, webhooks: &[Webhook]) -> Result<(), Invalid> {
    backup.iter().try_for_each(|plan| plan.every().and(plan.keep()).map(drop))?;
    within("the number of webhooks", webhooks.len(), 0, limits::WEBHOOKS)?;
    webhooks.iter().try_for_each(|hook| hook.uri().and(hook.kinds()).map(drop))
}
