//! `client.toml`.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Trust;
use super::files::{self, Draft, at};
use crate::input::{FileError, Source};

const SYSTEM_CONFIG: &str = "/etc/gpulease/client.toml";
/// Inside a job, the file that has the job's own credentials.
pub const JOB_CONFIG_VARIABLE: &str = "GPULEASE_JOB_CONFIG";
/// Inside a job, the `GPULEASE_CONFIG` that it was submitted with.
pub const SUBMITTED_CONFIG_VARIABLE: &str = "GPULEASE_SUBMITTED_CONFIG";

/// All that a client needs. It holds a secret, so keep the file to its owner.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClientConfig {
    /// Each coordinator, as `HOST:PORT`.
    pub endpoints: Vec<String>,
    /// The bearer token.
    pub token: String,
    /// The cluster's CA certificate, in PEM. During a rotation there are two.
    pub ca: String,
    /// The file that it was read from.
    #[serde(skip)]
    pub(crate) path: Option<PathBuf>,
    /// The file in which a client keeps the coordinators that it has learned of.
    #[serde(skip)]
    pub(crate) memory: Option<PathBuf>,
    /// The file in which a command or an agent keeps its latest receipt for its next start.
    #[serde(skip)]
    pub(crate) receipt_file: Option<PathBuf>,
}

