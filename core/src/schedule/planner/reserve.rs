//! Decides who gathers room, and keeps their targets up to date.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use super::pass::Stage;
use crate::ledger::NodeState;
use crate::model::{Claim, Command, Lease, LeaseId, Slice, Span, Time};
use crate::schedule::backfill::reservation::{self, BackfillReservation, SPARE_NODES, Way};
use crate::schedule::queue::order::{QueuePosition, aged};
use crate::schedule::quota::caps;
use crate::schedule::{Candidate, Planner};

/// How many of those that were passed over are looked at before one grant.
const MOST_ASKED: usize = 1_024;
/// Predictions change as jobs run on, so reservations are reviewed this often even if nothing happens.
const REVIEW_PERIOD: Span = Span::secs(600);

impl Planner {
    /// Follows a change of a lease that gathers, or did.
    pub(crate) fn note_backfill_reservation(&mut self, lease: &Arc<Lease>) {
        let aged = aged(&self.ledger, &lease.request.shape, self.pending_jobs.ages_from(lease));
        let (at, new) = (
            self.backfills.iter().position(|it| it.id == lease.id),
            BackfillReservation::new(&self.ledger, lease, aged),
        );
        let at = at.map_or(self.backfills.len()..self.backfills.len(), |at| at..at + 1);
        self.backfills.splice(at, new);
    }

    /// Moves each target to nodes that have become better, and drops those that have lost their right.
    pub(crate) fn review_backfill_reservations(&mut self) {
        let changed = std::mem::take(&mut self.changed);
        let depth = self.ledger.policy().sharing.gather_depth as usize;
        let is_wide = self.ledger.now() >= self.wide_review_due;
        if is_wide {
            // The longer all have stood, the more slowly their predictions change.
            let bounds = self
                .backfills
                .iter()
                .filter_map(|it| self.ledger.lease(it.id)?.backfill_reservation()?.bound);
            let youngest = bounds.map(|bound| self.ledger.now() - bound.since).min().unwrap_or_default();
            self.wide_review_due = self.ledger.now() + REVIEW_PERIOD.max(Span(youngest.0 / 16));
        }
        for (at, id) in self.backfills.iter().map(|it| it.id).enumerate().collect::<Vec<_>>() {
            let Some(lease) = self.pending_job(id) else { continue };
            let Some(old) = lease.backfill_reservation() else { continue };
            let candidate = Candidate::of(&self.ledger, &lease).among(&self.backfills);
            let mut names: BTreeSet<_> = old.slices.iter().map(|slice| &slice.node).chain(&changed).collect();
            if is_wide && old.bound.is_some() {
                let able = self.ledger.nodes("").filter(|state| candidate.could_use(&state.node));
                names.extend(able.take(old.slices.len() + SPARE_NODES).map(|state| &state.node.name));
            }
            let nodes: Vec<_> = names.into_iter().filter_map(|name| self.ledger.node(name)).collect();
            let may_stay = at < depth && caps::check_throttle(&self.ledger, &lease).is_ok();
            let claim = may_stay.then(|| reservation::plan(&candidate, &nodes, &self.backfills)).flatten();
            self.spent += 1 + nodes.len() / 16;
            self.wake_at(claim.as_ref());
            if claim.as_ref() == Some(old) {
                self.note_backfill_reservation(&lease);
            } else {
                self.decide(Command::Gather { lease: id, claim });
            }
        }
    }

    /// A user who puts the pending job `id` ahead of their own job with a backfill reservation, and takes that one's room, has had
    /// their turn. If the job with a backfill reservation kept its claim, the user could keep the node from others for ever.
    /// Returns whether a reservation was given up.
    pub(crate) fn give_up_own_reservation(&mut self, id: LeaseId, slices: &[Slice]) -> bool {
        let Some(lease) = self.ledger.lease(id).filter(|_| !self.backfills.is_empty()) else { return false };
        let candidate = Candidate::of(&self.ledger, lease);
        let passed = self.backfills.iter().filter(|backfill| {
            backfill.own_order(&candidate).is_lt()
                && backfill.way_for(&candidate) != Some(Way::InTime)
                && slices.iter().any(|slice| backfill.slice_on(&slice.node).is_some())
        });
        let passed: Vec<_> = passed.map(|backfill| backfill.id).collect();
        for &lease in &passed {
            self.decide(Command::Gather { lease, claim: None });
            self.pass.stage = Stage::Due;
        }
        !passed.is_empty()
    }

    /// Whether the pending job leaves `slices` to a new pass, since its user's own reservation has kept older jobs
    /// of other users from them. It does so only once until a pass is done, so passes cannot restart for ever.
    pub(super) fn defers_to_a_new_pass(&mut self, lease: &Lease, slices: &[Slice]) -> bool {
        lease.claim().is_none()
            && !self.pass.deferred.contains(&lease.id)
            && self.give_up_own_reservation(lease.id, slices)
            && self.pass.deferred.insert(lease.id)
    }

    /// Those that must yield may have run for their minimum by then, and predictions will have changed.
    fn wake_at(&self, claim: Option<&Claim>) {
        let due = claim.map(|claim| claim.due).filter(|&due| due > self.ledger.now());
        let review = claim.and_then(|claim| claim.bound).map(|_| self.wide_review_due);
        self.alarm.set(due.into_iter().chain(review).fold(self.alarm.get(), Time::min));
    }

