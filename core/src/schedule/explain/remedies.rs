//! The setting or command that lifts each obstacle and each rejection.

use crate::ledger::Ledger;
use crate::model::{Lease, LeaseId, Name, SpareOwner, Time};
use crate::schedule::Obstacle;
use crate::schedule::place::filter::{Rejection, Shortage};
use crate::schedule::quota::caps::Ceiling;

/// For what holds back the whole of `lease`. A lack of resources has the remedies of [`for_rejection`].
pub fn for_obstacle(ledger: &Ledger, lease: &Lease, obstacle: &Obstacle) -> Vec<String> {
    let remedy = match obstacle {
        Obstacle::NoRoom => return Vec::new(),
        Obstacle::ReservedForJob(holder) => return for_backfill_reservation(ledger, *holder),
        Obstacle::Spread => for_spread(lease),
        Obstacle::Reserved(name) => for_reservation(name),
        Obstacle::Excluded(_) => FOR_EXCLUSION.into(),
        Obstacle::Spare(owner) => for_spare(owner),
        Obstacle::KeptCpus => FOR_KEPT_CPUS.into(),
        Obstacle::Share { key, .. } => format!("raise `users.{}.{key}`", lease.user),
        Obstacle::Throttle(_) => {
            let array =
                lease.job.as_ref().and_then(|job| job.throttle()).map_or(lease.id, |(array, _)| array);
            format!("run `gpulease update {array} --throttle N`, with a higher number")
        }
        Obstacle::Limit { queue, .. } | Obstacle::Behind { ceiling: Ceiling::Limit(queue), .. } => {
            format!("raise `queues.{queue}.limit`")
        }
        Obstacle::Budget { queue, .. } => format!("raise `queues.{queue}.budget`"),
        Obstacle::Reserve { class, .. } | Obstacle::Behind { ceiling: Ceiling::Reserve(class), .. } => {
            format!("lower `classes.{class}.reserve`, or lend it with `lend` and `lend_grace`")
        }
        Obstacle::Pinned { queue } => {
            format!("raise `queues.{queue}.guarantee`, or make the class `preemptible`")
        }
    };
    vec![remedy]
}

/// For what keeps `lease` off a node that has a free GPU.
pub fn for_rejection(
    ledger: &Ledger,
    lease: &Lease,
    rejection: &Rejection,
    shortage: Option<Shortage>,
) -> Vec<String> {
    let remedy = match (rejection, shortage) {
        (Rejection::ReservedForJob(holder), _) => return for_backfill_reservation(ledger, *holder),
        (Rejection::OutOfService, _) | (_, Some(Shortage::GpusInService)) => {
            "bring hardware back into service; `gpulease health` and `gpulease nodes` say what is out".into()
        }
        (_, Some(Shortage::Agent)) => {
            format!("start agents that can run the jobs of {} on the idle nodes", lease.user)
        }
        (_, Some(Shortage::GpuMode)) => "change the `mode` in the `[[gpus]]` table of the idle GPUs".into(),
        (_, Some(Shortage::GpusWithoutOutsiders)) => {
            "stop the processes that use GPUs outside gpulease, or raise `health.max_outside`".into()
        }
        (Rejection::Busy, Some(Shortage::Gpus)) if !ledger.policy().sharing.defragment => {
            "set `defragment = true`, which moves small jobs if they fit elsewhere".into()
        }
        // Only the request itself, or other hardware, would change these.
        (Rejection::Unsuitable | Rejection::Busy | Rejection::TooManyJobs, _) => return Vec::new(),
        (Rejection::OutsideQueue(queue), _) => format!("add the idle nodes to `queues.{queue}.nodes`"),
        (Rejection::Spread, _) => for_spread(lease),
        (Rejection::Reserved(name), _) => for_reservation(name),
        (Rejection::Excluded, _) => FOR_EXCLUSION.into(),
        (Rejection::Spare(owner), _) => for_spare(owner),
        (Rejection::KeptForGpus, _) => FOR_KEPT_CPUS.into(),
    };
    vec![remedy]
}

const FOR_EXCLUSION: &str = "shorten `health.avoid` and `health.black_hole_hold`";
const FOR_KEPT_CPUS: &str = "lower `cpus_per_gpu`";

fn for_spread(lease: &Lease) -> String {
    match lease.request.spread {
        true => format!("ask {} to submit without --spread", lease.user),
        false => format!("set `users.{}.spread = false`", lease.user),
    }
}

fn for_spare(owner: &SpareOwner) -> String {
    let fewer = match owner {
        SpareOwner::Job(_) => "recovery.max_spares".into(),
        SpareOwner::Pool(name) => format!("spares.{name}.size"),
    };
    format!("raise `recovery.spare_grace`, which lends spares to more jobs, or lower `{fewer}`")
}

fn for_reservation(name: &Name) -> String {
    format!("end `reservations.{name}`, or add to its `users`")
}

fn for_backfill_reservation(ledger: &Ledger, holder: LeaseId) -> Vec<String> {
    let Some(holder) = ledger.lease(holder) else { return Vec::new() };
    let is_never_due = holder.backfill_reservation().is_some_and(|claim| claim.due == Time::NEVER);
    let remedies = [
        (!ledger.policy().sharing.lend_gathered).then(|| {
            "set `lend_gathered = true`, which lends the kept GPUs to jobs that can be preempted".into()
        }),
        is_never_due.then(|| {
            "set `classes.training.time_limit`, so that later reservations come due and short jobs can backfill"
                .into()
        }),
        holder
            .job
            .as_ref()
            .map(|_| format!("run `gpulease pause {}`, which frees what is kept for it", holder.id)),
    ];
    remedies.into_iter().flatten().collect()
}