/// Where `gpulease up` keeps its cluster unless told otherwise.
pub fn default_dir() -> Option<PathBuf> {
    let state = env_path("XDG_STATE_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
    Some(state.join("gpulease"))
}

/// Where `gpulease login` writes a config.
pub fn login_file() -> Option<PathBuf> {
    let configs = env_path("XDG_CONFIG_HOME").or_else(|| Some(std::env::home_dir()?.join(".config")))?;
    Some(configs.join("gpulease/client.toml"))
}

fn env_path(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(Into::into)
}

impl ClientConfig {
    pub(crate) fn new(endpoints: Vec<String>, token: String, ca: String) -> ClientConfig {
        ClientConfig { endpoints, token, ca, path: None, memory: None, receipt_file: None }
    }

    /// Reads a config file.
    pub fn load(path: impl AsRef<Path>) -> Result<ClientConfig, FileError> {
        let path = path.as_ref();
        let config: ClientConfig = Source::read(path)?.toml()?;
        config.check().map_err(|problem| FileError::new(path, problem))?;
        // With the endpoints, since a trial of a restore makes a second cluster with the same CA.
        let cluster = crate::wire::hash_secret(&format!("{}{:?}", config.ca.trim(), config.endpoints)).id();
        let memory = default_dir().map(|dir| dir.with_file_name("gpulease-coordinators").join(cluster));
        Ok(ClientConfig { path: Some(path.into()), memory, ..config })
    }

    /// Reads `$GPULEASE_CONFIG`, else the file that a default `gpulease up` wrote, else that of
    /// `gpulease login`, else inside a job the job's own, else the system's.
    pub fn find() -> Result<ClientConfig, FileError> {
        let local = default_dir().map(|dir| dir.join("client.toml"));
        let of_job = env_path(JOB_CONFIG_VARIABLE);
        let usual = || {
            let own = local.iter().cloned().chain(login_file()).chain(of_job.clone());
            own.chain([SYSTEM_CONFIG.into()]).find(|path| path.exists())
        };
        // The file that a job was submitted with need not be on its node, or be for its account to read.
        let is_out_of_reach = |path: &PathBuf| {
            env_path(SUBMITTED_CONFIG_VARIABLE).as_ref() == Some(path) && std::fs::File::open(path).is_err()
        };
        let named = env_path("GPULEASE_CONFIG");
        let stand_in = of_job.clone().filter(|_| named.as_ref().is_some_and(is_out_of_reach));
        match stand_in.or(named).or_else(usual) {
            Some(path) => ClientConfig::load(path),
            None => {
                let problem = "does not exist; start a cluster with `gpulease up`, run `gpulease login`, or name a config with --config or GPULEASE_CONFIG";
                Err(FileError::new(local.as_deref().unwrap_or(Path::new(SYSTEM_CONFIG)), problem))
            }
        }
    }

    /// For calls about the job `id`. Inside that job it is the job's own, which lasts as long as the job does, unless
    /// the job has named another. Elsewhere it is as [`ClientConfig::find`].
    pub fn find_for_job(id: u64) -> Result<ClientConfig, FileError> {
        let is_own = std::env::var("GPULEASE_ID").is_ok_and(|own| own == id.to_string())
            && env_path("GPULEASE_CONFIG") == env_path(SUBMITTED_CONFIG_VARIABLE);
        env_path(JOB_CONFIG_VARIABLE).filter(|_| is_own).map_or_else(ClientConfig::find, ClientConfig::load)
    }

    /// Writes the config with mode 0600.
    pub fn save(&self, path: impl AsRef<Path>) -> std::io::Result<()> {
        files::write(path.as_ref(), toml::to_string(self).map_err(std::io::Error::other)?)
    }

    /// The file in which a client keeps the CAs that it has learned of.
    pub(crate) fn learned_ca_file(&self) -> Option<PathBuf> {
        self.memory.as_ref().map(|memory| memory.with_added_extension("ca"))
    }

    /// The CAs to trust: those in the config, unless later ones have been learned of.
    pub(crate) fn trust(&self) -> Trust {
        let own = Trust::new(&self.ca);
        let learned = self.learned_ca_file().and_then(|file| Trust::read(&file));
        learned.filter(|learned| learned.revision() > own.revision()).unwrap_or(own)
    }

    /// Replaces `ca` in a config file. The rest of its text, its owner and its mode stay.
    pub fn replace_ca(path: &Path, trust: &Trust) -> io::Result<()> {
        let before = ClientConfig::load(path).map_err(io::Error::other)?;
        let text = Source::read(path).map_err(io::Error::other)?.text;
        let mut document: toml_edit::DocumentMut = text.parse().map_err(io::Error::other)?;
        document["ca"] = toml_edit::value(trust.text());
        let target = path.canonicalize().map_err(at(path))?;
        let (old, mut draft) = (target.metadata().map_err(at(path))?, Draft::of(&target)?);
        std::os::unix::fs::fchown(&draft.file, Some(old.uid()), Some(old.gid()))
            .and_then(|()| draft.file.set_permissions(old.permissions()))
            .and_then(|()| draft.file.write_all(document.to_string().as_bytes()))
            .map_err(at(path))?;
        draft.publish()?;
        // The file of learned coordinators is named after the CA, and the config may list none that is left.
        let after = ClientConfig::load(path).map_err(io::Error::other)?;
        if let Some((from, to)) = before.memory.zip(after.memory).filter(|(from, to)| from != to) {
            let _none_was_learned = std::fs::copy(from, to);
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        if self.endpoints.is_empty() {
            return Err("endpoints is empty; list the coordinators as \"HOST:PORT\"".into());
        }
        self.endpoints
            .iter()
            .try_for_each(|endpoint| super::coordinator::check_address("endpoint", endpoint))?;
        if self.token.is_empty() || !self.token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("token is not a bearer token; an admin makes one with `gpulease token create`".into());
        }
        match Trust::new(&self.ca).is_usable() {
            true => Ok(()),
            false => Err("ca is not a certificate in PEM; copy it from the cluster's ca.pem".into()),
        }
    }
}

/// How a browser reaches the coordinator at `HOST:PORT`. On its own machine that takes no TLS, and so no CA.
pub fn origin_of(address: &str) -> String {
    let is_here = address.starts_with("localhost:")
        || address.parse::<std::net::SocketAddr>().is_ok_and(|it| it.ip().is_loopback());
    format!("{}://{address}", if is_here { "http" } else { "https" })
}
