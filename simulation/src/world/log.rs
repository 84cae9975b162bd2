//! The replicated log, in place of Raft.
//!
//! It promises only one order for all replicas. A proposal may commit late, twice, after the next
//! one, or after its leader was replaced, which is more than Raft would do to the ledger.

use std::rc::Rc;

use gpulease::ledger::{Ledger, Violation};
use gpulease::model::{Batch, Command, FORMAT, Proposal, SecretHash, Span};

use super::World;
use super::coordinator::Input;
use super::replica::Replica;
use super::stage::{Event, LATENCY, Stage};
use crate::witness;

pub const OPEN: Proposal = Proposal::Open { founder: SecretHash([0; 32]), unix_ms: 0 };
/// Followers hear of commits this often, so they lag.
const FOLLOWER_LAG: usize = 16;

pub struct Entry {
    pub id: u64,
    pub proposer: usize,
    pub term: u64,
    /// When it was proposed, in real time.
    pub decided: u64,
    pub proposal: Proposal,
}

pub struct Log {
    pub entries: Vec<Rc<Entry>>,
    pub snapshot_every: usize,
    /// Applies each entry the instant it commits, and never crashes.
    witness: Replica,
}

impl Log {
    /// Starts with the import of the fleet, and any policy.
    pub fn new(stage: &mut Stage) -> Log {
        let snapshot_every = stage.rng.pick(&[50, 100, 200]);
        let mut log = Log { entries: Vec::new(), snapshot_every, witness: Replica::default() };
        let admin = &stage.admin;
        let policy = if admin.has_policy { admin.policy(&mut stage.rng) } else { admin.plain_policy() };
        let commands = vec![
            Command::Upgrade(FORMAT),
            Command::PutNodes(stage.fleet.nodes()),
            Command::SetPolicy(Box::new(policy)),
        ];
        let import = Batch { epoch: 1, sequence: 1, elapsed: Span(0), unix_ms: 0, commands };
        for proposal in [OPEN, Proposal::Batch(import)] {
            log.commit(Rc::new(Entry { id: 0, proposer: 0, term: 0, decided: 0, proposal }), stage);
        }
        log
    }

    pub fn ledger(&self) -> &Ledger {
        &self.witness.ledger
    }

    pub fn epoch(&self) -> u64 {
        self.witness.ledger.epoch()
    }

    /// Returns whether a lease has changed.
    fn commit(&mut self, entry: Rc<Entry>, stage: &mut Stage) -> bool {
        self.entries.push(entry.clone());
        let before = self.witness.ledger.clone();
        let (result, effects) = self.witness.apply(&entry, self.snapshot_every, stage);
        match (&entry.proposal, result) {
            (_, Err(Violation::StaleBatch)) => stage.totals.stale_batches += 1,
            (Proposal::Open { .. }, _) => {
                stage.note(format_args!("coordinator {} opens epoch {}", entry.proposer, self.epoch()))
            }
            (Proposal::Batch(batch), result) => {
                if let Err(violation) = result {
                    stage.alarm("audit", format!("the log has an unsafe decision: {violation}"));
                }
                let facts = witness::testify(before, batch, entry.decided, &mut stage.totals);
                facts.into_iter().for_each(|fact| stage.tell(fact));
            }
        }
        !effects.leases.is_empty()
    }

    pub fn finish(&self, stage: &mut Stage) {
        stage.totals.log_entries = self.entries.len() as u64;
        stage.totals.cluster_ms = Span(self.witness.ledger.now().0).as_millis();
        self.witness.snapshot(stage);
    }
}

impl World {
    pub(super) fn append(&mut self, entry: Rc<Entry>) {
        let (proposer, quorum_at) = (entry.proposer, self.quorum_at(entry.proposer));
        let (bad_writes, stage) = (self.stage.weather.bad_writes, &mut self.stage);
        let doubt = Event::Coordinator(proposer, Input::Doubt { entry: entry.id });
        if quorum_at > stage.now() {
            let event = if stage.rng.percent(50) { Event::Append(entry) } else { doubt };
            return stage.at(quorum_at, event);
        }
        if stage.mishap(bad_writes) {
            let event = if stage.rng.percent(50) { Event::Append(entry) } else { doubt };
            return stage.late(event);
        }
        if stage.mishap(bad_writes) {
            stage.late(Event::Append(entry.clone()));
        }
        if stage.mishap(bad_writes) {
            stage.at(stage.now(), doubt);
        }

        let is_open = matches!(entry.proposal, Proposal::Open { .. });
        // The worst moment for a fault is around the answer, and chance alone seldom hits it.
        if self.log.commit(entry, stage) && stage.mishap(stage.weather.ambushes) {
            stage.after(LATENCY, Event::Fault { is_ambush: true });
        }
        let committed = self.log.entries.len();
        for id in 0..self.coordinators.len() {
            if id == proposer || is_open || committed.is_multiple_of(FOLLOWER_LAG) {
                stage.after(LATENCY, Event::Coordinator(id, Input::Committed(committed)));
            }
        }
    }
}
