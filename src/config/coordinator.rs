//! `coordinator.toml`, and the certificates beside it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::tls::KeyedCert;
use super::{BackupPlan, Dashboard, NotifyConfig, Webhook, files};
use crate::input::{FileError, Source};
use crate::model::{Invalid, SecretHash};
use crate::wire::within;

const FILE: &str = "coordinator.toml";
/// Outside `data/`, since it is needed when that is lost.
const ROLL_FILE: &str = "members.json";

/// The address of each member, by id.
pub type Roll = BTreeMap<u64, String>;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CoordinatorConfig {
    pub cluster_id: String,
    pub id: u64,
    pub listen: SocketAddr,
    /// The SHA-256 of the first admin's token, in hexadecimal.
    #[serde(with = "hex")]
    pub founder: [u8; 32],
    /// The first members. An address here wins over the one that the cluster has for that member.
    pub members: Vec<Member>,
    #[serde(default)]
    pub tuning: Tuning,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupPlan>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dashboard: Option<Dashboard>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub webhooks: Vec<Webhook>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notify: Option<NotifyConfig>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Member {
    pub id: u64,
    pub address: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tuning {
    /// Heartbeats come at this interval. The followers replace a leader that is silent for six times as long.
    pub heartbeat_ms: u64,
    /// A snapshot is taken after this many log entries: sooner if they are large, later if the ledger is.
    pub snapshot_entries: u64,
    /// How long a renewed certificate is good for.
    pub certificate_seconds: u64,
    /// See [`Tuning::scrub_within`]. It is written only if it is set, since older builds refuse it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scrub_seconds: Option<u64>,
}

impl Tuning {
    /// How long the script and environment of a job stay on the disk after the job has ended, at most.
    pub fn scrub_within(&self) -> Duration {
        Duration::from_secs(self.scrub_seconds.unwrap_or(600))
    }
}

impl Default for Tuning {
    fn default() -> Tuning {
        Tuning {
            heartbeat_ms: 40,
            snapshot_entries: 20_000,
            certificate_seconds: 90 * 86_400,
            scrub_seconds: None,
        }
    }
}

/// Of `HOST:PORT`.
pub fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or("", |(host, _)| host).trim_matches(['[', ']'])
}

pub fn check_address(field: &str, address: &str) -> Result<(), String> {
    let authority = address.parse::<tonic::codegen::http::uri::Authority>();
    match authority.is_ok_and(|authority| authority.port_u16().is_some() && !authority.host().is_empty())
        && !address.contains([',', '@'])
    {
        true => Ok(()),
        false => Err(Invalid::value(field, address, "is not of the form HOST:PORT").to_string()),
    }
}

impl CoordinatorConfig {
    pub fn load(dir: &Path) -> Result<CoordinatorConfig, FileError> {
        let path = dir.join(FILE);
        let config: CoordinatorConfig = Source::read(&path)?.toml()?;
        config.check().map_err(|problem| FileError::new(&path, problem))?;
        Ok(config)
    }

    pub fn save(&self, dir: &Path) -> std::io::Result<()> {
        files::write(&dir.join(FILE), toml::to_string(self).map_err(std::io::Error::other)?)
    }

    pub fn exists_in(dir: &Path) -> bool {
        dir.join(FILE).exists()
    }

    /// Where the others reach this one.
    pub fn address(&self) -> &str {
        self.members.iter().find(|member| member.id == self.id).map_or("", |member| &member.address)
    }

    pub fn host(&self) -> &str {
        host_of(self.address())
    }

    /// The members as they were last known. Raft knows better, as long as it has its data.
    pub fn load_roll(dir: &Path) -> Roll {
        let read = std::fs::read(dir.join(ROLL_FILE)).ok();
        read.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    pub fn save_roll(dir: &Path, roll: &Roll) -> std::io::Result<()> {
        files::write(&dir.join(ROLL_FILE), serde_json::to_vec(roll)?)
    }

    pub fn founder(&self) -> SecretHash {
        SecretHash(self.founder)
    }

    pub fn check(&self) -> Result<(), String> {
        self.notify.iter().try_for_each(NotifyConfig::check)?;
        let ids: BTreeSet<_> = self.members.iter().map(|member| member.id).collect();
        if ids.len() != self.members.len() || !ids.contains(&self.id) {
            return Err(format!("members must list each coordinator once, this one (id {}) too", self.id));
        }
        self.members.iter().try_for_each(|member| check_address("address", &member.address))?;
        let heartbeat = within("heartbeat_ms", self.tuning.heartbeat_ms, 5, 1_000);
        let snapshot = within("snapshot_entries", self.tuning.snapshot_entries, 1, 10_000_000);
        let life = within("certificate_seconds", self.tuning.certificate_seconds, 6, 10 * 365 * 86_400);
        let scrub = within("scrub_seconds", self.tuning.scrub_within().as_secs(), 1, 7 * 86_400);
        let extras = super::extras::check(self.backup.as_ref(), &self.webhooks);
        heartbeat.and(snapshot).and(life).and(scrub).and(extras).map_err(|invalid| invalid.to_string())
    }

    /// The cluster's CA certificate, and this coordinator's own.
    pub fn load_certs(dir: &Path) -> Result<(String, KeyedCert), FileError> {
        let read = |name| Source::read(&dir.join(name)).map(|source| source.text);
        Ok((read("ca.pem")?, KeyedCert { cert: read("cert.pem")?, key: read("key.pem")? }))
    }

    pub fn save_certs(dir: &Path, ca: &str, own: &KeyedCert) -> std::io::Result<()> {
        let contents = [("ca.pem", ca), ("cert.pem", &own.cert), ("key.pem", &own.key)];
        contents.into_iter().try_for_each(|(name, pem)| files::write(&dir.join(name), pem))
    }
}
