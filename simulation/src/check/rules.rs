//! A policy as the checkers read it. GPUs are in millionths, and wall times in milliseconds.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Terms;

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Rules {
    pub queues: BTreeMap<String, Queue>,
    pub classes: BTreeMap<String, Class>,
    /// When it is open, and a queue as it is meanwhile.
    pub window: Option<(Range<u64>, String, Queue)>,
    pub reservation: Option<Reservation>,
    pub min_run: u64,
    pub max_preemptions: Option<u32>,
    pub defragments: bool,
    /// Waiting raises a lease's rank within the length of a run.
    pub ages: bool,
    /// Fair share and `favor_short` are off, so among equals the older goes first.
    pub is_by_age: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Queue {
    pub parent: Option<String>,
    /// A user is listed by one queue at most.
    pub members: Vec<String>,
    pub guarantee: u64,
    pub limit: Option<u64>,
    pub priority: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub struct Class {
    pub priority: i64,
    pub is_pinned: bool,
    pub reserve: u64,
    pub lends: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Reservation {
    pub during: Range<u64>,
    pub node: usize,
    pub users: Vec<String>,
}

impl Rules {
    /// As they stand at `wall`: with the window applied or gone, and without a reservation that is over.
    pub fn at(&self, wall: u64) -> Rules {
        let mut rules = self.clone();
        let open = rules.window.take().filter(|(open, ..)| open.contains(&wall));
        rules.queues.extend(open.map(|(_, name, queue)| (name, queue)));
        rules.reservation.take_if(|it| it.during.end <= wall);
        rules
    }

    /// Whether nothing but priority, fair share and age orders the waiters.
    pub fn is_plain(&self) -> bool {
        *self == Rules { is_by_age: self.is_by_age, ..Rules::default() }
    }

    /// The queue that a lease counts in, and those above it. The default queue has no settings.
    pub fn path<'a>(&'a self, terms: &Terms) -> impl Iterator<Item = (&'a String, &'a Queue)> + use<'a> {
        let named = |name: &Option<String>| self.queues.get_key_value(name.as_ref()?);
        let home = || self.queues.iter().find(|(_, queue)| queue.members.contains(&terms.user));
        let own = named(&terms.queue).or_else(home).filter(|_| terms.queue.as_deref() != Some("default"));
        std::iter::successors(own, move |(_, queue)| named(&queue.parent))
    }

    pub fn is_in(&self, terms: &Terms, queue: &str) -> bool {
        self.path(terms).any(|(name, _)| name == queue)
    }

    /// The queues that `ours` is in and `theirs` is not.
    pub fn apart(&self, ours: &Terms, theirs: &Terms) -> Vec<(&String, &Queue)> {
        self.path(ours).filter(|(name, _)| !self.is_in(theirs, name)).collect()
    }

    pub fn class(&self, terms: &Terms) -> Class {
        terms.class.as_ref().and_then(|name| self.classes.get(name)).copied().unwrap_or_default()
    }

    pub fn strength(&self, terms: &Terms) -> i64 {
        let of_queues: i64 = self.path(terms).map(|(_, queue)| queue.priority).sum();
        let asked = if terms.has_priority_right { terms.priority } else { 0 };
        i64::from(asked) + self.class(terms).priority + of_queues
    }

    /// When the node is set aside for others, if that is not over.
    pub fn closed_to(&self, terms: &Terms, node: usize) -> Option<&Range<u64>> {
        let barring =
            self.reservation.as_ref().filter(|it| it.node == node && !it.users.contains(&terms.user));
        barring.map(|it| &it.during)
    }
}
