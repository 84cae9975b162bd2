//! Says why a lease waits, stops or ended.

use std::sync::Arc;

use crate::ledger::Ledger;
use crate::model::{
    Claim, Gpu, Job, Lease, LeaseView, NodeName, Outcome, Pause, Reason, Shape, Span, State, Time, count,
};
use crate::schedule::place::filter;
use crate::schedule::quota::caps;
use crate::schedule::{Candidate, Obstacle, spares};

/// `lease` as it stands in `ledger`, with its reason.
pub fn view(ledger: &Ledger, lease: &Arc<Lease>) -> LeaseView {
    let reason =
        lease.job.as_ref().and_then(|job| of_job(ledger, lease, job)).or_else(|| of_lease(ledger, lease));
    let mut nodes =
        lease.last_grant().into_iter().flat_map(|grant| &grant.slices).filter_map(|it| ledger.node(&it.node));
    LeaseView {
        lease: lease.clone(),
        now: ledger.now(),
        reason,
        is_simulated: nodes.any(|it| it.node.simulated),
        queue: ledger.queue_of(lease).clone(),
        open_charge: ledger.open_charge(lease),
        unix_ms: ledger.unix_ms(),
        spares: spares::readiness(ledger, &crate::model::SpareOwner::Job(lease.id)).collect(),
        effective_priority: ledger.rules().effective_priority_of(lease),
        is_cluster_recovering: ledger.recovery().is_some(),
    }
}

fn of_job(ledger: &Ledger, lease: &Lease, job: &Job) -> Option<Reason> {
    let at_work =
        || lease.slices().iter().map(|it| &it.node).filter(|node| !job.progress.gone.contains(*node));
    let is_silent = |node: &&NodeName| {
        ledger.node(node).and_then(|it| it.session.as_ref()).is_some_and(|it| it.is_silent)
    };
    let silent = || at_work().find(is_silent).map(|node| format!("node {node} is silent"));
    let public = match &lease.state {
        State::Queued { .. } if let (Some(pause), None) = (&job.pause, &job.pending_termination) => {
            Some(match pause {
                Pause::By(user) if let Some((array, _)) = job.array => {
                    format!("paused by {user}; `gpulease resume {}` lets its array go on", array.first)
                }
                Pause::By(user) => format!("paused by {user}; `gpulease resume {}` lets it go on", lease.id),
                Pause::InDoubt => format!(
                    "paused: it has run since the backup that the cluster was restored from; `gpulease resume {}` runs it again",
                    lease.id
                ),
                Pause::OverLease => {
                    let figures = job.past.last().map_or(String::new(), |last| last.ending.to_string());
                    format!(
                        "paused: {figures}; `gpulease resume {} --gpu-memory SIZE` lets it go on",
                        lease.id
                    )
                }
            })
        }
        State::Queued { .. } if let (Some(begin), None) = (job.begin_unix_ms, &job.pending_termination) => {
            let left = rounded(Span::millis(begin.saturating_sub(ledger.unix_ms())));
            Some(format!("waiting for its begin time, in {left}"))
        }
        State::Queued { .. } if let Some(first) = job.awaits.first() => Some(format!("waiting for {first}")),
        State::Queued { .. } if job.pending_termination.is_none() => None,
        State::Running { .. } => silent().or_else(|| flags(ledger, job)),
        State::Stopping { notice, .. } => {
            let left = notice.left(ledger.now());
            let then = silent().or_else(|| match left {
                Span(0) => at_work().next().map(|node| format!("waiting for its processes on {node} to die")),
                _ => Some(format!("killed in {}", rounded(left))),
            });
            Some(format!("{}; {}", job.pending_termination.as_ref().unwrap_or(&notice.cause), then?))
        }
        State::Queued { .. } | State::Ended { .. } => match &job.pending_termination {
            Some(cause) => Some(cause.to_string()),
            None => return job.past.last().map(|last| Reason::public("").after(last)),
        },
    };
    public.map(Reason::public)
}

