//! The coordinators that a client tries: those in its config, and then those that the cluster has named since.
//! The CAs that it trusts are learned in the same way.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::link::Link;
use super::{Error, Result};
use crate::config::{ClientConfig, Trust, check_address, files, tls};
use crate::model::limits;
use crate::wire::root_cause;

pub(super) type List = Arc<[Arc<Link>]>;

pub(super) struct Endpoints {
    config: ClientConfig,
    keepalive: Duration,
    known: Mutex<Known>,
    /// Of the latest restore that it has met.
    generation: AtomicU64,
    /// Of the latest CAs that the next start will trust too.
    ca_revision: AtomicU64,
}

struct Known {
    list: List,
    /// As they were last named.
    members: String,
    trust: Trust,
}

fn connect(address: &str, ca: &str, keepalive: Duration) -> Result<Arc<Link>> {
    let endpoint = tls::user_endpoint(address, ca).map_err(|error| Error::Config(root_cause(&error)))?;
    let endpoint = endpoint.http2_keep_alive_interval(keepalive).keep_alive_timeout(keepalive);
    Ok(Link::new(address, endpoint.connect_lazy()))
}

impl Endpoints {
    pub fn new(config: &ClientConfig, keepalive: Duration) -> Result<Endpoints> {
        let trust = config.trust();
        let list = config
            .endpoints
            .iter()
            .map(|address| connect(address, trust.text(), keepalive))
            .collect::<Result<List>>()?;
        let endpoints = Endpoints {
            config: config.clone(),
            keepalive,
            ca_revision: trust.revision().into(),
            known: Mutex::new(Known { list, members: String::new(), trust }),
            generation: 0.into(),
        };
        if let Some(text) = config.memory.as_ref().and_then(|path| std::fs::read_to_string(path).ok()) {
            let (members, generation) = text.split_once('\n').unwrap_or((&text, ""));
            endpoints.generation.store(generation.parse().unwrap_or(0), Relaxed);
            endpoints.adopt(members);
        }
        Ok(endpoints)
    }

    fn lock(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Never empty.
    pub fn list(&self) -> List {
        self.lock().list.clone()
    }

    pub fn token(&self) -> &str {
        &self.config.token
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    /// Takes in the members that a response has named, and keeps them for the next start.
    pub fn learn(&self, members: &str, generation: u64) {
        let known = self.generation.fetch_max(generation, Relaxed);
        if generation < known {
            return;
        }
        if let Some(path) =
            self.config.memory.as_ref().filter(|_| self.lock().members != members || generation > known)
        {
            let dir = files::parent(path);
            let made = if dir.exists() { Ok(()) } else { files::create_dir(dir) };
            let _learned_again_next_time =
                made.and_then(|()| files::write(path, format!("{members}\n{generation}")));
        }
        self.adopt(members);
    }

    pub fn trust(&self) -> Trust {
        self.lock().trust.clone()
    }

    pub fn ca_revision(&self) -> u64 {
        self.ca_revision.load(Relaxed)
    }

    /// Takes in the CAs that a response has named. If they cannot be saved, the next response names them again.
    pub fn learn_cas(&self, trust: Trust) {
        if self.config.learned_ca_file().is_none_or(|file| trust.save_unless_older(&file).is_ok()) {
            self.ca_revision.fetch_max(trust.revision(), Relaxed);
        }
        self.adopt_cas(trust);
    }

    /// Looks whether another process has learned of later CAs, or has put them in the config. True if so.
    pub fn reload_cas(&self) -> bool {
        let edited = self.config.path.as_ref().and_then(|path| ClientConfig::load(path).ok());
        let edited = edited.filter(|edited| edited.token == self.config.token);
        let found = edited.iter().chain([&self.config]).map(ClientConfig::trust).max_by_key(Trust::revision);
        let later = found.filter(|found| found.revision() > self.lock().trust.revision());
        later.map(|trust| self.learn_cas(trust)).is_some()
    }

    /// Calls that are under way finish on the old connections.
    fn adopt_cas(&self, trust: Trust) {
        let mut known = self.lock();
        if trust.revision() <= known.trust.revision() {
            return;
        }
        if !trust.has_same_cas(&known.trust) {
            let links = known.list.iter().map(|link| connect(&link.address, trust.text(), self.keepalive));
            let Ok(list) = links.collect() else { return };
            known.list = list;
        }
        known.trust = trust;
    }

    /// What to do about a coordinator whose certificate is from a CA that is not trusted.
    pub fn advice_on_unknown_ca(&self) -> String {
        let flag = self.config.path.as_ref().map(|path| format!(" --config {}", path.display()));
        match flag {
            Some(flag) => format!(
                "if the cluster's CA has been replaced, get ca.pem from an admin and run `gpulease cluster trust ca.pem{flag}`"
            ),
            None => {
                "if the cluster's CA has been replaced, get a new config or join token from an admin".into()
            }
        }
    }

    fn adopt(&self, members: &str) {
        let mut known = self.lock();
        if known.members != members {
            let mut list = known.list[..self.config.endpoints.len()].to_vec();
            for address in
                members.split(',').take(limits::COORDINATORS).filter(|it| check_address("", it).is_ok())
            {
                if list.iter().all(|link| link.address != address) {
                    let open = known.list.iter().find(|link| link.address == address).cloned();
                    list.extend(open.or_else(|| connect(address, known.trust.text(), self.keepalive).ok()));
                }
            }
            (known.list, known.members) = (list.into(), members.into());
        }
    }
}
