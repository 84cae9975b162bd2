//! The limits on how much a user, an array, a queue or work that will not yield may hold.

use super::guarantee;
use crate::ledger::Ledger;
use crate::model::{
    AccountOwner, Class, Gpus, Lease, Name, Ppm, QueueNode, Quota, Refusal, RefusalKind, Slice, UserName,
    count,
};
use crate::schedule::{Candidate, Obstacle};

/// The most GPUs that `user` may hold or claim, if the policy limits them, and the key that does.
fn most_for_user(ledger: &Ledger, user: &UserName) -> Option<(Ppm, &'static str)> {
    let share = ledger.policy().max_share_of(user);
    let by_share = (share < Ppm::WHOLE).then(|| (Ppm(share.0 * ledger.gpu_count() as u64), "max_share"));
    by_share.into_iter().chain(ledger.policy().max_gpus_of(user).map(|most| (most, "max_gpus"))).min()
}

/// Whether the candidate may have `more` GPUs now.
pub fn check(candidate: &Candidate<'_>, more: &Gpus) -> Result<(), Obstacle> {
    check_without(candidate, more, None)
}

/// With `gone`, as it will be once those and all that are under notice have left.
pub fn check_without(
    candidate: &Candidate<'_>,
    more: &Gpus,
    gone: Option<&[&Lease]>,
) -> Result<(), Obstacle> {
    if more.is_empty() || candidate.ignores_quotas {
        return Ok(());
    }
    let ledger = candidate.ledger;
    if let Some((limit, key)) = most_for_user(ledger, candidate.user) {
        let used = Ppm(ledger.usage(candidate.user).0 - Slice::total_gpus(candidate.claimed()).0);
        if used.0 + more.total().0 > limit.0 {
            return Err(Obstacle::Share { used, limit, key });
        }
    }
    for queue_node in ledger.rules().along(candidate.queue_node) {
        check_budget(ledger, queue_node)?;
        check_limit(candidate, queue_node, more, gone)?;
    }
    check_reserves(candidate, more, gone.unwrap_or_default())?;
    let is_pinned = ledger.rules().has_guarantees && !ledger.rules().is_preemptible(candidate.request);
    match is_pinned
        && candidate.claimed().is_empty()
        && !is_within_reserve(candidate, more)
        && guarantee::is_endangered(candidate, more)
    {
        true => Err(Obstacle::Pinned { queue: candidate.queue_node.name.clone() }),
        false => Ok(()),
    }
}

/// Whether the queues of `candidate` that are not `already` counting its `gpus` may have them now.
pub fn check_move(candidate: &Candidate<'_>, gpus: &Gpus, already: &QueueNode) -> Result<(), Obstacle> {
    let (ledger, rules) = (candidate.ledger, candidate.ledger.rules());
    for queue_node in rules.along(candidate.queue_node).filter(|it| !already.path.contains(&it.name)) {
        check_budget(ledger, queue_node)?;
        check_limit(candidate, queue_node, gpus, None)?;
    }
    match rules.has_guarantees && !rules.is_preemptible(candidate.request) && guarantee::owed(candidate) == 0
    {
        true => Err(Obstacle::Pinned { queue: candidate.queue_node.name.clone() }),
        false => Ok(()),
    }
}

fn check_budget(ledger: &Ledger, queue_node: &QueueNode) -> Result<(), Obstacle> {
    let Some(budget) = queue_node.queue.budget else { return Ok(()) };
    match ledger.meter(&AccountOwner::Queue(queue_node.name.clone())).this(budget.period) {
        spent if spent >= budget.gpu_time => {
            Err(Obstacle::Budget { queue: queue_node.name.clone(), spent, budget })
        }
        _ => Ok(()),
    }
}

