//! The pending jobs that a pass has yet to try, in order.
//!
//! A grant raises its user's load, which moves all the user's pending jobs back together. So each user has
//! an order of their own in each account, and only the first of each stands in the order between users.
//! A grant then moves one place, however many different requests its user has queued.

use std::collections::{BTreeMap, BTreeSet};

use super::order::{PlaceOfUser, QueuePosition};
use crate::model::AccountOwner;

#[derive(Default)]
pub struct Agenda {
    firsts: BTreeSet<QueuePosition>,
    all: BTreeMap<AccountOwner, BTreeMap<PlaceOfUser, QueuePosition>>,
}

impl Agenda {
    pub fn push(&mut self, place: QueuePosition) {
        let own = self.all.entry(place.account.clone()).or_default();
        own.values().next().map(|first| self.firsts.remove(first));
        own.insert(place.among_own(), place);
        self.firsts.extend(own.values().next().cloned());
    }

    /// The first by the loads that each had when it was added.
    pub fn pop(&mut self) -> Option<QueuePosition> {
        let first = self.firsts.pop_first()?;
        let own = self.all.get_mut(&first.account).expect("added with its account");
        own.pop_first();
        self.firsts.extend(own.values().next().cloned());
        Some(first)
    }

    pub fn iter(&self) -> impl Iterator<Item = &QueuePosition> {
        self.all.values().flat_map(BTreeMap::values)
    }
}
