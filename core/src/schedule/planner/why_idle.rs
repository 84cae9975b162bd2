//! Answers "why are GPUs free while jobs wait?" by trying the largest lines of pending jobs, as `why` tries one job.
//!
//! The jobs of a line all fit or all do not, so a million equal jobs cost one try.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::ledger::{Ledger, NodeState};
use crate::model::{FleetWhy, Lease, PendingGroup, Ppm, Slice};
use crate::schedule::explain::{blockers, reason, remedies, wording};
use crate::schedule::place::filter::{self, Rejection};
use crate::schedule::{Candidate, Obstacle, Planner, view};

/// The lines among which the largest are chosen.
const MOST_LINES: usize = 20_000;
/// A try may look at every node, so a large fleet gets fewer: this many nodes' worth, within the bounds.
const NODES_PER_ANSWER: usize = 128_000;
const TRIES: (usize, usize) = (8, 128);
const MOST_GROUPS: usize = 12;
const MOST_IDLE_NODES: usize = 512;
/// Of the users, and of the jobs in the way, of one group.
const MOST_NAMED: usize = 6;

/// A group, with its first job and what holds that job back.
struct Tried {
    group: PendingGroup,
    first: Arc<Lease>,
    obstacle: Option<Obstacle>,
}

impl Planner {
    pub fn why_idle(&mut self) -> FleetWhy {
        let mut tried = self.try_largest_lines();
        tried.sort_by_key(|tried| (Reverse((tried.group.gpus, tried.group.jobs)), tried.group.first));
        tried.truncate(MOST_GROUPS);

        let ledger = &self.ledger;
        let idle_nodes: Vec<_> = ledger.nodes("").filter(|state| is_idle(ledger, state)).collect();
        // Names often follow racks and models, so the sample is spread over all of them.
        let step = idle_nodes.len().div_ceil(MOST_IDLE_NODES).max(1);
        let examined: Vec<_> = idle_nodes.iter().copied().step_by(step).collect();
        let groups: Vec<_> = tried.into_iter().map(|tried| self.complete(tried, &examined)).collect();
        let ready = self.pending_jobs.count() as u64;
        let answer = FleetWhy {
            held_back: ledger.held_back(),
            idle_nodes: idle_nodes.len() as u64,
            idle_nodes_examined: examined.len() as u64,
            unexamined: ready.saturating_sub(groups.iter().map(|group| group.jobs).sum()),
            not_ready: ledger.waiting_count().saturating_sub(ready),
            groups,
        };
        // It has looked at the whole fleet, so little else fits in this batch.
        self.spent += 512 + self.ledger.node_count() / 4;
        answer
    }

    /// The first job of each line that is to be tried, with the number of jobs that it stands for.
    fn largest_lines(&self) -> Vec<(Arc<Lease>, u64)> {
        let claimants = self.pending_jobs.claimants().take(MOST_LINES);
        let plain =
            self.pending_jobs.lines().take(MOST_LINES).map(|((head, _), all)| (head, all.len() as u64));
        let mut lines: Vec<_> = claimants.map(|head| (head, 1)).chain(plain).collect();
        // A backfill reservation is the likeliest cause of idle GPUs, however small its job is.
        lines.sort_by_key(|&(head, jobs)| {
            (head.backfill_reservation().is_none(), Reverse((gpus_of(head, jobs), jobs)), head.id)
        });
        let tries = (NODES_PER_ANSWER / self.ledger.node_count().max(1)).clamp(TRIES.0, TRIES.1);
        lines.into_iter().take(tries).map(|(head, jobs)| (head.clone(), jobs)).collect()
    }

