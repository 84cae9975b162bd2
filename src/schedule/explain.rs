//! Says why a lease waits, stops or ended.

use std::sync::Arc;

use super::{Seeker, share};
use crate::ledger::Ledger;
use crate::model::{
    Attempt, Cause, Claim, Job, Lease, LeaseView, Name, Outcome, Ppm, Shape, Span, State, count,
};

/// What keeps a request from being granted now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NoRoom,
    /// There is room, but beside another lease of the same user.
    Spread,
    Share {
        used: Ppm,
        limit: Ppm,
    },
    /// So many of its array are running already.
    Throttle(u32),
}

impl Obstacle {
    pub fn describe(self, user: &Name, shape: &Shape) -> String {
        match self {
            Obstacle::NoRoom => format!("no room for {shape}"),
            Obstacle::Throttle(most) => format!("its array runs at most {most} at a time"),
            Obstacle::Spread => format!("no room for {shape} away from {user}'s other leases (spread)"),
            Obstacle::Share { used, limit } => {
                format!("{user} has {}, and max_share allows {limit}", count(used, "GPU"))
            }
        }
    }
}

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
        queue: ledger.rules().branch_of(lease).name.clone(),
        strength: ledger.rules().strength_of(lease),
    }
}

fn of_job(ledger: &Ledger, lease: &Lease, job: &Job) -> Option<String> {
    let at_work =
        || lease.slices().iter().map(|it| &it.node).filter(|node| !job.progress.gone.contains(*node));
    let is_silent =
        |node: &&Name| ledger.node(node).and_then(|it| it.session.as_ref()).is_some_and(|it| it.is_silent);
    let silent = || at_work().find(is_silent).map(|node| format!("node {node} is silent"));
    match &lease.state {
        State::Queued { .. } if let Some(first) = job.awaits.first() => Some(format!("waiting for {first}")),
        State::Queued { .. } if job.doom.is_none() => {
            let now = match share::check_throttle(ledger, lease) {
                Ok(()) => of_lease(ledger, lease)?,
                Err(obstacle) => obstacle.describe(&lease.user, &lease.request.shape),
            };
            Some(job.past.last().map_or(now.clone(), |last| format!("requeued ({last}); {now}")))
        }
        State::Running { .. } => silent(),
        State::Stopping { notice, .. } => {
            let left = notice.left(ledger.now());
            let then = silent().or_else(|| match left {
                Span(0) => at_work().next().map(|node| format!("waiting for its processes on {node} to die")),
                _ => Some(format!("killed in {}", rounded(left))),
            });
            Some(format!("{}; {}", job.doom.as_ref().unwrap_or(&notice.cause), then?))
        }
        State::Queued { .. } | State::Ended { .. } => {
            job.doom.as_ref().map(Cause::to_string).or_else(|| job.past.last().map(Attempt::to_string))
        }
    }
}

fn of_lease(ledger: &Ledger, lease: &Lease) -> Option<String> {
    match &lease.state {
        State::Queued { claim: Some(claim), .. } => Some(awaited(ledger, claim)),
        State::Queued { claim: None, .. } => {
            let (seeker, shape) = (Seeker::of(ledger, lease), &lease.request.shape);
            // Any amount of GPU memory is some part of a GPU.
            let least = Ppm(shape.least_gpus().0.max(shape.gpus.devices().min(1) as u64));
            let otherwise = if seeker.spread { Obstacle::Spread } else { Obstacle::NoRoom };
            let obstacle = share::check(ledger, &seeker, least).err();
            let hint = obstacle.is_none().then(|| out_of_service(ledger, shape)).flatten();
            Some(obstacle.unwrap_or(otherwise).describe(&lease.user, shape) + &hint.unwrap_or_default())
        }
        State::Running { .. } => None,
        State::Stopping { notice, .. } => {
            Some(format!("{}; evicted in {}", notice.cause, rounded(notice.evict_at - ledger.now())))
        }
        State::Ended { outcome: Outcome::Expired, .. } => {
            Some(format!("not renewed for {}", lease.request.ttl))
        }
        State::Ended { notice, .. } => notice.as_ref().map(|notice| notice.cause.to_string()),
    }
}

/// Something that might have served `shape`, and cannot. A large fleet is not searched for it.
fn out_of_service(ledger: &Ledger, shape: &Shape) -> Option<String> {
    const MOST_SEARCHED: usize = 64;
    let searched =
        if shape.node.is_none() && ledger.node_count() <= MOST_SEARCHED { MOST_SEARCHED } else { 0 };
    let mut nodes =
        shape.node.iter().filter_map(|name| ledger.node(name)).chain(ledger.nodes("").take(searched));
    nodes.find_map(|state| {
        let (name, mut gpus) =
            (&state.node.name, state.node.gpus.iter().filter(|gpu| shape.accepts(&gpu.kind)));
        match state.session.as_ref().filter(|_| gpus.clone().count() >= shape.gpus.devices())? {
            session if session.is_silent => Some(format!("; node {name} is silent")),
            session if let Some(problem) = &session.problem => {
                Some(format!("; node {name} is blocked: {problem}"))
            }
            _ if shape.gpus.devices() == 0 => None,
            _ => gpus.find_map(|gpu| Some(format!("; GPU {name}/{}: {}", gpu.index, gpu.fault.as_ref()?))),
        }
    })
}

fn awaited(ledger: &Ledger, claim: &Claim) -> String {
    const MOST_NAMED: usize = 8;
    let nodes = claim.slices.iter().filter_map(|slice| ledger.node(&slice.node));
    let in_the_way = |lease: &&Arc<Lease>| lease.notice().is_some_and(|notice| notice.evict_at <= claim.due);
    let mut ids: Vec<_> =
        nodes.flat_map(|node| ledger.holders(node)).filter(in_the_way).map(|l| l.id).collect();
    ids.sort_unstable();
    ids.dedup();
    let whom = match ids.as_slice() {
        [id] => format!("lease {id}"),
        [_, _, ..] if ids.len() <= MOST_NAMED => {
            format!("leases {}", ids.iter().map(u64::to_string).collect::<Vec<_>>().join(", "))
        }
        _ => count(ids.len(), "lease"),
    };
    format!("waiting for {whom} to stop, {} at most", rounded(claim.due - ledger.now()))
}

/// Up to a whole second.
fn rounded(span: Span) -> Span {
    Span::secs(span.0.div_ceil(Span::secs(1).0))
}
