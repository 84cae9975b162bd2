//! When a leader gives up on a silent node.
//!
//! All agents must connect to a new leader, and those of a large fleet spread that over some time. Their silence is
//! then no sign of a fault. To give up on a node later is always safe, since its shims keep their own deadlines.

use crate::ledger::Ledger;
use crate::model::{NodeName, Span, Time};

/// A new leader allows a second for each so many nodes.
const NODES_PER_SECOND: usize = 250;

/// The start of an epoch, in which no node is given up. The default is empty.
#[derive(Clone, Copy, Default)]
pub struct ReturnWindow {
    start: Time,
    length: Span,
}

impl ReturnWindow {
    pub(super) fn opening(ledger: &Ledger) -> ReturnWindow {
        let length = Span::secs((ledger.node_count() / NODES_PER_SECOND) as u64);
        ReturnWindow { start: ledger.now(), length }
    }

    /// No silence is put off by more than the window's length, however many leaders come and go.
    pub(super) fn next_silence(self, ledger: &Ledger) -> Option<(Time, &NodeName)> {
        let (due, node) = ledger.next_silence()?;
        Some(((*due).max(self.start.min(*due) + self.length), node))
    }
}
