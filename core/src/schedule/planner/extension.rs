//! Whether running jobs may keep their resources under a new request: in another queue, or for longer.

use crate::ledger::{Effects, Ledger};
use crate::model::{Command, JobUpdate, Lease, Refusal, RefusalKind, Span, Time};
use crate::schedule::backfill::reservation::{self, BackfillReservation};
use crate::schedule::explain::reason::rounded;
use crate::schedule::quota::{caps, reserved};
use crate::schedule::{Candidate, Planner};

impl Planner {
    /// Tries `updates` on a copy of the ledger, and refuses them if a job would get what it could not have asked for.
    pub fn check_holders(&mut self, updates: &[JobUpdate]) -> Result<(), Refusal> {
        let mut trial = self.ledger.clone();
        let mut extended = Vec::new();
        for update in updates {
            for before in update.jobs.iter().filter_map(|&id| self.ledger.lease(id)) {
                if before.held().is_none() {
                    continue;
                }
                check_queue(&trial, before, update)?;
                let one = JobUpdate { jobs: vec![before.id], ..update.clone() };
                let applied = trial.execute(&Command::UpdateJobs(Box::new(one)), &mut Effects::default());
                applied.map_err(|violation| Refusal::new(RefusalKind::Conflict, violation))?;
                let after = trial.lease(before.id).expect("just updated").clone();
                check_dated_reservations(&trial, before, &after)?;
                extended.extend((after.ends_by() > before.ends_by()).then_some(before));
                self.spent += 1 + before.slices().len() / 2;
            }
        }
        self.backfills.iter().try_for_each(|backfill| {
            let is_in_it = |job: &Lease| job.slices().iter().any(|slice| backfill.slice_on(&slice.node).is_some());
            let Some(job) = extended.iter().find(|job| is_in_it(job)) else { return Ok(()) };
            let (due, later) = (self.due_in(&self.ledger, backfill), self.due_in(&trial, backfill));
            if later <= due {
                return Ok(());
            }
            let began = job.held().map_or(due, |grant| grant.at);
            let longest = Span::secs((due - (began + job.grace)).0 / Span::secs(1).0);
            Refusal::conflict(format!(
                "job {} cannot run that long: {} has a backfill reservation on its resources, due in {}. Its time limit can be {longest} at most",
                job.id,
                self.ledger.label(backfill.id),
                rounded(due - self.ledger.now()),
            ))
        })
    }

    /// When `backfill` will have its resources on the nodes that it has now.
    fn due_in(&self, ledger: &Ledger, backfill: &BackfillReservation) -> Time {
        let plan = ledger.lease(backfill.id).and_then(|lease| {
            let slices = &lease.backfill_reservation()?.slices;
            let nodes: Vec<_> = slices.iter().filter_map(|slice| ledger.node(&slice.node)).collect();
            let candidate = Candidate { ignores_quotas: true, ..Candidate::of(ledger, lease) };
            reservation::plan(&candidate.among(&self.backfills), &nodes, &self.backfills)
        });
        plan.map_or(Time::NEVER, |claim| claim.due)
    }
}

/// A running job may move only to a queue that has its nodes, and a quota for its GPUs.
fn check_queue(ledger: &Ledger, job: &Lease, update: &JobUpdate) -> Result<(), Refusal> {
    let (candidate, present) =
        (Candidate::new(ledger, &job.user, &update.request, None), ledger.rules().queue_node_of(job));
    if candidate.queue_node.name == present.name {
        return Ok(());
    }
    let cannot = |why| {
        Refusal::conflict(format!("job {} cannot move to queue {}: {why}", job.id, candidate.queue_node.name))
    };
    for state in job.slices().iter().filter_map(|slice| ledger.node(&slice.node)) {
        if let Some(queue) = candidate.queue_barring(&state.node) {
            return cannot(format!(
                "it runs on {}, which is not among the nodes of queue {queue}",
                state.node.name
            ));
        }
    }
    let checked = caps::check_move(&candidate, &ledger.gpus_in(job.slices()), present);
    checked.or_else(|obstacle| cannot(obstacle.describe(ledger, &job.user, &update.request.shape)))
}

/// A job that can be preempted gets notice in time for a reservation of the policy. Any other must have ended by then.
fn check_dated_reservations(ledger: &Ledger, before: &Lease, after: &Lease) -> Result<(), Refusal> {
    let Some(grant) = after.held().filter(|_| !Candidate::of(ledger, after).can_yield()) else {
        return Ok(());
    };
    let (sharing, rules) = (&ledger.policy().sharing, ledger.rules());
    let barring = reserved::pending(ledger).find(|(_, reservation, starts_in)| {
        let is_in_the_way = |job: &Lease| {
            job.ends_by() > ledger.now() + *starts_in
                && !reservation.admits(sharing, &job.user, &rules.queue_node_of(job).path)
        };
        let mut nodes = grant.slices.iter().filter_map(|slice| ledger.node(&slice.node));
        is_in_the_way(after) && !is_in_the_way(before) && nodes.any(|state| reservation.covers(&state.node))
    });
    barring.map_or(Ok(()), |(name, _, starts_in)| {
        Refusal::conflict(format!(
            "job {} would run into reservation {name}, which starts in {}",
            after.id,
            rounded(starts_in)
        ))
    })
}
