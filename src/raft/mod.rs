//! What openraft needs around it: a log store, a state machine and a network.
//!
//! The log is served from memory and made durable in a journal. The state machine is the ledger, which
//! lives in memory and is rebuilt from the last snapshot and the log, so no applied index is stored
//! that a crash could set apart from the state.

mod archive;
mod checkpoints;
mod convert;
mod digests;
mod divergence;
mod events;
mod failover;
mod machine;
mod member;
mod membership;
mod network;
mod replica;
mod scrub;
mod store;
mod threads;

#[cfg(test)]
mod tests;
#[cfg(test)]
mod upgrade_tests;

use std::{fmt, io};

use bytes::Bytes;

pub use events::Events;
pub use member::Member;
pub use membership::members::Members;
pub use network::incoming::{Gate, PeerService};
pub use network::peers::{Lane, Peers};
pub use replica::{Applied, Replica, Subject};
pub use store::data_dir::{DataDir, Identity};
pub use store::snapshot::decode_snapshot;
pub use threads::Threads;

use crate::ledger::Violation;
use crate::model::{FORMAT, Format, Proposal};

/// The messages and stubs of `proto/gpulease/peer/v1/peer.proto`.
pub mod pb {
    tonic::include_proto!("gpulease.peer.v1");
}

/// The formats of the data directory, of log entries and of snapshots that this build reads.
const READABLE: std::ops::RangeInclusive<u8> = 1..=FORMAT;

openraft::declare_raft_types!(
    /// A write is answered with the epoch that it was applied in.
    pub Types: D = Payload, R = Result<u64, Violation>
);

pub type Raft = openraft::Raft<Types, machine::Machine>;
type Entry = openraft::type_config::alias::EntryOf<Types>;
type LogId = openraft::type_config::alias::LogIdOf<Types>;
type Vote = openraft::type_config::alias::VoteOf<Types>;
type Membership = openraft::type_config::alias::StoredMembershipOf<Types>;
type SnapshotMeta = openraft::type_config::alias::SnapshotMetaOf<Types>;
type Snapshot = openraft::type_config::alias::SnapshotOf<Types, Bytes>;

/// A [`Proposal`], encoded once for the network and every disk.
#[derive(Clone, PartialEq)]
pub struct Payload(Bytes);

impl Payload {
    /// `format` is the cluster's once the proposal has been applied.
    pub fn encode(proposal: &Proposal, format: Format) -> Payload {
        let mut bytes = vec![format];
        minicbor::encode(proposal, &mut bytes).expect("a Vec takes any write");
        bytes.shrink_to_fit();
        Payload(bytes.into())
    }

    fn decode(&self) -> io::Result<Proposal> {
        match self.0.split_first() {
            Some((format, body)) if READABLE.contains(format) => minicbor::decode(body)
                .map_err(|error| invalid(format!("a log entry cannot be read ({error}); upgrade gpulease"))),
            _ => Err(invalid("a log entry is in a newer format; upgrade gpulease")),
        }
    }
}

impl fmt::Display for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn invalid(problem: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.to_string())
}

/// Runs work that would hold up the runtime's threads, and with them the heartbeats.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
