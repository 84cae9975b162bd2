//! When a pending job will start, if every job runs for as long as predicted and nobody else comes.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use crate::ledger::Ledger;
use crate::model::{Lease, LeaseId, Ppm, Slice, Span, Time};
use crate::schedule::backfill::reservation;
use crate::schedule::preempt::rules::{Ground, Preemptor};
use crate::schedule::quota::caps::Ceiling;
use crate::schedule::{Basis, Candidate, Obstacle, Planner};

/// With more ahead of it than this, there is no estimate.
const MOST_AHEAD: usize = 20_000;

impl Planner {
    /// How many pending jobs that could take the same room are tried before `lease`, and the first `most` of them.
    pub(crate) fn ahead_of(&mut self, lease: &Arc<Lease>, most: usize) -> (usize, Vec<Arc<Lease>>) {
        let (own, ledger) = (self.place_of(lease), &self.ledger);
        let mut place_of = |lease: &Lease, since| {
            self.order.place_of(&self.pending_jobs, &Candidate::of(ledger, lease), since)
        };
        let is_rival = |other: &Lease| {
            let (ours, theirs) = (&lease.request.shape, &other.request.shape);
            let has_same_gpus = match (ours.gpus.devices(), theirs.gpus.devices()) {
                (0, _) | (_, 0) => ours.gpus == theirs.gpus,
                _ => ledger
                    .pool()
                    .iter()
                    .any(|(model, _)| ours.accepts_model(model) && theirs.accepts_model(model)),
            };
            has_same_gpus && ours.node.as_ref().zip(theirs.node.as_ref()).is_none_or(|(a, b)| a == b)
        };
        // Room that is claimed or gathered is not to be had, wherever its pending job stands.
        let claimants = self.pending_jobs.claimants().filter(|it| it.id != lease.id && is_rival(it));
        let mut first: Vec<_> = claimants.cloned().collect();
        let mut lines: Vec<_> = self
            .pending_jobs
            .lines()
            .filter(|((head, _), _)| is_rival(head))
            .map(|((head, since), all)| (place_of(head, since), all))
            .collect();
        lines.retain(|(place, _)| *place < own);
        lines.sort_by(|a, b| a.0.cmp(&b.0));
        let mut count = first.len();
        for (place, all) in lines {
            let ahead: Vec<_> =
                all.take_while(|it| place.is_ahead_with(it.id, &own)).take(MOST_AHEAD + 1).collect();
            count += ahead.len();
            first.extend(ahead.into_iter().take(most.saturating_sub(first.len())).cloned());
        }
        first.truncate(most);
        self.spent += count / 32 + self.pending_jobs.lines().count() / 4;
        (count, first)
    }

    /// How long until the pending job starts, as far as past jobs and time limits tell.
    pub fn estimate(&mut self, id: LeaseId) -> Option<Span> {
        self.estimate_by(Basis::History, id)
    }

    pub fn estimate_by(&mut self, basis: Basis, id: LeaseId) -> Option<Span> {
        let (lease, now) = (self.pending_job(id)?, self.ledger.now());
        let start = match lease.any_claim() {
            Some(_) if lease.missing_nodes() > 0 => return None,
            Some(claim) if claim.is_backfill_reservation => {
                reservation::start_on(&Candidate::of(&self.ledger, &lease), claim, basis)
            }
            Some(claim) => claim.due,
            None => self.start_of(&lease, basis)?,
        };
        (start != Time::NEVER).then(|| start - now)
    }

