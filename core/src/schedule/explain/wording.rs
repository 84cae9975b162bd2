//! The words for what the filters and the preemption rules have returned.

use super::reason::rounded;
use crate::ledger::Ledger;
use crate::model::{Lease, Right, UserName};
use crate::schedule::place::filter::{Rejection, Shortage};
use crate::schedule::preempt::rules::Shield;

/// A row of the table in `why`.
pub fn rejection(
    ledger: &Ledger,
    rejection: &Rejection,
    shortage: Option<Shortage>,
    user: &UserName,
) -> String {
    let lack = match shortage {
        Some(Shortage::ExcludedNode) => "in its --exclude",
        Some(Shortage::OtherNode) => "another node was asked for",
        Some(Shortage::Agent) => "no agent that can run it",
        Some(Shortage::Label) => "lacks the label of --within",
        Some(Shortage::GpuKind) => "no GPU of the kind asked for",
        Some(Shortage::GpuMode) => "its GPUs are shared in another mode",
        Some(Shortage::Gpus) if *rejection == Rejection::Busy => "too few GPUs",
        Some(Shortage::Gpus) => "too few GPUs, or too small",
        Some(Shortage::GpusInService) => "GPUs out of service",
        Some(Shortage::GpusWithoutOutsiders) => "GPUs in use outside gpulease",
        Some(Shortage::Cpus) => "too few CPUs",
        Some(Shortage::Memory) | None => "too little memory",
    };
    match rejection {
        Rejection::OutsideQueue(queue) => format!("not among the nodes of queue {queue}"),
        Rejection::Unsuitable => lack.into(),
        Rejection::OutOfService => "out of service".into(),
        Rejection::Busy => format!("{lack} free"),
        Rejection::TooManyJobs => "it runs as many jobs as a node may, in all or of one user".into(),
        Rejection::Spread => format!("{user} has another lease there (spread)"),
        Rejection::Reserved(name) => format!("in reservation {name}"),
        Rejection::Excluded => "it or jobs like it have just failed there".into(),
        Rejection::ReservedForJob(id) => format!("in the backfill reservation of {}", ledger.label(*id)),
        Rejection::Spare(owner) => format!("a spare of {owner}"),
        Rejection::KeptForGpus => "its free CPUs or memory are kept for its free GPUs".into(),
    }
}

/// To follow a pending job's reason: the job has `right` against `other`, and `shield` protects `other`.
pub fn shield(ledger: &Ledger, other: &Lease, right: Right, shield: Shield) -> String {
    let other_name = other.label();
    let protection = match shield {
        Shield::MinRun(until) => {
            let (left, min_run) = (rounded(until - ledger.now()), ledger.policy().sharing.min_run);
            return format!("; it may preempt {other_name} in {left}, after min_run of {min_run}");
        }
        Shield::Class => "its class cannot be preempted".into(),
        Shield::MaxPreemptions => "it has reached max_preemptions".into(),
        Shield::Reserve => "the reserve of its class covers it".into(),
        Shield::Guarantee => {
            format!("a guarantee of queue {} or above covers it", ledger.rules().queue_node_of(other).name)
        }
        Shield::AgedPast => "ageing has let it go first".into(),
        Shield::Cycle => "preempting it could start a cycle of preemptions".into(),
    };
    let basis = match right {
        Right::Priority => "has a lower priority",
        Right::Guarantee => "borrows GPUs that are guaranteed to this queue",
        Right::Reserve => "borrows the reserve of this class",
        Right::Loan => "borrows the backfill reservation",
        Right::Defragment => "could move elsewhere",
        Right::Spare => "borrows a spare",
        Right::Idle => "is idle",
    };
    format!("; {other_name} {basis}, but {protection}")
}
