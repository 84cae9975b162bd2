//! Where a group of lines stands in the queue: at a position that none of its jobs is ahead of.
//!
//! A pass splits a group only when that position comes up, so it ranks a few lines to find the first of thousands.

use std::cell::RefCell;
use std::sync::Arc;

use super::group::Group;
use super::order::{self, QueueOrder, QueuePosition, SHORT};
use super::pending::PendingJobs;
use crate::ledger::Ledger;
use crate::model::{Request, Span, Time};
use crate::schedule::Candidate;
use crate::schedule::prediction::Prediction;

/// What all parts of a group have in common, from when the group was ranked.
struct Standing {
    whole: Arc<Group>,
    among_users: QueuePosition,
    /// Of the job that their user has put ahead of them.
    behind: Option<QueuePosition>,
    /// Short jobs have a load of their own, so they are ranked apart from the rest of their group.
    is_short: bool,
    can_be_short: bool,
    now: Time,
}

/// Either the short jobs of a group, or the others.
pub struct RankedGroup {
    pub group: Arc<Group>,
    /// For a single line, this is the position of its first job.
    pub place: QueuePosition,
    /// A position that none of its jobs is behind. To find that out means to rank them all.
    pub is_ahead_of: RefCell<Option<QueuePosition>>,
    standing: Arc<Standing>,
    /// The mean run times that are predicted with the shortest and the longest time limit.
    means: [Span; 2],
}

/// The order needs predictions only under `favor_short`.
fn mean_with(ledger: &Ledger, group: &Group, time_limit: Option<Span>) -> Span {
    if !ledger.policy().sharing.favor_short {
        return Span(0);
    }
    let lease = &*group.oldest;
    if time_limit == lease.request.time_limit {
        return Prediction::of(ledger, lease).mean;
    }
    let request = Request { time_limit, ..(*lease.request).clone() };
    Prediction::new(ledger, &lease.user, &request, Some(lease)).mean
}

impl RankedGroup {
    /// Its short jobs and its other jobs, as far as it has any.
    pub fn all(
        order: &mut QueueOrder,
        pending_jobs: &PendingJobs,
        ledger: &Ledger,
        group: &Arc<Group>,
    ) -> [Option<RankedGroup>; 2] {
        let least = mean_with(ledger, group, group.shortest_limit);
        let candidate = Candidate::of(ledger, &group.oldest);
        let can_be_short = order::can_be_short(&candidate);
        let most = match can_be_short && least < SHORT && group.longest_limit != group.shortest_limit {
            true => mean_with(ledger, group, group.longest_limit),
            false => least,
        };
        [(true, can_be_short && least < SHORT), (false, !can_be_short || most >= SHORT)].map(
            |(is_short, has_any)| {
                has_any.then(|| {
                    let since = pending_jobs.group_ages_from(group);
                    let among_users = order.place_with_size(pending_jobs, &candidate, since, is_short, 0);
                    let behind = order.place_of_preferred(pending_jobs, &candidate);
                    let standing = Standing {
                        whole: group.clone(),
                        among_users,
                        behind,
                        is_short,
                        can_be_short,
                        now: order.now(ledger),
                    };
                    RankedGroup::new(pending_jobs, ledger, group, Arc::new(standing), [least, most])
                })
            },
        )
    }

    fn new(
        pending_jobs: &PendingJobs,
        ledger: &Ledger,
        group: &Arc<Group>,
        standing: Arc<Standing>,
        means: [Span; 2],
    ) -> RankedGroup {
        let shape = &group.oldest.request.shape;
        let mean = if standing.can_be_short && !standing.is_short { means[0].max(SHORT) } else { means[0] };
        let size = order::size_with(shape, mean, standing.now - group.waits_from);
        let aged = order::aged(ledger, shape, pending_jobs.group_ages_from(group));
        let place =
            standing.among_users.of_relative(group.oldest.id, size, aged).after(standing.behind.clone());
        RankedGroup { group: group.clone(), place, is_ahead_of: RefCell::default(), standing, means }
    }

    /// The group that was ranked, of which this one is a part.
    pub fn whole(&self) -> &Arc<Group> {
        &self.standing.whole
    }

    pub fn is_short(&self) -> bool {
        self.standing.is_short
    }

    /// Those of its halves that have jobs of its own kind, short or not.
    pub fn halves(&self, pending_jobs: &PendingJobs, ledger: &Ledger) -> [Option<RankedGroup>; 2] {
        let (whole, standing) = (&self.group, &self.standing);
        let rank = |half: &Arc<Group>| {
            let least = match half.shortest_limit == whole.shortest_limit {
                true => self.means[0],
                false => mean_with(ledger, half, half.shortest_limit),
            };
            let needs_most = standing.can_be_short && !standing.is_short && least < SHORT;
            let most = match half.longest_limit {
                _ if !needs_most => least,
                limit if limit == whole.longest_limit => self.means[1],
                limit => mean_with(ledger, half, limit),
            };
            let has_any = if standing.is_short { least < SHORT } else { !needs_most || most >= SHORT };
            has_any.then(|| RankedGroup::new(pending_jobs, ledger, half, standing.clone(), [least, most]))
        };
        whole.halves.as_ref().map_or([None, None], |halves| halves.each_ref().map(rank))
    }
}
