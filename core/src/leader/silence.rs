//! When a leader gives up on a silent node.
//!
//! All agents must connect to a new leader, and those of a large fleet spread that over some time. Their silence is
//! then no sign of a fault. To give up on a node later is always safe, since its shims keep their own deadlines.

use crate::ledger::Ledger;
use crate::model::{Command, NodeName, Span, Time};
use crate::schedule::Planner;

/// A new leader allows a second for each so many nodes.
const NODES_PER_SECOND: usize = 250;

/// How long a new leader gives the agents of so many nodes to connect to it.
pub fn time_to_return(nodes: usize) -> Span {
    Span::secs((nodes / NODES_PER_SECOND) as u64)
}

/// The start of an epoch, in which no node is given up.
#[derive(Clone, Copy)]
pub(super) struct ReturnWindow {
    start: Time,
    length: Span,
}

impl ReturnWindow {
    pub(super) fn opening(ledger: &Ledger) -> ReturnWindow {
        ReturnWindow { start: ledger.now(), length: time_to_return(ledger.node_count()) }
    }

    /// No silence is put off by more than the window's length, however many leaders come and go.
    pub(super) fn next_silence(self, ledger: &Ledger) -> Option<(Time, &NodeName)> {
        let (due, node) = ledger.next_silence()?;
        Some(((*due).max(self.start.min(*due) + self.length), node))
    }

    /// Acts on the earliest silence, and says whether one had lasted too long.
    pub(super) fn give_up_silent_node(self, planner: &mut Planner) -> bool {
        let ledger = planner.ledger();
        let silent = self.next_silence(ledger).filter(|(due, _)| *due <= ledger.now());
        silent.map(|(_, node)| node.clone()).is_some_and(|node| planner.decide(Command::Silence(node)))
    }
}