    /// Lines with the same reason are one group.
    fn try_largest_lines(&mut self) -> Vec<Tried> {
        let mut by_reason = BTreeMap::<String, Tried>::new();
        for (head, jobs) in self.largest_lines() {
            let has_claim = head.claim().is_some();
            let obstacle = if has_claim { None } else { self.obstacle_of(&head, &head.request).err() };
            let reason = match &obstacle {
                Some(obstacle) => reason::of_pending(&self.ledger, &head, obstacle).public,
                None if has_claim => view(&self.ledger, &head).reason.map(|it| it.public).unwrap_or_default(),
                None => "resources are free for it, and it starts when its turn comes".into(),
            };
            let Tried { group, .. } = by_reason.entry(reason.clone()).or_insert_with(|| Tried {
                group: PendingGroup {
                    reason,
                    jobs: 0,
                    gpus: Ppm(0),
                    first: head.id,
                    users: Vec::new(),
                    ruled_out: Vec::new(),
                    in_the_way: Vec::new(),
                    more_in_the_way: 0,
                    remedies: Vec::new(),
                },
                first: head.clone(),
                obstacle,
            });
            group.jobs += jobs;
            group.gpus.0 = group.gpus.0.saturating_add(gpus_of(&head, jobs).0);
            if group.users.len() < MOST_NAMED && !group.users.contains(&head.user) {
                group.users.push(head.user.clone());
            }
        }
        by_reason.into_values().collect()
    }

    /// Adds what the filters say of the idle nodes, the jobs in the way, and the remedies.
    fn complete(
        &self,
        Tried { mut group, first, obstacle }: Tried,
        idle_nodes: &[&NodeState],
    ) -> PendingGroup {
        let ledger = &self.ledger;
        let mut in_the_way = blockers::on_claim_of(ledger, &first);
        if let Some(obstacle) = &obstacle {
            in_the_way.extend(blockers::of_obstacle(ledger, &first, obstacle));
            group.remedies = remedies::for_obstacle(ledger, &first, obstacle);
        }
        // The filters matter only to a job that lacks resources, and not to one that a quota holds back.
        let asked = if obstacle.is_some_and(|it| it.is_about_resources()) { idle_nodes } else { &[] };
        let candidate = Candidate::of(ledger, &first).among(&self.backfills);
        let mut rejected = BTreeMap::<_, Vec<&NodeState>>::new();
        for state in asked {
            if let Some(rejection) = filter::rejection(&candidate, state) {
                let shortage = filter::shortage(&candidate, state, &rejection);
                rejected.entry((rejection, shortage)).or_default().push(state);
            }
        }
        for ((rejection, shortage), nodes) in rejected {
            group
                .ruled_out
                .push((wording::rejection(ledger, &rejection, shortage, &first.user), nodes.len() as u64));
            // Lifting a rule does not help on nodes whose GPUs are of no use to the job.
            if nodes.iter().flat_map(|state| &state.node.gpus).any(|gpu| candidate.shape.accepts(&gpu.kind)) {
                group.remedies.extend(remedies::for_rejection(ledger, &first, &rejection, shortage));
            }
            match rejection {
                Rejection::ReservedForJob(holder) => {
                    in_the_way.extend(blockers::of_backfill_reservation(ledger, holder))
                }
                // Of the nodes that would do once they are free, the one on which the fewest jobs must end.
                Rejection::Busy if first.any_claim().is_none() => {
                    let nearest = nodes.into_iter().min_by_key(|state| state.lease_count());
                    in_the_way.extend(nearest.into_iter().flat_map(|state| blockers::on_node(ledger, state)));
                }
                _ => {}
            }
        }
        drop_repeats(&mut group.remedies);
        drop_repeats(&mut in_the_way);
        group.more_in_the_way = in_the_way.len().saturating_sub(MOST_NAMED) as u64;
        let named = in_the_way.into_iter().take(MOST_NAMED).filter_map(|id| ledger.lease(id));
        group.in_the_way = named.map(|lease| blockers::describe(ledger, lease)).collect();
        group
    }
}

/// Whether some part of a GPU is not leased. A closed node has no free resources, so its holders are counted.
fn is_idle(ledger: &Ledger, state: &NodeState) -> bool {
    let node = &state.node;
    if state.is_open() {
        return ledger.free(state, None).gpu_units.iter().any(|&units| units > 0);
    }
    let held = ledger.holders(state).filter_map(|lease| lease.slice_on(&node.name));
    Slice::total_gpus(held) < Ppm::of_gpus(node.gpus.len() as u64)
}

fn gpus_of(head: &Lease, jobs: u64) -> Ppm {
    Ppm(head.request.shape.least_gpus().0.saturating_mul(jobs))
}

/// Keeps the first of each, in their order.
fn drop_repeats<T: Clone + Ord>(items: &mut Vec<T>) {
    let mut seen = BTreeSet::new();
    items.retain(|item| seen.insert(item.clone()));
}
