//! What a job asks for in order to outlive hangs and faults, and what it shows of them.

use crate::model::{
    Hang, Invalid, Lease, NodeName, Phase, ProcessState, Restarts, Span, SpareOwner, Stall, Time, Timeline,
    limits,
};
use crate::wire::{api, within};

pub(super) fn stall_from(sent: &api::Stall) -> Result<Stall, Invalid> {
    let span = |field, ms: Option<u64>| {
        ms.map(|ms| within(field, Span::millis(ms), limits::LEAST_STALL, limits::MAX_TERM)).transpose()
    };
    Ok(Stall { limit: span("stall", sent.limit_ms)?, start: span("stall-start", sent.start_ms)? })
}

pub(super) fn spares_from(call: &api::SubmitJobRequest, nodes: u32) -> Result<Option<u32>, Invalid> {
    let problem = match within("spares", call.spares, 0, limits::SPARES)? {
        0 => return Ok(None),
        _ if nodes < 2 => "is for a job on several nodes; a job that loses its only node is requeued",
        _ if call.no_requeue => "cannot go with no-requeue, since a job starts again to use a spare",
        spares => return Ok(Some(spares)),
    };
    Err(Invalid::new("spares", problem))
}

pub(super) fn stall_to(stall: Stall) -> api::Stall {
    api::Stall { limit_ms: stall.limit.map(Span::as_millis), start_ms: stall.start.map(Span::as_millis) }
}

pub fn spare_to(owner: &SpareOwner, node: &NodeName, is_ready: bool) -> api::Spare {
    let (job, pool) = match owner {
        SpareOwner::Job(id) => (Some(*id), None),
        SpareOwner::Pool(name) => (None, Some(name.to_string())),
    };
    api::Spare { node: node.to_string(), job, pool, is_ready }
}

pub(in crate::wire) fn timeline_to(timeline: &Timeline) -> api::Timeline {
    let ends =
        timeline.stretches.iter().skip(1).map(|next| next.from_unix_ms).chain([timeline.until_unix_ms]);
    let stretches = timeline.stretches.iter().zip(ends).map(|(stretch, end)| api::Stretch {
        phase: stretch.phase.as_str().into(),
        from_unix_ms: stretch.from_unix_ms,
        length_ms: end.saturating_sub(stretch.from_unix_ms),
    });
    api::Timeline {
        kept_ms: timeline.total_ms(Phase::Kept),
        redone_ms: timeline.total_ms(Phase::Redone),
        detection_ms: timeline.total_ms(Phase::Detection),
        waiting_ms: timeline.total_ms(Phase::Waiting),
        restart_ms: timeline.total_ms(Phase::Restart),
        stretches: stretches.collect(),
    }
}

fn hang_to(hang: &Hang) -> api::Hang {
    let ranks = hang.ranks.iter().map(|(node, rank)| api::HungRank {
        rank: rank.rank,
        node: node.to_string(),
        state: match rank.state {
            ProcessState::Sleeping => "sleeping",
            ProcessState::Running => "running",
            ProcessState::Blocked => "blocked",
            ProcessState::Stopped => "stopped",
        }
        .into(),
        step: rank.step,
        quiet_ms: rank.quiet.map(Span::as_millis),
        frame: rank.frame.as_ref().map(ToString::to_string),
        collective: rank.collective,
    });
    api::Hang {
        attempt: hang.attempt,
        diagnosis: hang.diagnosis.summary.to_string(),
        rank: hang.diagnosis.rank,
        node: hang.diagnosis.node.as_ref().map(ToString::to_string),
        ranks: ranks.collect(),
    }
}

/// Absent unless the job is watched. `spares` are its own, each with whether it is ready.
pub(in crate::wire) fn recovery_to(
    lease: &Lease,
    spares: &[(NodeName, bool)],
    now: Time,
) -> Option<api::Recovery> {
    let job = lease.job.as_deref().filter(|_| lease.is_watched())?;
    let none = Restarts::default();
    let restarts = job.restarts.as_deref().unwrap_or(&none);
    let observed = job.observed().filter(|_| lease.is_running());
    let avoided = restarts.avoided.iter().filter(|avoid| avoid.until > now && lease.outcome().is_none());
    let avoided = avoided.map(|avoid| api::AvoidedNode {
        node: avoid.node.to_string(),
        left_ms: (avoid.until - now).as_millis(),
    });
    let owner = SpareOwner::Job(lease.id);
    Some(api::Recovery {
        restarts_in_place: restarts.in_place,
        replaced_nodes: restarts.replaced_nodes,
        hangs: restarts.hangs,
        last_hang: restarts.last_hang.as_deref().map(hang_to),
        quiet_since_unix_ms: observed.and_then(|observed| observed.quiet_since_unix_ms),
        slow_node: observed.and_then(|observed| observed.slow_node.as_ref()).map(|slow| api::SlowNode {
            node: slow.node.to_string(),
            step_ms: slow.step.as_millis(),
            usual_step_ms: slow.usual_step.as_millis(),
        }),
        avoided: avoided.collect(),
        wanted_spares: job.spec.spares.unwrap_or(0),
        spares: spares.iter().map(|(node, is_ready)| spare_to(&owner, node, *is_ready)).collect(),
        kept: lease.kept().map(|kept| api::KeptNodes {
            nodes: lease.slices().iter().map(|slice| slice.node.to_string()).collect(),
            missing: lease.missing_nodes(),
            left_ms: (kept.until - now).as_millis(),
        }),
    })
}

impl api::Timeline {
    /// Each cause of lost time by its name in [`api::Stretch`], with its milliseconds.
    pub fn losses(&self) -> [(&'static str, u64); 4] {
        [
            (Phase::Detection, self.detection_ms),
            (Phase::Waiting, self.waiting_ms),
            (Phase::Restart, self.restart_ms),
            (Phase::Redone, self.redone_ms),
        ]
        .map(|(phase, ms)| (phase.as_str(), ms))
    }

    /// All the time since the job's first start that did not go into kept work.
    pub fn lost_ms(&self) -> u64 {
        self.losses().iter().map(|(_, ms)| ms).sum()
    }
}
