//! Tells whether the ledger lacks something that the cluster once gave out, and halts it if so.
//!
//! Counters alone cannot tell: a ledger that went back in time soon counts up to the same numbers again.
//! So the ledger remembers its last epochs, and a receipt names a batch in one of them.

use std::sync::Arc;

use crate::ledger::{Effects, Ledger, Violation};
use crate::model::{
    Counters, Ending, Epoch, EventKind, Evidence, Format, Halt, Lease, Outcome, Part, Receipt, Refusal, Span,
    Text, limits,
};

/// The first in which a ledger remembers its epochs.
const HALT_FORMAT: Format = 6;

impl Ledger {
    pub(crate) fn counters(&self) -> Counters {
        Counters { lease: self.last_lease, token: self.last_token }
    }

    /// Notes the batch that has just begun.
    pub(crate) fn note_batch(&mut self) {
        if self.format() < HALT_FORMAT {
            return;
        }
        let (number, last_sequence) = self.position();
        match self.epochs.back_mut().filter(|epoch| epoch.number == number) {
            Some(epoch) => epoch.last_sequence = last_sequence,
            None => {
                let before = self.counters();
                self.epochs.push_back(Epoch { number, began_unix_ms: self.unix_ms(), last_sequence, before });
                if self.epochs.len() > limits::EPOCHS {
                    self.epochs.pop_front();
                }
            }
        }
    }

    /// For the last batch that it has applied.
    pub fn receipt(&self) -> Option<Receipt> {
        self.epochs.back().map(|epoch| Receipt {
            generation: self.generation(),
            epoch: epoch.number,
            sequence: epoch.last_sequence,
            epoch_began_unix_ms: epoch.began_unix_ms,
            counters: self.counters(),
        })
    }

    /// Whether the batch that `receipt` names is missing. A recovery has given up all that came before it.
    pub fn lacks(&self, receipt: &Receipt) -> bool {
        if receipt.generation != self.generation() {
            return receipt.generation > self.generation();
        }
        match self.epochs.iter().rev().find(|epoch| epoch.number <= receipt.epoch) {
            Some(epoch) => {
                (epoch.number, epoch.began_unix_ms) != (receipt.epoch, receipt.epoch_began_unix_ms)
                    || epoch.last_sequence < receipt.sequence
            }
            // Unless that epoch has been forgotten.
            None => self.epochs.len() < limits::EPOCHS,
        }
    }

    /// The counters before the first epoch that the giver of a missing `receipt` cannot have had.
    fn counters_at_fork(&self, receipt: &Receipt) -> Counters {
        let began = receipt.epoch_began_unix_ms;
        let is_after_fork = |epoch: &&Epoch| {
            epoch.began_unix_ms > began || (epoch.number >= receipt.epoch && epoch.began_unix_ms != began)
        };
        self.epochs
            .iter()
            .rev()
            .take_while(is_after_fork)
            .last()
            .map_or(self.counters(), |epoch| epoch.before)
    }

    /// The halt that `evidence` calls for, unless the ledger is in that very state already.
    pub fn halt_for(&self, witness: &Text, evidence: &Evidence) -> Option<Halt> {
        let (at_fork, heard, heard_generation) = match *evidence {
            Evidence::Receipt(receipt) if self.lacks(&receipt) => {
                (self.counters_at_fork(&receipt), receipt.counters, receipt.generation)
            }
            Evidence::Report { revision, token } if revision > self.last_stamp || token > self.last_token => {
                (self.counters(), Counters { lease: 0, token: token.max(revision) }, 0)
            }
            _ => return None,
        };
        let Some(known) = &self.halt else {
            return Some(Halt { witness: witness.clone(), at_fork, heard, heard_generation });
        };
        let merged = Halt {
            witness: known.witness.clone(),
            at_fork: Counters {
                lease: at_fork.lease.min(known.at_fork.lease),
                token: at_fork.token.min(known.at_fork.token),
            },
            heard: Counters {
                lease: heard.lease.max(known.heard.lease),
                token: heard.token.max(known.heard.token),
            },
            heard_generation: heard_generation.max(known.heard_generation),
        };
        (merged != *known).then_some(merged)
    }

    pub fn halt(&self) -> Option<&Halt> {
        self.halt.as_ref()
    }

    pub(crate) fn enter_halt(&mut self, halt: &Halt, effects: &mut Effects) {
        if self.halt.replace(halt.clone()).is_none() {
            self.nodes.clone().keys().for_each(|name| self.retune(name, effects));
            self.announce(EventKind::Halted(halt.witness.clone()), None, effects);
        }
    }

    /// Gives up the lost changes, and recovers as from a backup that was made at the fork.
    pub(crate) fn leave_halt(&mut self, wait: Span, effects: &mut Effects) -> Result<(), Violation> {
        let Some(halt) = &self.halt else {
            return Ok(Refusal::conflict("the cluster is not halted")?);
        };
        // The time of the fork is not known, but an epoch that gave a token before it began earlier.
        let earlier = self.epochs.iter().rfind(|epoch| epoch.before.token < halt.at_fork.token);
        let lost_since_unix_ms = earlier.map_or(0, |epoch| epoch.began_unix_ms);
        self.begin_recovery(self.unix_ms(), wait, effects)?;
        effects.lost_since_unix_ms = Some(lost_since_unix_ms);
        Ok(())
    }

    /// Ends each grant after `last_token`, since somebody in the lost changes may hold the same token.
    pub(crate) fn revoke_grants_after(&mut self, last_token: u64, effects: &mut Effects) {
        let is_after = |lease: &&Arc<Lease>| lease.held().is_some_and(|grant| grant.token > last_token);
        let ending = Ending::lost("it was granted after the cluster had lost changes".to_string());
        for lease in self.all_holders().filter(is_after).cloned().collect::<Vec<_>>() {
            if lease.job.is_none() {
                self.end(lease, Outcome::Expired, effects);
                continue;
            }
            for node in lease.slices().iter().map(|slice| &slice.node) {
                if let Some(token) = lease.token_on(node) {
                    let part = Part { lease: lease.id, token, node: node.clone() };
                    self.finish(&part, &ending, effects).expect("the attempt is at work on the node");
                }
            }
        }
    }
}