fn check_limit(
    candidate: &Candidate<'_>,
    queue_node: &QueueNode,
    more: &Gpus,
    gone: Option<&[&Lease]>,
) -> Result<(), Obstacle> {
    if queue_node.queue.limit.is_empty() {
        return Ok(());
    }
    let ledger = candidate.ledger;
    let tally = ledger.tally(&AccountOwner::Queue(queue_node.name.clone()));
    let mut used = tally.staying.clone();
    used.shift_all(&ledger.gpus_in(candidate.claimed()), -1);
    match gone {
        None => used.shift_all(&tally.leaving, 1),
        Some(gone) => {
            let ours = gone
                .iter()
                .filter(|lease| ledger.rules().queue_node_of(lease).path.contains(&queue_node.name));
            ours.for_each(|lease| used.shift_all(&ledger.gpus_in(lease.slices()), -1));
        }
    }
    match queue_node
        .queue
        .limit
        .covering(more)
        .find(|&(model, limit)| used.of(model).0 + more.of(model).0 > limit.0)
    {
        Some((model, limit)) => Err(Obstacle::Limit {
            queue: queue_node.name.clone(),
            model: model.cloned(),
            used: used.of(model),
            asked: more.of(model),
            limit,
        }),
        None => Ok(()),
    }
}

/// A quota that small requests could keep so full that a large one never fits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ceiling {
    /// Of a queue.
    Limit(Name),
    /// What the reserve of a class leaves to work that it is not lent to.
    Reserve(Name),
}

impl Ceiling {
    /// Whether nobody has any of it.
    pub fn is_unused(&self, ledger: &Ledger) -> bool {
        match self {
            Ceiling::Limit(queue) => ledger.tally(&AccountOwner::Queue(queue.clone())).held.is_empty(),
            Ceiling::Reserve(class) => ledger.tally(&AccountOwner::Class(class.clone())).withheld.is_empty(),
        }
    }
}

/// Those that the candidate is under, and that could ever hold `gpus`.
pub fn ceilings(candidate: &Candidate<'_>, gpus: &Gpus) -> Vec<Ceiling> {
    let (ledger, rules) = (candidate.ledger, candidate.ledger.rules());
    let limits = rules.along(candidate.queue_node).filter(|queue_node| {
        let limit = &queue_node.queue.limit;
        !limit.is_empty() && limit.covering(gpus).all(|(model, most)| gpus.of(model) <= most)
    });
    let reserves = barred(candidate).filter(|(_, class)| {
        class
            .reserve
            .covering(gpus)
            .all(|(model, kept)| gpus.of(model).0 + kept.0 <= ledger.pool().of(model).0)
    });
    let limits = limits.map(|queue_node| Ceiling::Limit(queue_node.name.clone()));
    limits
        .chain(reserves.map(|(name, _)| Ceiling::Reserve(name.clone())))
        .filter(|_| !gpus.is_empty())
        .collect()
}

/// Whether `ours` would leave too little under `ceiling` for `theirs`.
pub fn crowds_out(candidate: &Candidate<'_>, ceiling: &Ceiling, ours: &Gpus, theirs: &Gpus) -> bool {
    let mut both = ours.clone();
    both.shift_all(theirs, 1);
    let checked = match ceiling {
        Ceiling::Limit(name) => {
            candidate.ledger.rules().queue(name).map(|it| check_limit(candidate, it, &both, None))
        }
        Ceiling::Reserve(_) => Some(check_reserves(candidate, &both, &[])),
    };
    matches!(checked, Some(Err(Obstacle::Limit { model, .. } | Obstacle::Reserve { model, .. })) if ours.of(model.as_ref()).0 > 0)
}

/// Whether a claim must still wait for leases under notice, to keep its queues within their limits.
pub fn awaits_leavers(candidate: &Candidate<'_>) -> bool {
    let ledger = candidate.ledger;
    ledger.rules().along(candidate.queue_node).filter(|queue_node| !queue_node.queue.limit.is_empty()).any(
        |queue_node| {
            let (tally, more) = (
                ledger.tally(&AccountOwner::Queue(queue_node.name.clone())),
                ledger.gpus_in(candidate.claimed()),
            );
            let mut limits = queue_node.queue.limit.covering(&more);
            limits.any(|(model, limit)| {
                tally.leaving.of(model).0 > 0 && tally.held.of(model).0 + more.of(model).0 > limit.0
            })
        },
    )
}

