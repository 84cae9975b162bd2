//! Lets a pass skip a whole group of lines when even the least that the group asks for cannot be had.
//!
//! A job that is tried in vain may still get a backfill reservation later in the pass. So skipped groups are kept
//! in order, and are split into lines only as far as a later grant asks who was passed over.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pass::{Hardware, hardware_of};
use crate::model::{EffectivePriority, Lease, Time};
use crate::schedule::place::free_slices;
use crate::schedule::preempt::search;
use crate::schedule::queue::group::Group;
use crate::schedule::queue::order::QueuePosition;
use crate::schedule::queue::ranked::RankedGroup;
use crate::schedule::quota::caps;
use crate::schedule::{Candidate, Obstacle, Planner};

/// A group in which some job may fit is halved so many times before its first part is tried.
const HALVINGS_PER_TRY: usize = 4;

#[derive(Default)]
pub struct Skipped {
    /// What was found for the last family whose part came up, and after how many grants. Mostly it holds for all parts.
    latest: Option<(Arc<Group>, usize, Option<Obstacle>)>,
    /// Those that lack resources, each with the number of the pass's grants at which it was last ranked.
    in_order: BTreeMap<(QueuePosition, bool), (RankedGroup, usize)>,
    /// Those that can get no backfill reservation in this pass.
    others: Vec<RankedGroup>,
    /// How many lines that want each kind of hardware have been taken out of their groups.
    wanting: BTreeMap<Hardware, usize>,
    /// A claim has left something over, or a backfill reservation has ended, so they may fit after all.
    pub need_retry: bool,
}

impl Skipped {
    pub fn may_reserve(&self) -> bool {
        !self.in_order.is_empty()
    }

    /// None from `place` on gets a backfill reservation in this pass.
    pub fn keep_out_from(&mut self, place: &QueuePosition) {
        let behind = self.in_order.split_off(&(place.clone(), false));
        self.others.extend(behind.into_values().map(|(ranked, _)| ranked));
    }

    fn insert(&mut self, ranked: RankedGroup, grants: usize) {
        self.in_order.insert((ranked.place.clone(), ranked.is_short()), (ranked, grants));
    }
}

impl Planner {
    /// Skips the group, or puts its parts on the agenda.
    pub(super) fn serve_group(&mut self, ranked: RankedGroup) {
        self.spent += 1;
        let is_whole = Arc::ptr_eq(ranked.whole(), &ranked.group);
        let obstacle = match self.obstacle_to_family(ranked.whole()) {
            None if !is_whole => self.obstacle_to_all(&ranked.group),
            obstacle => obstacle,
        };
        match obstacle.filter(|it| !self.may_be_first_under(&ranked, it)) {
            Some(obstacle) if obstacle.is_about_resources() => self.pass.skipped.insert(ranked, 0),
            Some(_) => self.pass.skipped.others.push(ranked),
            None => self.split(ranked, HALVINGS_PER_TRY),
        }
    }

    /// Puts the group on the agenda, with its front cut into ever smaller parts.
    fn split(&mut self, ranked: RankedGroup, halvings: usize) {
        if halvings == 0 || ranked.group.halves.is_none() {
            return self.pass.agenda.push_group(ranked);
        }
        match ranked.halves(&self.pending_jobs, &self.ledger) {
            [Some(a), Some(b)] => {
                let (sooner, later) = if a.place < b.place { (a, b) } else { (b, a) };
                self.split(sooner, halvings - 1);
                self.pass.agenda.push_group(later);
            }
            halves => halves.into_iter().flatten().for_each(|only| self.split(only, halvings)),
        }
    }

    fn obstacle_to_family(&mut self, family: &Arc<Group>) -> Option<Obstacle> {
        if let Some((latest, grants, obstacle)) = &self.pass.skipped.latest
            && Arc::ptr_eq(latest, family)
            && *grants == self.pass.grants
        {
            return obstacle.clone();
        }
        let obstacle = self.obstacle_to_all(family);
        self.pass.skipped.latest = Some((family.clone(), self.pass.grants, obstacle.clone()));
        obstacle
    }

    /// What keeps every job of the group from a grant and from a claim, if that is certain.
    fn obstacle_to_all(&mut self, group: &Group) -> Option<Obstacle> {
        self.free.refresh(&self.ledger);
        let (lease, request) = (&*group.oldest, group.least_request());
        let candidate = Candidate {
            most_of_group: Some(group.most),
            ..Candidate::new(&self.ledger, &lease.user, &request, Some(lease)).among(&self.backfills)
        };
        let obstacle = free_slices::certain_obstacle(&self.free, &candidate)?;
        if obstacle.may_yield_to_a_claim() {
            self.tiers.refresh(&self.ledger);
            let before = self.tiers.probes();
            let is_hopeless = search::is_hopeless(&self.free, &self.tiers, &candidate, &self.alarm);
            self.spent += (self.tiers.probes() - before) as usize / 8;
            is_hopeless.then_some(())?;
        }
        let excluded_until = candidate.avoided_places().map(|avoid| avoid.until).min();
        self.alarm.set(self.alarm.get().min(excluded_until.unwrap_or(Time::NEVER)));
        Some(obstacle)
    }

    /// Whether later jobs may have to leave one of the group's jobs some of a quota.
    fn may_be_first_under(&self, ranked: &RankedGroup, obstacle: &Obstacle) -> bool {
        let rules = self.ledger.rules();
        let has_limit =
            || rules.along(rules.queue_node_of(&ranked.group.oldest)).any(|it| !it.queue.limit.is_empty());
        obstacle.keeps_its_turn()
            && (has_limit() || rules.reserves().next().is_some())
            && Candidate::of(&self.ledger, &ranked.group.oldest).by_model().iter().any(|way| {
                caps::ceilings(way, &way.gpus())
                    .iter()
                    .any(|ceiling| self.is_first_under(ceiling, &ranked.place))
            })
    }