/// What is amiss with a job that runs on.
fn flags(ledger: &Ledger, job: &Job) -> Option<String> {
    let observed = job.observed()?;
    let quiet = observed.quiet_since_unix_ms.map(|since| {
        let span = Span::secs(ledger.unix_ms().saturating_sub(since) / 1_000);
        format!("quiet: it has made no progress for {span}, and may have hung")
    });
    quiet.or_else(|| {
        let slow = observed.slow_node.as_ref()?;
        let (step, usual) = (Span::millis(slow.step.as_millis()), Span::millis(slow.usual_step.as_millis()));
        Some(format!("node {} is slow: a step takes {step} there, and {usual} on the others", slow.node))
    })
}

fn of_lease(ledger: &Ledger, lease: &Lease) -> Option<Reason> {
    let public = match &lease.state {
        State::Queued { .. } if let (Some(kept), missing @ 1..) = (lease.kept(), lease.missing_nodes()) => {
            let (own, left) = (count(lease.slices().len(), "node"), rounded(kept.until - ledger.now()));
            let text =
                format!("it keeps {own}, and waits {left} at most for {}", count(missing, "replacement"));
            return Some(after_requeue(lease, text));
        }
        State::Queued { .. } if let Some(claim) = lease.claim() => {
            return Some(after_requeue(lease, awaited(ledger, claim)));
        }
        State::Queued { .. } => return Some(of_pending(ledger, lease, &likely_obstacle(ledger, lease))),
        State::Running { .. } if lease.job.is_none() && ledger.recovery().is_some() => {
            Some("its GPUs must not be used until the cluster has recovered".into())
        }
        State::Running { .. } => {
            let after = ledger.policy().devices.idle_after.filter(|_| lease.is_idle())?;
            Some(format!("its GPUs have been idle for {after}, so it is the first to be preempted"))
        }
        State::Stopping { notice, .. } => {
            Some(format!("{}; evicted in {}", notice.cause, rounded(notice.evict_at - ledger.now())))
        }
        State::Ended { outcome: Outcome::Expired, .. } => {
            Some(format!("not renewed for {}", lease.request.ttl))
        }
        State::Ended { notice, .. } => notice.as_ref().map(|notice| notice.cause.to_string()),
    };
    public.map(Reason::public)
}

/// What the quotas and the filters say. Unlike `why`, it does not search a large fleet.
fn likely_obstacle(ledger: &Ledger, lease: &Lease) -> Obstacle {
    let candidate = Candidate::of(ledger, lease);
    let by_quota = || {
        let by_model = candidate.by_model();
        let obstacles: Option<Vec<_>> =
            by_model.iter().map(|way| caps::check(way, &way.gpus()).err()).collect();
        obstacles?.into_iter().next()
    };
    let by_filter = || {
        let excluded = candidate.avoided_places().filter_map(|avoid| ledger.node(&avoid.node));
        excluded
            .chain(searched(ledger, &candidate.shape))
            .find_map(|state| filter::obstacle_on(&candidate, state))
    };
    caps::check_throttle(ledger, lease).err().or_else(by_quota).or_else(by_filter).unwrap_or(Obstacle::NoRoom)
}

pub(crate) fn of_pending(ledger: &Ledger, lease: &Lease, obstacle: &Obstacle) -> Reason {
    let mut text = obstacle.describe(ledger, &lease.user, &lease.request.shape);
    if let Some(claim) = lease
        .backfill_reservation()
        .filter(|_| obstacle.is_about_resources() && !matches!(obstacle, Obstacle::Excluded(_)))
    {
        let nodes = match claim.slices.as_slice() {
            [only] => only.node.to_string(),
            all => count(all.len(), "node"),
        };
        let due = match claim.due {
            Time::NEVER => ", where some work has no time limit".into(),
            due => format!(", due in {}", rounded(due - ledger.now())),
        };
        text = format!(
            "{} yet; it has a backfill reservation on {nodes}{due}",
            Obstacle::NoRoom.describe(ledger, &lease.user, &lease.request.shape)
        );
    } else if matches!(obstacle, Obstacle::NoRoom | Obstacle::Spread) {
        let with_nodes = ledger.rules().nearest_with_nodes(lease);
        text.extend(with_nodes.map(|queue| format!(" on the nodes of queue {queue}")));
        text += &out_of_service(&Candidate::of(ledger, lease))
            .or_else(|| set_aside(ledger, lease))
            .unwrap_or_default();
    }
    Reason { obstacle: Some(obstacle.word()), ..after_requeue(lease, text) }
}

