//! Connections to the other coordinators, each made when it is first used.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use tokio::runtime::Handle;
use tonic::transport::Channel;

use super::Threads;
use super::pb::peer_client::PeerClient;
use crate::config::tls::{self, KeyedCert};
use crate::config::{CoordinatorConfig, Keys, Roll};

/// Each has a connection of its own, so that no heartbeat waits behind a snapshot or a user.
#[derive(Clone, Copy)]
pub enum Lane {
    Control,
    Bulk,
    Questions,
    /// Calls that a follower passes on.
    Users,
}

impl Lane {
    pub const ALL: [Lane; 4] = [Lane::Control, Lane::Bulk, Lane::Questions, Lane::Users];
}

#[derive(Clone)]
pub struct Peers(Arc<RwLock<Book>>);

/// An id is never given twice, so the first address that is known for one stays.
struct Book {
    own_id: u64,
    ca: String,
    own: KeyedCert,
    others: BTreeMap<u64, (String, [Channel; 4])>,
    raft_threads: Handle,
    users_threads: Handle,
}

impl Book {
    fn connect(&mut self, id: u64, address: &str) -> io::Result<()> {
        let open = |name: &str, threads: &Handle| {
            let _its_tasks_run_there = threads.enter();
            let endpoint = tls::peer_endpoint(address, &self.ca, &self.own, name);
            endpoint.map(|it| it.connect_lazy()).map_err(|error| tls::unusable(&error))
        };
        // The other end tells Raft's own lanes by the name that they ask for.
        let raft = || open(&tls::member_name(id), &self.raft_threads);
        let lanes = [raft()?, raft()?, raft()?, open(tls::COORDINATOR_NAME, &self.users_threads)?];
        self.others.insert(id, (address.into(), lanes));
        Ok(())
    }
}

impl Peers {
    pub fn new(
        config: &CoordinatorConfig,
        keys: &Keys,
        last_known: &Roll,
        threads: &Threads,
    ) -> io::Result<Peers> {
        let book = Book {
            own_id: config.id,
            ca: keys.ca.clone(),
            own: keys.own.clone(),
            others: BTreeMap::new(),
            raft_threads: threads.handle.clone(),
            users_threads: Handle::current(),
        };
        let peers = Peers(Arc::new(book.into()));
        let listed = config.members.iter().map(|member| (&member.id, &member.address));
        listed.chain(last_known).try_for_each(|(&id, address)| peers.learn(id, address))?;
        Ok(peers)
    }

    fn read(&self) -> RwLockReadGuard<'_, Book> {
        self.0.read().expect("a panic stops the process")
    }

    pub fn learn(&self, id: u64, address: &str) -> io::Result<()> {
        let mut book = self.0.write().expect("a panic stops the process");
        if id == book.own_id || book.others.contains_key(&id) { Ok(()) } else { book.connect(id, address) }
    }

    /// Calls that are under way finish on the old connections.
    pub fn use_certificate(&self, own: &KeyedCert) -> io::Result<()> {
        let mut book = self.0.write().expect("a panic stops the process");
        book.own = own.clone();
        book.others.clone().into_iter().try_for_each(|(id, (address, _))| book.connect(id, &address))
    }

    /// Those that have been removed since the start too.
    pub fn ids(&self) -> Vec<u64> {
        self.read().others.keys().copied().collect()
    }

    pub fn address(&self, id: u64) -> Option<String> {
        self.read().others.get(&id).map(|(address, _)| address.clone())
    }

    pub fn channel(&self, id: u64, lane: Lane) -> Option<Channel> {
        self.read().others.get(&id).map(|(_, lanes)| lanes[lane as usize].clone())
    }

    pub fn client(&self, id: u64, lane: Lane) -> Option<PeerClient<Channel>> {
        self.channel(id, lane).map(PeerClient::new)
    }
}
