//! What keeps a request from being granted now.

use super::quota::caps::Ceiling;
use crate::ledger::Ledger;
use crate::model::{
    Budget, GpuTime, LeaseId, Name, NodeName, Ppm, Quota, Shape, SpareOwner, UserName, count,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NoRoom,
    /// Resources are free, but only beside another lease of the same user.
    Spread,
    /// Resources are free, but they are in the backfill reservation of this pending job.
    ReservedForJob(LeaseId),
    /// Resources are free, but only on the nodes of this reservation.
    Reserved(Name),
    /// Resources are free on this node, where the job or similar ones have just failed.
    Excluded(NodeName),
    /// Resources are free, but they are a spare that is not lent to such a job.
    Spare(SpareOwner),
    /// There are CPUs, but free GPUs need them.
    KeptCpus,
    Share {
        used: Ppm,
        limit: Ppm,
        /// `max_share` or `max_gpus`.
        key: &'static str,
    },
    /// So many of its array are running already.
    Throttle(u32),
    Limit {
        queue: Name,
        model: Option<Name>,
        used: Ppm,
        asked: Ppm,
        limit: Ppm,
    },
    /// It would leave too little of a quota for this earlier pending job.
    Behind {
        ceiling: Ceiling,
        lease: LeaseId,
    },
    Budget {
        queue: Name,
        spent: GpuTime,
        budget: Budget,
    },
    Reserve {
        class: Name,
        model: Option<Name>,
        reserve: Ppm,
    },
    Pinned {
        queue: Name,
    },
}

impl Obstacle {
    /// Whether more free resources would remove it. The others are quotas.
    pub fn is_about_resources(&self) -> bool {
        use Obstacle::*;
        matches!(self, NoRoom | Spread | ReservedForJob(_) | Reserved(_) | Excluded(_) | Spare(_) | KeptCpus)
    }

    /// Whether preempting others could remove it.
    pub fn may_yield_to_a_claim(&self) -> bool {
        self.keeps_its_turn() && !matches!(self, Obstacle::KeptCpus | Obstacle::Excluded(_))
    }

    /// Whether later jobs must leave something to a job that it holds back.
    pub fn keeps_its_turn(&self) -> bool {
        self.is_about_resources() || matches!(self, Obstacle::Limit { .. } | Obstacle::Reserve { .. })
    }

    /// For programs, which depend on these words.
    pub fn word(&self) -> &'static str {
        match self {
            Obstacle::NoRoom | Obstacle::Spread | Obstacle::Spare(_) | Obstacle::KeptCpus => "resources",
            Obstacle::ReservedForJob(_) | Obstacle::Behind { .. } => "behind",
            Obstacle::Reserved(_) => "reservation",
            Obstacle::Excluded(_) => "excluded",
            Obstacle::Share { .. } => "user_limit",
            Obstacle::Throttle(_) => "throttle",
            Obstacle::Limit { .. } => "queue_limit",
            Obstacle::Budget { .. } => "budget",
            Obstacle::Reserve { .. } => "class_reserve",
            Obstacle::Pinned { .. } => "guaranteed",
        }
    }

    pub fn describe(&self, ledger: &Ledger, user: &UserName, shape: &Shape) -> String {
        match self {
            Obstacle::NoRoom => format!("not enough free resources for {shape}"),
            Obstacle::Throttle(most) => format!("its array runs at most {most} at a time"),
            Obstacle::Spread => {
                format!("not enough free resources for {shape} away from {user}'s other leases (spread)")
            }
            Obstacle::ReservedForJob(id) => {
                format!(
                    "not enough free resources for {shape} outside the backfill reservation of {}, which it could delay",
                    ledger.label(*id)
                )
            }
            Obstacle::Reserved(name) => {
                format!("not enough free resources for {shape} outside reservation {name}")
            }
            Obstacle::Excluded(node) => {
                format!(
                    "not enough free resources for {shape} but on {node}, where it or jobs like it have just failed"
                )
            }
            Obstacle::Spare(owner) => format!(
                "not enough free resources for {shape} outside the spares of {owner}, which are lent only to \
                 submitted jobs with a grace of {} at most",
                ledger.policy().recovery().spare_grace
            ),
            Obstacle::KeptCpus => {
                format!(
                    "not enough free resources for {shape} beside the CPUs (cpus_per_gpu) and memory that free GPUs need"
                )
            }
            Obstacle::Share { used, limit, key } => {
                format!("{user} has {}, and {key} allows {limit}", count(used, "GPU"))
            }
            Obstacle::Limit { queue, model, used, asked, limit } => {
                let limit = Quota::describe(model.as_ref(), *limit);
                format!("queue {queue} has {used} of its limit of {limit}, and this needs {asked} more")
            }
            Obstacle::Behind { ceiling: Ceiling::Limit(queue), lease } => {
                format!(
                    "{} is ahead of it, and needs what is left of the limit of queue {queue}",
                    ledger.label(*lease)
                )
            }
            Obstacle::Behind { ceiling: Ceiling::Reserve(class), lease } => {
                format!(
                    "{} is ahead of it, and needs what the reserve of class {class} leaves",
                    ledger.label(*lease)
                )
            }
            Obstacle::Budget { queue, spent, budget } => format!(
                "queue {queue} has used {spent} GPU-hours this {}, and its budget is {}",
                budget.period.as_str(),
                budget.gpu_time
            ),
            Obstacle::Reserve { class, model, reserve } => format!(
                "it would take from the {} reserved for class {class}, which are not lent to it",
                Quota::describe(model.as_ref(), *reserve)
            ),
            Obstacle::Pinned { queue } => format!(
                "it would use GPUs that are guaranteed to other queues than {queue}, and its class cannot be preempted to give them back"
            ),
        }
    }
}
