//! Chooses among the places where a request fits.

use std::collections::{BTreeMap, BTreeSet};

use super::room_index::{Entries, RoomIndex};
use crate::ledger::{Ledger, NodeState};
use crate::model::{Name, Room, Shape, Slice};

/// The room that is free now, brought up to date only when it is needed.
#[derive(Debug, Default)]
pub struct Free {
    index: RoomIndex,
    entries: BTreeMap<Name, (Entries, BTreeMap<Name, Name>)>,
    domains: BTreeMap<Name, BTreeMap<Name, BTreeSet<Name>>>,
    stale: BTreeSet<Name>,
}

impl Free {
    pub fn touch(&mut self, node: &Name) {
        self.stale.insert(node.clone());
    }

    pub fn refresh(&mut self, ledger: &Ledger) {
        while let Some(name) = self.stale.pop_first() {
            if let Some((old, labels)) = self.entries.remove(&name) {
                self.index.remove(&old);
                for (key, value) in &labels {
                    let values = self.domains.entry(key.clone()).or_default();
                    values.entry(value.clone()).or_default().remove(&name);
                    values.retain(|_, nodes| !nodes.is_empty());
                }
                self.domains.retain(|_, values| !values.is_empty());
            }
            let Some(state) = ledger.node(&name) else { continue };
            let entries = Entries::new(&state.node, &ledger.free(state, None));
            self.index.insert(&entries);
            for (key, value) in &state.node.labels {
                self.domains
                    .entry(key.clone())
                    .or_default()
                    .entry(value.clone())
                    .or_default()
                    .insert(name.clone());
            }
            self.entries.insert(name, (entries, state.node.labels.clone()));
        }
    }

    /// How many index entries the searches have looked at so far.
    pub fn probes(&self) -> u64 {
        self.index().probes()
    }

    /// Compares what a recount must give, and not what was learned.
    pub fn same_as(&self, other: &Free) -> bool {
        (&self.index, &self.entries, &self.domains) == (&other.index, &other.entries, &other.domains)
    }

    /// Notes a request that has arrived.
    pub fn observe(&mut self, _shape: &Shape) {}

    pub fn index(&self) -> &RoomIndex {
        &self.index
    }

    /// Each value of a label, and its nodes.
    pub fn domains(&self, key: &str) -> impl Iterator<Item = (&Name, &BTreeSet<Name>)> {
        self.domains.get(key).into_iter().flatten()
    }

    /// Slices for `shape`, whenever there are any.
    ///
    /// `room_on` gives the room that the request may use on a node, which is no more than is free,
    /// except on the nodes in `first`. Those are preferred. `levels` are the labels of the
    /// topology, from the smallest domain up.
    pub fn choose(
        &self,
        ledger: &Ledger,
        shape: &Shape,
        _levels: &[Name],
        first: &[&Name],
        mut room_on: impl FnMut(&NodeState) -> Option<Room>,
    ) -> Option<Vec<Slice>> {
        let wanted = shape.nodes as usize;
        let mut fit = |name: &Name| {
            let state = ledger.node(name)?;
            room_on(state)?.fit(&state.node, shape)
        };
        if let Some(key) = &shape.within {
            return self.domains(key).find_map(|(_, nodes)| {
                let slices: Vec<_> = nodes.iter().filter_map(&mut fit).take(wanted).collect();
                (slices.len() == wanted).then_some(slices)
            });
        }
        let mut slices: Vec<_> = first.iter().filter_map(|name| fit(name)).take(wanted).collect();
        if let missing @ 1.. = wanted - slices.len() {
            slices.extend(
                self.index.search(
                    shape,
                    missing,
                    |name| if first.contains(&name) { None } else { fit(name) },
                ),
            );
        }
        (slices.len() == wanted).then_some(slices)
    }
}