fn after_requeue(lease: &Lease, public: String) -> Reason {
    match lease.job.as_ref().and_then(|job| job.past.last()) {
        Some(last) => Reason::public(public).after(last),
        None => Reason::public(public),
    }
}

/// Names the pending job that has a backfill reservation on a node that passes the filters otherwise.
fn set_aside(ledger: &Ledger, lease: &Lease) -> Option<String> {
    let candidate = Candidate::of(ledger, lease);
    let usable =
        searched(ledger, &candidate.shape).filter(|state| filter::rejection(&candidate, state).is_none());
    let backfill = usable.flat_map(|state| ledger.backfills(state)).next()?;
    Some(format!("; {} has a backfill reservation for what is free", backfill.label()))
}

/// The nodes that a hint may be about. A large fleet is not searched for one.
fn searched<'a>(
    ledger: &'a Ledger,
    shape: &Shape,
) -> impl Iterator<Item = &'a crate::ledger::NodeState> + use<'a> {
    const MOST_SEARCHED: usize = 64;
    let most = if !shape.is_pinned() && ledger.node_count() <= MOST_SEARCHED { MOST_SEARCHED } else { 0 };
    let named = shape.named_nodes().take(MOST_SEARCHED).filter_map(|name| ledger.node(name));
    let all = named.chain(ledger.nodes("").take(most));
    all.filter(|state| shape.selects(&state.node)).collect::<Vec<_>>().into_iter()
}

/// Something that might have served the candidate, and cannot.
fn out_of_service(candidate: &Candidate<'_>) -> Option<String> {
    let shape = &candidate.shape;
    searched(candidate.ledger, shape).filter(|state| candidate.queue_barring(&state.node).is_none()).find_map(
        |state| {
            let (name, mut gpus) =
                (&state.node.name, state.node.gpus.iter().filter(|gpu| shape.accepts(&gpu.kind)));
            (gpus.clone().count() >= shape.gpus.devices()).then_some(())?;
            let of_gpu = |gpu: &Gpu| match gpu.why_out() {
                Some(why) => Some(format!("; GPU {name}/{}: {why}", gpu.index)),
                None if gpu.terms.is_intruded || (gpu.terms.outside.0 > 0 && shape.gpus.is_share()) => Some(
                    format!("; GPU {name}/{} has {} in use outside gpulease", gpu.index, gpu.terms.outside),
                ),
                None => None,
            };
            match (&state.session, &state.out) {
                (_, Some(why)) => Some(format!("; node {name} is {why}")),
                (Some(session), _) if session.is_silent => Some(format!("; node {name} is silent")),
                (Some(session), _) if let Some(problem) = &session.problem => {
                    Some(format!("; node {name} is blocked: {problem}"))
                }
                _ if shape.gpus.devices() == 0 => None,
                _ => gpus.find_map(of_gpu),
            }
        },
    )
}

fn awaited(ledger: &Ledger, claim: &Claim) -> String {
    const MOST_NAMED: usize = 8;
    let nodes = claim.slices.iter().filter_map(|slice| ledger.node(&slice.node));
    let in_the_way =
        |lease: &&Arc<Lease>| lease.notice_to_leave().is_some_and(|notice| notice.evict_at <= claim.due);
    let mut ids: Vec<_> =
        nodes.flat_map(|node| ledger.holders(node)).filter(in_the_way).map(|l| l.id).collect();
    ids.sort_unstable();
    ids.dedup();
    let whom = match ids.as_slice() {
        [] if claim.kept.is_some() => return "it restarts in place".into(),
        [id] => ledger.label(*id),
        [_, _, ..] if ids.len() <= MOST_NAMED => {
            format!(
                "{}s {}",
                ledger.noun_for(&ids),
                ids.iter().map(u64::to_string).collect::<Vec<_>>().join(", ")
            )
        }
        _ => ledger.counted(&ids),
    };
    format!("waiting for {whom} to stop, {} at most", rounded(claim.due - ledger.now()))
}

/// Up to a whole second.
pub(crate) fn rounded(span: Span) -> Span {
    Span::secs(span.0.div_ceil(Span::secs(1).0))
}
