//! The pending jobs that a pass has yet to try, in order.
//!
//! A grant raises its user's load, which moves all the user's pending jobs back together. So each user has
//! an order of their own in each account, and only the first of each stands in the order between users.
//! A grant then moves one place, however many different requests its user has queued.

use std::collections::{BTreeMap, BTreeSet};

use super::order::{PlaceOfUser, QueuePosition};
use super::ranked::RankedGroup;
use crate::model::AccountOwner;

pub enum Item {
    Job(QueuePosition),
    /// It has several lines.
    Group(RankedGroup),
}

impl Item {
    fn place(&self) -> &QueuePosition {
        match self {
            Item::Job(place) | Item::Group(RankedGroup { place, .. }) => place,
        }
    }
}

/// A job, the short jobs of its group and the group's other jobs can all have the same place.
type Key = (PlaceOfUser, Option<bool>);

#[derive(Default)]
pub struct Agenda {
    firsts: BTreeSet<QueuePosition>,
    all: BTreeMap<AccountOwner, BTreeMap<Key, Item>>,
}

impl Agenda {
    pub fn push(&mut self, place: QueuePosition) {
        self.insert((place.among_own(), None), Item::Job(place));
    }

    pub fn push_group(&mut self, ranked: RankedGroup) {
        match ranked.group.halves {
            Some(_) => self.insert((ranked.place.among_own(), Some(ranked.is_short())), Item::Group(ranked)),
            None => self.push(ranked.place),
        }
    }

    fn insert(&mut self, key: Key, item: Item) {
        let own = self.all.entry(item.place().account.clone()).or_default();
        if own.first_key_value().is_none_or(|(first, _)| key <= *first) {
            own.values().next().map(|first| self.firsts.remove(first.place()));
            self.firsts.insert(item.place().clone());
        }
        own.insert(key, item);
    }

    /// The first by the loads that each had when it was added.
    pub fn pop(&mut self) -> Option<Item> {
        let first = self.firsts.pop_first()?;
        let own = self.all.get_mut(&first.account).expect("added with its account");
        let (_, item) = own.pop_first()?;
        self.firsts.extend(own.values().next().map(|next| next.place().clone()));
        Some(item)
    }

    pub fn iter(&self) -> impl Iterator<Item = &QueuePosition> {
        self.all.values().flat_map(BTreeMap::values).map(Item::place)
    }
}