/// Whether the reserve of its class holds `more`.
pub fn is_within_reserve(candidate: &Candidate<'_>, more: &Gpus) -> bool {
    let class =
        candidate.ledger.rules().class_of(candidate.request).filter(|class| !class.reserve.is_empty());
    class.zip(candidate.request.class.clone()).is_some_and(|(class, name)| {
        !more.is_empty()
            && guarantee::is_within(
                &class.reserve,
                &candidate.ledger.tally(&AccountOwner::Class(name)).staying,
                more,
            )
    })
}

/// The classes whose reserve is not lent to the candidate.
fn barred<'a>(candidate: &Candidate<'a>) -> impl Iterator<Item = (&'a Name, &'a Class)> {
    let others = candidate
        .ledger
        .rules()
        .reserves()
        .filter(|(name, _)| candidate.request.class.as_ref() != Some(name));
    others.filter(|(_, class)| !(candidate.can_yield() && class.lends_for(candidate.grace)))
}

/// Work that would not give a reserve back must leave it whole.
fn check_reserves(candidate: &Candidate<'_>, more: &Gpus, gone: &[&Lease]) -> Result<(), Obstacle> {
    let ledger = candidate.ledger;
    for (name, class) in barred(candidate) {
        let mut taken = ledger.tally(&AccountOwner::Class(name.clone())).withheld.clone();
        let going =
            gone.iter().copied().chain(candidate.lease).filter(|lease| ledger.withholds(lease, name, class));
        going.for_each(|lease| taken.shift_all(&ledger.gpus_in(lease.slices()), -1));
        for (model, reserve) in class.reserve.covering(more) {
            let unused = |(other, class): (&Name, &Class)| {
                let used = if other == name {
                    Ppm(0)
                } else {
                    ledger.tally(&AccountOwner::Class(other.clone())).staying.of(model)
                };
                class.reserve.amount(model).0.saturating_sub(used.0)
            };
            if taken.of(model).0 + more.of(model).0 + barred(candidate).map(unused).sum::<u64>()
                > ledger.pool().of(model).0
            {
                return Err(Obstacle::Reserve { class: name.clone(), model: model.cloned(), reserve });
            }
        }
    }
    Ok(())
}

pub fn check_possible(candidate: &Candidate<'_>) -> Result<(), Refusal> {
    let (ledger, user, asked) = (candidate.ledger, candidate.user, candidate.shape.least_gpus());
    let never = |why: String| {
        Err(Refusal::new(
            RefusalKind::NeverFits,
            format!("{} can never be granted: {why}", count(asked, "GPU")),
        ))
    };
    if let Some((limit, key)) = most_for_user(ledger, user).filter(|&(limit, _)| asked > limit) {
        return never(format!("{key} lets {user} hold {limit} of the pool's {}", ledger.gpu_count()));
    }
    let sharing = &ledger.policy().sharing;
    let too_small = |way: &Candidate<'_>| {
        let gpus = way.gpus();
        ledger.rules().along(candidate.queue_node).find_map(|queue_node| {
            let (model, limit) =
                queue_node.queue.limit.covering(&gpus).find(|&(_, limit)| gpus.total() > limit)?;
            let changed = sharing
                .windows
                .values()
                .filter_map(|window| window.queues.get(&queue_node.name)?.limit.as_ref());
            let mut at_other_times =
                changed.chain(sharing.queues.get(&queue_node.name).map(|queue| &queue.limit));
            at_other_times
                .all(|other| other.covering(&gpus).any(|(_, most)| gpus.total() > most))
                .then_some(())?;
            Some(format!("queue {} has a limit of {}", queue_node.name, Quota::describe(model, limit)))
        })
    };
    match candidate.by_model().iter().map(too_small).collect::<Option<Vec<_>>>() {
        Some(mut whys) => never(whys.swap_remove(0)),
        None => Ok(()),
    }
}

pub fn check_throttle(ledger: &Ledger, lease: &Lease) -> Result<(), Obstacle> {
    match lease.job.as_ref().and_then(|job| job.throttle()) {
        Some((array, most)) if lease.claim().is_none() && ledger.active_in(array) >= most => {
            Err(Obstacle::Throttle(most))
        }
        _ => Ok(()),
    }
}
