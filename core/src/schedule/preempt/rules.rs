//! The one table of preemption rights and shields.
//!
//! A pending job may preempt a lease if it has one of the [`RIGHTS`] against that lease, no guard against
//! [`cycles`] cancels that right, and none of the [`SHIELDS`] protects the lease. [`Preemptor::judge`] returns
//! which applied, and `why` prints that. To add a right, give it a variant of [`Right`] and a row in [`RIGHTS`].

use std::cell::Cell;

use super::{cycles, defragment};
use crate::model::{AccountOwner, EffectivePriority, Lease, Right, Span, Time};
use crate::schedule::place::pack::Free;
use crate::schedule::quota::caps;
use crate::schedule::quota::guarantee::{self, Owed};
use crate::schedule::{Candidate, spares};

/// Why a lease cannot be preempted, though the preemptor has a right against it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shield {
    Class,
    MaxPreemptions,
    Reserve,
    Guarantee,
    /// Ageing let the lease start before the preemptor.
    AgedPast,
    Cycle,
    /// The lease has run for `min_run` at this time.
    MinRun(Time),
}

impl Shield {
    pub fn until(self) -> Time {
        if let Shield::MinRun(until) = self { until } else { Time::NEVER }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ruling {
    Allowed(Right),
    Shielded(Right, Shield),
    NoRight,
}

/// Whether something is true of a preemptor and a lease that holds or has claimed resources.
type Rule = fn(&Preemptor<'_>, &Lease) -> bool;

/// The first right that holds is the one that the victim is told of.
const RIGHTS: [(Right, Rule); 7] = [
    (Right::Spare, borrows_spare),
    (Right::Reserve, borrows_reserve),
    (Right::Defragment, can_move),
    (Right::Priority, has_lower_priority),
    (Right::Idle, is_idle),
    (Right::Loan, borrows_backfill_reservation),
    (Right::Guarantee, borrows_guarantee),
];

/// `min_run` comes after these, since it alone ends by itself.
const SHIELDS: [(Shield, Rule); 5] = [
    (Shield::Class, |preemptor, other| !preemptor.candidate.ledger.rules().is_preemptible(&other.request)),
    (Shield::MaxPreemptions, has_reached_max_preemptions),
    (Shield::Reserve, |preemptor, other| preemptor.cuts_into_a_reserve([other].into_iter())),
    (Shield::Guarantee, |preemptor, other| preemptor.cuts_into_a_guarantee([other].into_iter())),
    (Shield::Cycle, |preemptor, other| {
        preemptor.is_wary.get()
            && cycles::would_expose(preemptor.candidate, &preemptor.candidate.gpus(), &[other])
    }),
];

fn borrows_reserve(Preemptor { candidate, ground, .. }: &Preemptor<'_>, other: &Lease) -> bool {
    let own_class =
        || candidate.request.class.as_ref().zip(candidate.ledger.rules().class_of(candidate.request));
    matches!(ground, Ground::Reserve { .. })
        && own_class().is_some_and(|(name, class)| {
            other.request.class.as_ref() != Some(name) && !candidate.ledger.withholds(other, name, class)
        })
}

fn borrows_spare(Preemptor { candidate, ground, .. }: &Preemptor<'_>, other: &Lease) -> bool {
    let (ledger, gang) = (candidate.ledger, candidate.lease.filter(|_| candidate.is_replacing));
    let Some(gang) = gang.filter(|_| matches!(ground, Ground::Usual)) else { return false };
    let mut on_its_nodes = other.slices().iter().filter_map(|slice| ledger.spare_on(&slice.node));
    on_its_nodes.any(|(owner, spare)| {
        spares::serves(ledger, owner, gang) && spares::has_borrowed(ledger, other, spare)
    })
}

fn can_move(preemptor: &Preemptor<'_>, other: &Lease) -> bool {
    let Ground::Defragment(free) = preemptor.ground else { return false };
    preemptor.priority_of(other) <= preemptor.candidate.effective_priority
        && defragment::can_move(free, preemptor.candidate, other)
}

fn has_lower_priority(preemptor: &Preemptor<'_>, other: &Lease) -> bool {
    matches!(preemptor.ground, Ground::Usual)
        && preemptor.priority_of(other) < preemptor.candidate.effective_priority
}

/// A preemptor of lower priority would only lose the GPUs again, as soon as the idle job was requeued.
fn is_idle(preemptor: &Preemptor<'_>, other: &Lease) -> bool {
    matches!(preemptor.ground, Ground::Usual)
        && other.is_idle()
        && preemptor.priority_of(other) <= preemptor.candidate.effective_priority
}

fn borrows_backfill_reservation(preemptor: &Preemptor<'_>, other: &Lease) -> bool {
    let origin = other.held().and_then(|grant| grant.origin.as_deref());
    matches!(preemptor.ground, Ground::Usual)
        && origin.zip(preemptor.candidate.id()).is_some_and(|(origin, id)| origin.lenders.contains(&id))
}

fn borrows_guarantee(preemptor: &Preemptor<'_>, other: &Lease) -> bool {
    matches!(preemptor.ground, Ground::Usual)
        && guarantee::reclaims(preemptor.candidate, preemptor.owed, other)
}

/// A claim can always be displaced, since its job has not started. The nodes that a job keeps count as held.
fn has_reached_max_preemptions(preemptor: &Preemptor<'_>, other: &Lease) -> bool {
    !preemptor.candidate.ledger.can_yield(
        &other.request,
        other.job.as_deref().filter(|_| other.held().is_some() || other.kept().is_some()),
    )
}

/// The ground on which room is sought.
#[derive(Clone, Copy)]
pub enum Ground<'a> {
    /// Priority, a guarantee or a loan.
    Usual,
    /// Its class's reserve. Only if nothing else will do, also from queues within their guarantee.
    Reserve { spares_guarantees: bool },
    /// Jobs that have room to move to.
    Defragment(&'a Free),
}

#[derive(Clone)]
pub struct Preemptor<'a> {
    pub candidate: &'a Candidate<'a>,
    pub ground: Ground<'a>,
    pub owed: Owed,
    /// Lowered to when a minimum run time that stood in the way ends.
    pub alarm: &'a Cell<Time>,
    /// Set when a plan has failed for [`cycles::would_expose`]. It then leaves such victims alone.
    pub is_wary: Cell<bool>,
}

impl<'a> Preemptor<'a> {
    pub fn new(candidate: &'a Candidate<'a>, ground: Ground<'a>, alarm: &'a Cell<Time>) -> Preemptor<'a> {
        Preemptor { candidate, ground, owed: guarantee::owed_on(candidate), alarm, is_wary: false.into() }
    }

    /// Loans aside, it can take only from those who are weaker than this.
    pub fn reach(&self) -> EffectivePriority {
        match self.ground {
            Ground::Usual if self.owed == 0 => self.candidate.effective_priority,
            Ground::Defragment(_) => self.candidate.effective_priority + 1,
            Ground::Usual | Ground::Reserve { .. } => EffectivePriority::MAX,
        }
    }

    fn priority_of(&self, other: &Lease) -> EffectivePriority {
        self.candidate.ledger.rules().effective_priority_of(other)
    }

    /// Whether the preemptor may take what `other` holds or has claimed now, and by which right or shield.
    pub fn judge(&self, other: &Lease) -> Ruling {
        let mut guarded = None;
        for (right, _) in RIGHTS.into_iter().filter(|(_, holds)| holds(self, other)) {
            let guard = match cycles::guard(self.candidate, other, right) {
                Some(cycles::Guard::AgedPast) => Shield::AgedPast,
                Some(cycles::Guard::ReclaimedOften | cycles::Guard::WasIdleItself) => Shield::Cycle,
                None => {
                    return self
                        .shield(other, right)
                        .map_or(Ruling::Allowed(right), |shield| Ruling::Shielded(right, shield));
                }
            };
            guarded.get_or_insert(Ruling::Shielded(right, guard));
        }
        guarded.unwrap_or(Ruling::NoRight)
    }

    fn shield(&self, other: &Lease, right: Right) -> Option<Shield> {
        let lasting = SHIELDS.into_iter().find_map(|(shield, holds)| holds(self, other).then_some(shield));
        let until = self.min_run_ends(other, right);
        lasting.or((until > self.candidate.ledger.now()).then_some(Shield::MinRun(until)))
    }

    fn min_run_ends(&self, other: &Lease, right: Right) -> Time {
        let grant = other.held().filter(|_| !matches!(right, Right::Reserve | Right::Spare));
        // Otherwise a gang that restarts in place often enough could never be preempted.
        let earlier = other.job.as_ref().and_then(|job| job.restarts.as_ref()).map_or(0, |it| it.held.0);
        let left = Span(self.candidate.ledger.policy().sharing.min_run.0.saturating_sub(earlier));
        grant.map_or(Time(0), |grant| grant.at + left)
    }

    /// From when the preemptor may take what `other` has, if ever. The time may be in the past.
    pub fn may_take_from(&self, other: &Lease) -> Option<Time> {
        match self.judge(other) {
            Ruling::Allowed(right) | Ruling::Shielded(right, Shield::MinRun(_)) => {
                Some(self.min_run_ends(other, right))
            }
            Ruling::Shielded(..) | Ruling::NoRight => None,
        }
    }

    /// The right by which the preemptor may take what `other` has now. Sets the alarm for the end of a shield.
    pub fn right(&self, other: &Lease) -> Option<Right> {
        match self.judge(other) {
            Ruling::Allowed(right) => return Some(right),
            Ruling::Shielded(_, shield) => self.alarm.set(self.alarm.get().min(shield.until())),
            Ruling::NoRight => {}
        }
        None
    }

    /// Whether some job of the group that the preemptor stands for may have a [`Preemptor::right`] against `other`.
    /// The jobs differ in when they came, and in whether they have lent a backfill reservation that has since ended.
    pub fn group_may_take(&self, other: &Lease) -> bool {
        let ledger = self.candidate.ledger;
        let origin = other.held().and_then(|grant| grant.origin.as_deref());
        let mut lenders = origin.iter().flat_map(|origin| &origin.lenders).filter_map(|&id| ledger.lease(id));
        match self.judge(other) {
            Ruling::Allowed(_) | Ruling::Shielded(_, Shield::AgedPast) => true,
            Ruling::Shielded(..) => self.right(other).is_some(),
            Ruling::NoRight => lenders.any(|lender| lender.wants_resources() && lender.any_claim().is_none()),
        }
    }

    /// Whether guarantees and reserves let the preemptor take all of `others` together.
    pub fn may_take<'o>(&self, others: impl Iterator<Item = &'o Lease> + Clone) -> bool {
        !self.cuts_into_a_reserve(others.clone()) && !self.cuts_into_a_guarantee(others)
    }