    /// Before `slices` go to the request at `place`, lets the first who was passed over and could
    /// use those nodes start to gather. Returns whether one did.
    pub(crate) fn reserve_ahead_of(&mut self, place: &QueuePosition, slices: &[Slice]) -> bool {
        let mut asked = None;
        for _ in 0..MOST_ASKED {
            let Some(first) = self.next_passed_over(asked.as_ref(), place) else { break };
            asked = Some(first.clone());
            let lease = self.pending_job(first.id).filter(|it| it.any_claim().is_none() && it.id != place.id);
            let Some(lease) = lease else {
                self.pass.passed_over.remove(&first);
                continue;
            };
            let shape = &lease.request.shape;
            let candidate = Candidate::of(&self.ledger, &lease);
            let is_at_stake = |slice: &Slice| {
                let competes = if slice.gpus.is_empty() {
                    shape.cpus.0 + shape.memory.0 > 0 || shape.takes_defaults.is_some()
                } else {
                    shape.gpus.devices() > 0
                };
                competes
                    && self.ledger.node(&slice.node).is_some_and(|state| candidate.could_use(&state.node))
            };
            if slices.iter().any(is_at_stake) {
                self.pass.passed_over.remove(&first);
                match self.start_backfill_reservation(&lease, &first, slices) {
                    Some(true) => return true,
                    Some(false) => {}
                    // Others keep it out for now. Those behind it must not get in first.
                    None => {
                        self.pass.passed_over.split_off(&first);
                        self.pass.skipped.keep_out_from(&first);
                        return false;
                    }
                }
            }
        }
        false
    }

    /// The first that was passed over or skipped behind `after`, if it is ahead of `place`.
    fn next_passed_over(
        &mut self,
        after: Option<&QueuePosition>,
        place: &QueuePosition,
    ) -> Option<QueuePosition> {
        loop {
            let from = after.map_or(Bound::Unbounded, Bound::Excluded);
            let next = self.pass.passed_over.range((from, Bound::Excluded(place))).next().cloned();
            if !self.unfold_skipped(next.as_ref().unwrap_or(place)) {
                return next;
            }
        }
    }

    /// Whether it has started, or `None` if it must wait for those who gather already.
    fn start_backfill_reservation(
        &mut self,
        lease: &Arc<Lease>,
        place: &QueuePosition,
        near: &[Slice],
    ) -> Option<bool> {
        let (ledger, shape) = (&self.ledger, &lease.request.shape);
        let candidate = Candidate::of(ledger, lease);
        let (mut lower_priority, kept): (Vec<_>, Vec<_>) =
            self.backfills.iter().cloned().partition(|it| it.yields_to(&candidate, place.rank()));
        let depth = ledger.policy().sharing.gather_depth as usize;
        (kept.len() < depth).then_some(())?;

        let mut seen = BTreeSet::new();
        let all = near.iter().filter_map(|slice| ledger.node(&slice.node)).chain(ledger.nodes(""));
        let is_able =
            |state: &&NodeState| candidate.could_use(&state.node) && seen.insert(state.node.name.clone());
        let most = if shape.within.is_some() { usize::MAX } else { shape.nodes as usize + SPARE_NODES };
        let nodes: Vec<_> = all.filter(is_able).take(most).collect();
        self.spent += 1 + nodes.len() / 16;

        let beside_all =
            reservation::plan(&candidate, &nodes, &self.backfills).filter(|_| self.backfills.len() < depth);
        let over_weaker =
            (!lower_priority.is_empty()).then(|| reservation::plan(&candidate, &nodes, &kept)).flatten();
        let claim = match (beside_all, over_weaker) {
            (Some(beside), over) if over.as_ref().is_none_or(|over| beside.due <= over.due) => {
                lower_priority.clear();
                beside
            }
            (_, Some(over)) => over,
            (_, None) => {
                return (kept.is_empty() || reservation::plan(&candidate, &nodes, &[]).is_none())
                    .then_some(false);
            }
        };
        // Those in its way make room, and so does the lowest-priority if there are too many.
        lower_priority.sort_by_key(|it| (it.is_owed, it.rank));
        let is_full = self.backfills.len() >= depth;
        for (at, other) in lower_priority.iter().enumerate() {
            if (at == 0 && is_full) || claim.slices.iter().any(|slice| other.slice_on(&slice.node).is_some())
            {
                self.decide(Command::Gather { lease: other.id, claim: None });
                self.pass.again = true;
            }
        }
        let (now, due) = (self.ledger.now(), self.wide_review_due);
        self.wide_review_due = if due > now { due.min(now + REVIEW_PERIOD) } else { now + REVIEW_PERIOD };
        self.wake_at(Some(&claim));
        let has_started = self.decide(Command::Gather { lease: lease.id, claim: Some(claim) });
        // The next in its line may gather too, when it is passed over in its turn.
        if self.pass.stage == Stage::UnderWay {
            self.call_next_like(lease);
        }
        Some(has_started)
    }
}
