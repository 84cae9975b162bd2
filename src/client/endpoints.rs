//! The coordinators that a client tries: those in its config, and then those that the cluster has named since.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use super::link::Link;
use super::{Error, Result};
use crate::config::{ClientConfig, check_address, files, tls};
use crate::model::limits;
use crate::wire::root_cause;

pub(super) type List = Arc<[Arc<Link>]>;

pub(super) struct Endpoints {
    ca: String,
    configured: usize,
    memory: Option<PathBuf>,
    /// With the members as they were last named.
    known: Mutex<(List, String)>,
    /// Of the latest restore that it has met.
    generation: AtomicU64,
}

fn connect(address: &str, ca: &str) -> Result<Arc<Link>> {
    let endpoint = tls::user_endpoint(address, ca).map_err(|error| Error::Config(root_cause(&error)))?;
    Ok(Link::new(address, endpoint.connect_lazy()))
}

impl Endpoints {
    pub fn new(config: &ClientConfig) -> Result<Endpoints> {
        let list =
            config.endpoints.iter().map(|address| connect(address, &config.ca)).collect::<Result<List>>()?;
        let (ca, configured, memory) = (config.ca.clone(), list.len(), config.memory.clone());
        let endpoints = Endpoints {
            ca,
            configured,
            memory,
            known: Mutex::new((list, String::new())),
            generation: 0.into(),
        };
        if let Some(text) = endpoints.memory.as_ref().and_then(|path| std::fs::read_to_string(path).ok()) {
            let (members, generation) = text.split_once('\n').unwrap_or((&text, ""));
            endpoints.generation.store(generation.parse().unwrap_or(0), Relaxed);
            endpoints.adopt(members);
        }
        Ok(endpoints)
    }

    fn lock(&self) -> MutexGuard<'_, (List, String)> {
        self.known.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Never empty.
    pub fn list(&self) -> List {
        self.lock().0.clone()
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
        if let Some(path) = self.memory.as_ref().filter(|_| self.lock().1 != members || generation > known) {
            let dir = files::parent(path);
            let made = if dir.exists() { Ok(()) } else { files::create_dir(dir) };
            let _learned_again_next_time =
                made.and_then(|()| files::write(path, format!("{members}\n{generation}")));
        }
        self.adopt(members);
    }

    fn adopt(&self, members: &str) {
        let mut known = self.lock();
        if known.1 != members {
            let mut list = known.0[..self.configured].to_vec();
            for address in
                members.split(',').take(limits::COORDINATORS).filter(|it| check_address("", it).is_ok())
            {
                if list.iter().all(|link| link.address != address) {
                    let open = known.0.iter().find(|link| link.address == address).cloned();
                    list.extend(open.or_else(|| connect(address, &self.ca).ok()));
                }
            }
            *known = (list.into(), members.into());
        }
    }
}
