//! Keeps lines that differ only in their amounts together, so that a pass can rank and rule out many at once.
//!
//! A **family** is one user's lines that are equal but for their CPUs, memory, GPU memory and time limit, and that
//! the same past jobs resemble. Within a family, a job fits wherever a larger and longer one does, and is predicted
//! to run for no longer than one with a later limit. So the least of each amount speaks for a whole [`Group`].

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::group::Group;
use super::pending::Kind;
use crate::ledger::Ledger;
use crate::model::{JobTraits, Lease, LeaseId, PastRuns, Span, Time, UserName};

/// One of the [`JobTraits`] in which the jobs of a family may differ, as long as no past job has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Trait {
    Name(u32),
    Command(u32),
    Program(u32),
    TimeLimit(Option<Span>),
}

fn split(traits: &JobTraits) -> [Trait; 4] {
    [
        Trait::Name(traits.name),
        Trait::Command(traits.command),
        Trait::Program(traits.program),
        Trait::TimeLimit(traits.time_limit),
    ]
}

/// None for a lease that a client holds, since nothing is predicted of it.
fn traits_of(lease: &Lease) -> Option<[Trait; 4]> {
    lease.job.as_ref().map(|job| split(&JobTraits::of(&lease.request, Some(&job.spec))))
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Family {
    /// Set for a job that is a family by itself.
    only: Option<LeaseId>,
    /// Those of its traits that a past job has, or had.
    known: [Option<Trait>; 4],
    kind: Kind,
}

/// Whether more than its request decides where the job may run, or what is predicted of it.
fn is_special(lease: &Lease) -> bool {
    lease.ran.is_some()
        || lease.job.as_ref().is_some_and(|job| {
            job.avoid.is_some() || job.restarts.is_some() || job.was_interrupted() || job.throttle().is_some()
        })
}

/// The first job of a line.
#[derive(Debug)]
struct Member {
    family: Arc<Family>,
    alone: Arc<Group>,
}

/// The families of one user.
#[derive(Debug, Default)]
struct OfUser {
    groups: BTreeMap<Arc<Family>, Arc<Group>>,
    members: BTreeMap<LeaseId, Member>,
    /// The past jobs by which the families were last sorted.
    past: Option<Arc<PastRuns>>,
    /// The traits of members that none of those jobs has.
    unknown: BTreeSet<(Trait, LeaseId)>,
}

impl OfUser {
    fn insert(&mut self, alone: Arc<Group>) {
        let (lease, mut known) = (&alone.oldest, [None; 4]);
        let runs = self.past.as_ref().map_or(&[][..], |past| past.runs());
        for (at, own) in traits_of(lease).into_iter().flatten().enumerate() {
            if runs.iter().any(|run| split(&run.traits)[at] == own) {
                known[at] = Some(own);
            } else {
                self.unknown.insert((own, lease.id));
            }
        }
        let family =
            Family { only: is_special(lease).then_some(lease.id), known, kind: Kind::without_amounts(lease) };
        let family = match self.groups.entry(Arc::new(family)) {
            Entry::Vacant(entry) => entry.insert_entry(alone.clone()).key().clone(),
            Entry::Occupied(mut entry) => {
                entry.insert(entry.get().with(&alone));
                entry.key().clone()
            }
        };
        self.members.insert(alone.oldest.id, Member { family, alone });
    }

    fn remove(&mut self, id: LeaseId) -> Option<Arc<Group>> {
        let Member { family, alone } = self.members.remove(&id)?;
        for (own, known) in traits_of(&alone.oldest).into_iter().flatten().zip(family.known) {
            if known.is_none() {
                self.unknown.remove(&(own, id));
            }
        }
        if let Entry::Occupied(mut entry) = self.groups.entry(family) {
            match entry.get().without(&alone) {
                Some(rest) => entry.insert(rest),
                None => entry.remove(),
            };
        }
        Some(alone)
    }

    /// Moves the members that a new past job resembles to other families, and returns how many those were.
    fn learn(&mut self, past: Option<&Arc<PastRuns>>) -> usize {
        if self.past.as_ref().map(Arc::as_ptr) == past.map(Arc::as_ptr) {
            return 0;
        }
        let earlier = std::mem::replace(&mut self.past, past.cloned());
        let mut earlier = earlier.iter().flat_map(|past| past.runs()).peekable();
        let mut moved = BTreeSet::new();
        for run in past.iter().flat_map(|past| past.runs()) {
            // Both lists have the shortest first.
            while earlier.next_if(|old| old.time < run.time).is_some() {}
            if earlier.next_if(|old| (old.time, old.traits) == (run.time, run.traits)).is_none() {
                for new in split(&run.traits) {
                    moved.extend(self.unknown.range((new, 0)..=(new, LeaseId::MAX)).map(|&(_, id)| id));
                }
            }
        }
        for &id in &moved {
            let alone = self.remove(id).expect("only members have unknown traits");
            self.insert(alone);
        }
        moved.len()
    }
}

#[derive(Debug, Default)]
pub struct Families(BTreeMap<UserName, OfUser>);

impl Families {
    /// `head` has become the first of its line, and does not age from before `ages_from`.
    pub fn insert(&mut self, head: &Arc<Lease>, ages_from: Time) {
        self.0.entry(head.user.clone()).or_default().insert(Group::of(head, ages_from));
    }

    pub fn remove(&mut self, head: &Lease) {
        self.0.get_mut(&head.user).and_then(|of_user| of_user.remove(head.id));
    }

    /// The user has no pending job left.
    pub fn forget(&mut self, user: &UserName) {
        self.0.remove(user);
    }

    /// Sorts one user's lines by the jobs that have ended since the last call.
    pub fn learn_of(&mut self, ledger: &Ledger, user: &UserName) {
        self.0.entry(user.clone()).or_default().learn(ledger.past_runs(user));
    }

    /// The same for all users. Returns how many lines have moved.
    pub fn learn(&mut self, ledger: &Ledger) -> usize {
        self.0.iter_mut().map(|(user, of_user)| of_user.learn(ledger.past_runs(user))).sum()
    }

    /// Each family as a whole.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Group>> {
        self.0.values().flat_map(|of_user| of_user.groups.values())
    }
}
