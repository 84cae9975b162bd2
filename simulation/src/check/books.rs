//! Who waits, claims and holds, under which rules: what `progress` and the policy's checkers go by.

use std::collections::{BTreeMap, BTreeSet};

use super::{Fact, Mark, Part, Resource, Rules, Terms, Unit};

#[derive(Default)]
pub struct Books {
    pub fleet: Vec<Part>,
    pub live: BTreeMap<u64, Entry>,
    /// As they stand at `wall`.
    pub rules: Rules,
    pub wall: u64,
    pub marks: BTreeSet<(Unit, Mark)>,
    policy: Rules,
}

pub struct Entry {
    pub terms: Terms,
    pub phase: Phase,
    /// What it gathers, claims or holds.
    pub parts: Vec<Part>,
    pub preemptions: u32,
    /// Its last grant was under a policy with ageing, which may shield it under a later one too.
    pub may_have_aged: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Waiting,
    Gathering,
    /// A claim is met even if the rules have changed since it was made.
    Claiming {
        is_dated: bool,
    },
    Running {
        since: u64,
        /// Those who were gathering room on its nodes when it was granted.
        passed: Vec<u64>,
    },
    Leaving,
    /// Under notice for a restart in place, and then between the two attempts.
    Restarting,
    Keeping,
}

impl Entry {
    /// What it holds, keeps or asks for.
    pub fn gpus(&self) -> u64 {
        let kept = self.parts.iter().filter(|part| matches!(part.0, Resource::Gpu { .. }));
        if self.phase == Phase::Keeping { kept.map(|part| part.1).sum() } else { self.all_gpus() }
    }

    /// What it lacks, as it claims.
    pub fn lacking_gpus(&self) -> u64 {
        self.all_gpus() - if self.phase == Phase::Keeping { self.gpus() } else { 0 }
    }

    pub fn all_gpus(&self) -> u64 {
        let need = self.terms.need;
        (need.nodes * need.gpus) as u64 * need.of_each_gpu
    }

    pub fn is_held(&self) -> bool {
        matches!(self.phase, Phase::Running { .. } | Phase::Leaving | Phase::Restarting)
    }

    pub fn is_staying(&self) -> bool {
        matches!(
            self.phase,
            Phase::Running { .. } | Phase::Claiming { .. } | Phase::Restarting | Phase::Keeping
        )
    }
}

impl Books {
    /// Whether the waiter's user has put another of their waiters ahead of it, by a priority without the right.
    pub fn has_stepped_back(&self, waiter: &Entry) -> bool {
        let is_preferred = |other: &Entry| {
            !other.is_held()
                && other.terms.user == waiter.terms.user
                && other.terms.priority > waiter.terms.priority
        };
        !waiter.terms.has_priority_right && self.live.values().any(is_preferred)
    }

    pub(super) fn observe(&mut self, fact: &Fact) {
        match fact {
            Fact::Fleet(parts) => self.fleet.clone_from(parts),
            Fact::Policy(policy) => {
                self.policy = Rules::clone(policy);
                self.follow_calendar();
            }
            Fact::Wall(wall) => {
                self.wall = *wall;
                self.follow_calendar();
            }
            Fact::Submitted { lease, terms, .. } => {
                let entry = Entry {
                    terms: terms.clone(),
                    phase: Phase::Waiting,
                    parts: vec![],
                    preemptions: 0,
                    may_have_aged: false,
                };
                self.live.insert(*lease, entry);
            }
            Fact::Gathers { lease, parts } => self.set(lease, Phase::Gathering, parts),
            Fact::Claimed { lease, parts, .. } => self.set(lease, Phase::Claiming { is_dated: false }, parts),
            Fact::Keeps { lease, parts } => self.set(lease, Phase::Keeping, parts),
            Fact::Restarts { lease } => {
                _ = self.live.entry(*lease).and_modify(|it| it.phase = Phase::Restarting)
            }
            Fact::Waits { lease, was_preempted } => {
                self.set(lease, Phase::Waiting, &[]);
                self.live.entry(*lease).and_modify(|entry| entry.preemptions += u32::from(*was_preempted));
            }
            Fact::Granted { lease, parts, decided, .. } => {
                let is_near = |other: &Entry| other.parts.iter().any(|a| parts.iter().any(|b| a.0 == b.0));
                let passed = self.live.iter().filter(|(_, it)| it.phase == Phase::Gathering && is_near(it));
                let passed = passed.map(|(id, _)| *id).collect();
                // A restart in place does not begin the minimum run time anew.
                let since = if self.live[lease].phase == Phase::Keeping { 0 } else { *decided };
                self.set(lease, Phase::Running { since, passed }, parts);
                self.live.entry(*lease).and_modify(|entry| entry.may_have_aged = self.rules.ages);
            }
            Fact::Notice { lease, .. } => {
                _ = self.live.entry(*lease).and_modify(|it| it.phase = Phase::Leaving)
            }
            Fact::Ended { lease, .. } => _ = self.live.remove(lease),
            Fact::Updated { lease, terms } => {
                _ = self.live.entry(*lease).and_modify(|entry| entry.terms = terms.clone())
            }
            Fact::Resized { lease, need } => {
                _ = self.live.entry(*lease).and_modify(|it| it.terms.need = *need)
            }
            &Fact::Marked { unit, mark, is_set: true, .. } => _ = self.marks.insert((unit, mark)),
            &Fact::Marked { unit, mark, is_set: false, .. } => _ = self.marks.remove(&(unit, mark)),
            _ => {}
        }
    }