    /// Not while a job is being tried, since that job must still leave the skipped groups their turn.
    pub(super) fn retry_skipped_if_needed(&mut self) {
        if !std::mem::take(&mut self.pass.skipped.need_retry) {
            return;
        }
        let Skipped { in_order, others, latest, .. } = &mut self.pass.skipped;
        *latest = None;
        let in_order = std::mem::take(in_order).into_values().map(|(ranked, _)| ranked);
        in_order.chain(others.drain(..)).for_each(|ranked| self.pass.agenda.push_group(ranked));
    }

    /// Splits the first skipped group, if it is ahead of `limit`, and says whether it was. A single line joins
    /// those that were passed over.
    pub(super) fn unfold_skipped(&mut self, limit: &QueuePosition) -> bool {
        let first = self.pass.skipped.in_order.first_entry().filter(|first| first.key().0 < *limit);
        let Some((ranked, grants)) = first.map(|first| first.remove()) else { return false };
        let hardware = hardware_of(self.ledger.rules(), &ranked.group.oldest);
        if self.pass.skipped.wanting.get(&hardware).is_some_and(|&lines| lines >= self.most_wanting()) {
            self.pass.skipped.others.push(ranked);
        } else if grants != self.pass.grants {
            // A grant puts its user and its queue further back.
            let again = RankedGroup::all(&mut self.order, &self.pending_jobs, &self.ledger, &ranked.group);
            for now in again.into_iter().flatten().filter(|now| now.is_short() == ranked.is_short()) {
                self.pass.skipped.insert(now, self.pass.grants);
            }
        } else if ranked.group.halves.is_some() {
            for half in ranked.halves(&self.pending_jobs, &self.ledger).into_iter().flatten() {
                self.pass.skipped.insert(half, grants);
            }
        } else {
            *self.pass.skipped.wanting.entry(hardware).or_default() += 1;
            self.pass.passed_over.insert(ranked.place);
        }
        true
    }

    /// The highest effective priority above that of `place` among the skipped jobs that stand behind it.
    pub(super) fn highest_skipped_behind(&self, place: &QueuePosition) -> Option<EffectivePriority> {
        let Skipped { in_order, others, .. } = &self.pass.skipped;
        let all = in_order.values().map(|(ranked, _)| ranked).chain(others);
        let higher = all.filter(|ranked| ranked.place.effective_priority() > place.effective_priority());
        higher
            .filter(|ranked| self.has_job_behind(ranked, place))
            .map(|it| it.place.effective_priority())
            .max()
    }

    fn has_job_behind(&self, ranked: &RankedGroup, place: &QueuePosition) -> bool {
        let halves = || ranked.halves(&self.pending_jobs, &self.ledger).into_iter().rev().flatten();
        if ranked.is_ahead_of.borrow().as_ref().is_some_and(|known| known <= place) {
            return false;
        }
        let has_one = ranked.place > *place || halves().any(|half| self.has_job_behind(&half, place));
        ranked.is_ahead_of.replace((!has_one).then(|| place.clone()));
        has_one
    }

    /// Ranks and tries the first job of every line by itself, and compares that with what its groups say.
    pub(super) fn audit_groups(&mut self) -> Result<(), String> {
        self.pending_jobs.learn(&self.ledger);
        let families: Vec<_> =
            self.pending_jobs.families().filter(|it| it.halves.is_some()).cloned().collect();
        for family in families {
            let mut places = BTreeMap::new();
            for ranked in RankedGroup::all(&mut self.order, &self.pending_jobs, &self.ledger, &family) {
                places.extend(
                    ranked
                        .map_or(Ok(Vec::new()), |ranked| self.places_in(&ranked))?
                        .into_iter()
                        .map(|it| (it.id, it)),
                );
            }
            let mut outcomes = BTreeMap::new();
            for head in family.heads() {
                if places.get(&head.id) != Some(&self.place_of(head)) {
                    return Err(format!(
                        "lease {} has another position in its group than by itself",
                        head.id
                    ));
                }
                outcomes.insert(head.id, self.obstacle_to_one(head).map(|it| it.is_about_resources()));
            }
            for group in family.parts() {
                if let Some(obstacle) = self.obstacle_to_all(group)
                    && let Some(head) =
                        group.heads().find(|head| outcomes[&head.id] != Some(obstacle.is_about_resources()))
                {
                    return Err(format!(
                        "lease {} would be skipped for {obstacle:?}, which does not hold for it",
                        head.id
                    ));
                }
            }
        }
        Ok(())
    }

    /// The positions of the single lines, none of which may be ahead of a group that it is in.
    fn places_in(&self, ranked: &RankedGroup) -> Result<Vec<QueuePosition>, String> {
        let mut places = Vec::from_iter(ranked.group.halves.is_none().then(|| ranked.place.clone()));
        for half in ranked.halves(&self.pending_jobs, &self.ledger).into_iter().flatten() {
            places.extend(self.places_in(&half)?);
        }
        match places.iter().find(|&place| *place < ranked.place) {
            Some(place) => Err(format!("lease {} is ahead of its group", place.id)),
            None => Ok(places),
        }
    }

    fn obstacle_to_one(&mut self, lease: &Arc<Lease>) -> Option<Obstacle> {
        let obstacle = self.find_placement(&lease.user, &lease.request, Some(lease)).err()?;
        (!obstacle.may_yield_to_a_claim() || self.plan_claim(&lease.request, lease).is_none())
            .then_some(obstacle)
    }
}