    fn start_of(&mut self, lease: &Arc<Lease>, basis: Basis) -> Option<Time> {
        let (count, mut ahead) = self.ahead_of(lease, MOST_AHEAD);
        (count <= MOST_AHEAD).then_some(())?;
        let obstacle = self.obstacle_of(lease, &lease.request).err();
        let (ledger, rules, shape) = (&self.ledger, self.ledger.rules(), &lease.request.shape);
        let candidate = Candidate { ignores_quotas: true, ..Candidate::of(ledger, lease) };
        if basis != Basis::Limits && candidate.prediction().is_learned {
            ahead.retain(|other| match self.backfills.iter().find(|backfill| backfill.id == other.id) {
                Some(backfill) => backfill.way_for(&candidate).is_none(),
                // A wider job without a reservation is passed.
                None => other.claim().is_some() || other.request.shape.least_gpus() <= shape.least_gpus(),
            });
        }
        let able: Vec<_> =
            ledger.nodes("").filter(|it| it.is_open() && candidate.could_use(&it.node)).collect();
        let soonest = reservation::plan_by(basis, &candidate, &able, &[])
            .map(|claim| reservation::start_on(&candidate, &claim, basis));

        let alarm = Cell::new(Time::NEVER);
        let preemptor = Preemptor::new(&candidate, Ground::Usual, &alarm);
        let gone_by = |other: &Lease| {
            let yields = preemptor.may_take_from(other).map(|from| from.max(ledger.now()) + other.grace);
            basis.end_of(ledger, other, ledger.now(), other.ends_by()).min(yields.unwrap_or(Time::NEVER))
        };
        let by_count = match obstacle {
            Some(Obstacle::Budget { budget, .. }) => {
                let turns =
                    self.calendar.end_of(&ledger.policy().sharing, budget.period, ledger.unix_ms())?;
                ledger.now() + Span::millis(turns - ledger.unix_ms())
            }
            Some(Obstacle::Limit { queue, .. } | Obstacle::Behind { ceiling: Ceiling::Limit(queue), .. }) => {
                let is_in = |other: &Lease| rules.queue_node_of(other).path.contains(&queue);
                ahead.retain(|other| is_in(other));
                let held = ledger
                    .all_holders()
                    .filter(|it| is_in(it))
                    .map(|it| (gone_by(it), Slice::total_gpus(it.slices())));
                in_turn(ledger, basis, rules.queue(&queue)?.queue.limit.amount(None), held, &ahead, lease)?
            }
            Some(Obstacle::Reserved(name)) if soonest.is_none() => {
                let end = ledger.policy().sharing.reservations.get(&name)?.end_unix_ms;
                return Some(ledger.now() + Span::millis(end.saturating_sub(ledger.unix_ms())));
            }
            Some(obstacle) if !obstacle.is_about_resources() => return None,
            _ if shape.gpus.devices() == 0 => ledger.now(),
            _ => {
                let gpus = able.iter().flat_map(|it| &it.node.gpus).filter(|gpu| gpu.is_in_service()).count();
                let held = able.iter().flat_map(|state| {
                    ledger
                        .holders(state)
                        .map(|it| (gone_by(it), Slice::total_gpus(it.slice_on(&state.node.name))))
                });
                in_turn(ledger, basis, Ppm::of_gpus(gpus as u64), held, &ahead, lease)?
            }
        };
        Some(by_count.max(soonest?))
    }
}

/// When `last` gets its GPUs out of `pool`, if each of `ahead` gets theirs first.
fn in_turn(
    ledger: &Ledger,
    basis: Basis,
    pool: Ppm,
    held: impl Iterator<Item = (Time, Ppm)>,
    ahead: &[Arc<Lease>],
    last: &Arc<Lease>,
) -> Option<Time> {
    let mut ends: BinaryHeap<_> = held.map(Reverse).collect();
    let mut free = pool.0 as i64 - ends.iter().map(|Reverse((_, gpus))| gpus.0 as i64).sum::<i64>();
    let mut time = ledger.now();
    for lease in ahead.iter().filter(|it| it.request.shape.least_gpus() <= pool).chain([last]) {
        let gpus = lease.request.shape.least_gpus();
        while free < gpus.0 as i64 {
            let Reverse((end, freed)) = ends.pop()?;
            (time, free) = (time.max(end), free + freed.0 as i64);
        }
        free -= gpus.0 as i64;
        let by_limit = lease.request.time_limit.map_or(Time::NEVER, |limit| time + limit + lease.grace);
        ends.push(Reverse((basis.end_of(ledger, lease, time, by_limit), gpus)));
    }
    Some(time)
}