    fn cuts_into_a_guarantee<'o>(&self, others: impl Iterator<Item = &'o Lease>) -> bool {
        !matches!(self.ground, Ground::Reserve { spares_guarantees: false })
            && !guarantee::may_take(self.candidate, others)
    }

    /// A class keeps what is within its reserve, from all but its own.
    fn cuts_into_a_reserve<'o>(&self, others: impl Iterator<Item = &'o Lease> + Clone) -> bool {
        let ledger = self.candidate.ledger;
        let mut reserves =
            ledger.rules().reserves().filter(|it| self.candidate.request.class.as_ref() != Some(it.0));
        reserves.any(|(name, class)| {
            let of_class = others.clone().filter(|other| other.request.class.as_ref() == Some(name));
            let lost: Vec<_> = of_class.map(|other| ledger.gpus_in(other.slices())).collect();
            guarantee::shields(ledger, &AccountOwner::Class(name.clone()), &class.reserve, &lost)
        })
    }
}

/// The grounds that `candidate` has, in the order in which they are tried.
pub fn grounds<'a>(candidate: &Candidate<'_>, free: &'a Free) -> impl Iterator<Item = Ground<'a>> + use<'a> {
    let reserve = caps::is_within_reserve(candidate, &candidate.gpus());
    let grounds = [
        (reserve, Ground::Reserve { spares_guarantees: true }),
        (reserve && candidate.ledger.rules().has_guarantees, Ground::Reserve { spares_guarantees: false }),
        (true, Ground::Usual),
        (
            candidate.ledger.policy().sharing.defragment && candidate.shape.gpus.devices() > 0,
            Ground::Defragment(free),
        ),
    ];
    grounds.into_iter().filter_map(|(has, ground)| has.then_some(ground))
}
