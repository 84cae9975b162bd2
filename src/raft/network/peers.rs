//! Connections to the other coordinators, each made when it is first used.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use tokio::runtime::Handle;
use tonic::transport::Channel;

use crate::config::tls::{self, KeyedCert};
use crate::config::{CoordinatorConfig, Keys, Roll};
use crate::model::UserName;
use crate::raft::Threads;
use crate::raft::pb::peer_client::PeerClient;

/// So many users have a connection of their own for the calls that a follower passes on.
const USER_CHANNELS: usize = 128;

/// Each has a connection of its own, so that no heartbeat waits behind a snapshot or a user.
#[derive(Clone, Copy)]
pub enum Lane {
    Control,
    Bulk,
    Questions,
    /// The calls of agents and admins that a follower passes on.
    Users,
    /// What coordinators keep for jobs outside the log.
    Data,
}

impl Lane {
    pub const ALL: [Lane; 5] = [Lane::Control, Lane::Bulk, Lane::Questions, Lane::Users, Lane::Data];
}

#[derive(Clone)]
pub struct Peers(Arc<RwLock<Book>>);

/// An id is never given twice, so the first address that is known for one stays.
struct Book {
    own_id: u64,
    ca: String,
    own: KeyedCert,
    others: BTreeMap<u64, (String, [Channel; 5])>,
    /// Each with its coordinator and its user. The one that was used last is at the back.
    of_users: VecDeque<(u64, UserName, Channel)>,
    raft_threads: Handle,
    users_threads: Handle,
}

impl Book {
    fn open(&self, address: &str, name: &str, threads: &Handle) -> io::Result<Channel> {
        let _its_tasks_run_there = threads.enter();
        let endpoint = tls::peer_endpoint(address, &self.ca, &self.own, name);
        endpoint.map(|it| it.connect_lazy()).map_err(|error| tls::unusable(&error))
    }

    fn connect(&mut self, id: u64, address: &str) -> io::Result<()> {
        let open = |name: &str, threads: &Handle| self.open(address, name, threads);
        // The other end tells Raft's own lanes by the name that they ask for.
        let raft = || open(&tls::member_name(id), &self.raft_threads);
        let other = || open(tls::COORDINATOR_NAME, &self.users_threads);
        let lanes = [raft()?, raft()?, raft()?, other()?, other()?];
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
            ca: keys.trust.text().into(),
            own: keys.own.clone(),
            others: BTreeMap::new(),
            of_users: VecDeque::new(),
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
    pub fn use_keys(&self, keys: &Keys) -> io::Result<()> {
        let mut book = self.0.write().expect("a panic stops the process");
        (book.ca, book.own) = (keys.trust.text().into(), keys.own.clone());
        book.of_users.clear();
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

    /// For the calls of one user that a follower passes on. Calls that are under way on a connection
    /// that makes way for another user's finish there.
    pub fn channel_of_user(&self, id: u64, user: &UserName) -> Option<Channel> {
        let mut book = self.0.write().expect("a panic stops the process");
        let channel = match book.of_users.iter().rposition(|(to, of, _)| *to == id && of == user) {
            Some(at) => book.of_users.remove(at)?.2,
            None => book.open(&book.others.get(&id)?.0, tls::COORDINATOR_NAME, &book.users_threads).ok()?,
        };
        if book.of_users.len() == USER_CHANNELS {
            book.of_users.pop_front();
        }
        book.of_users.push_back((id, user.clone(), channel.clone()));
        Some(channel)
    }

    pub fn client(&self, id: u64, lane: Lane) -> Option<PeerClient<Channel>> {
        self.channel(id, lane).map(PeerClient::new)
    }
}