    fn set(&mut self, lease: &u64, phase: Phase, parts: &[Part]) {
        self.live.entry(*lease).and_modify(|entry| (entry.phase, entry.parts) = (phase, parts.into()));
    }

    fn follow_calendar(&mut self) {
        let rules = self.policy.at(self.wall);
        for entry in self.live.values_mut() {
            if let Phase::Claiming { is_dated } = &mut entry.phase {
                *is_dated |= rules != self.rules;
            }
        }
        self.rules = rules;
    }

    /// Whether the window is open, and is over at `wall`.
    pub fn closes_window(&self, wall: u64) -> bool {
        self.policy.window.as_ref().is_some_and(|(open, ..)| open.contains(&self.wall) && wall >= open.end)
    }

    /// Whether a mark on it, or on its node, keeps it out of service.
    pub fn is_out(&self, resource: Resource) -> bool {
        let units = [resource.unit(), Unit::Node(resource.node())];
        self.marks.iter().any(|(unit, mark)| *mark != Mark::Verdict && units.contains(unit))
    }

    pub fn gpus_of(&self, counts: impl Fn(&Entry) -> bool) -> u64 {
        self.live.values().filter(|entry| counts(entry)).map(Entry::gpus).sum()
    }

    /// What a queue runs or has claimed.
    pub fn staying_in(&self, queue: &str) -> u64 {
        self.gpus_of(|it| it.is_staying() && self.rules.is_in(&it.terms, queue))
    }

    /// Whether the reserve of its class holds it, beside the others of the class.
    pub fn is_within_reserve(&self, waiter: &Entry) -> bool {
        let used = self.gpus_of(|it| it.is_staying() && it.terms.class == waiter.terms.class);
        used + waiter.lacking_gpus() <= self.rules.class(&waiter.terms).reserve
    }

    pub fn is_capped(&self, entry: &Entry) -> bool {
        self.rules.max_preemptions.is_some_and(|most| entry.preemptions >= most)
    }

    pub fn can_yield(&self, entry: &Entry) -> bool {
        !self.rules.class(&entry.terms).is_pinned && !self.is_capped(entry)
    }

    /// Whether a limit, a guarantee or a reserve may keep `waiter` out while others have `used`.
    pub fn is_held_back(&self, waiter: &Entry, used: impl Fn(&Entry) -> bool) -> bool {
        let (rules, terms) = (&self.rules, &waiter.terms);
        let is_past_a_limit = rules.path(terms).any(|(name, queue)| {
            let theirs = self.gpus_of(|it| used(it) && rules.is_in(&it.terms, name));
            queue.limit.is_some_and(|limit| theirs + waiter.gpus() > limit)
        });
        // Work that would not give room back must leave enough for those who are owed some.
        let top =
            rules.queues.values().filter(|queue| queue.parent.is_none() && rules.class(terms).is_pinned);
        let guaranteed = top.map(|queue| queue.guarantee).sum::<u64>();
        let withheld = rules.classes.iter().filter(|(name, class)| {
            terms.class.as_ref() != Some(name) && !(class.lends && self.can_yield(waiter))
        });
        let owed = guaranteed.max(withheld.map(|(_, class)| class.reserve).sum());
        let gpus = self.fleet.iter().filter(|part| matches!(part.0, Resource::Gpu { .. }));
        is_past_a_limit || owed > 0 && self.gpus_of(used) + waiter.gpus() + owed > gpus.map(|it| it.1).sum()
    }
}
