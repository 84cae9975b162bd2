//! Puts what a batch did into the checkers' terms.

mod hardware;

use gpulease::ledger::{Effects, Ledger};
use gpulease::model::{
    self, Batch, Cause, Command, GpuNeed, Lease, Outcome, Policy, Quota, Right, Shape, Slice, Span,
    SpareOwner, State,
};

pub use hardware::{excluded_until, order_in, seats_of, unit_of, units_in};

use crate::Totals;
use crate::check::{Class, Ending, Fact, Need, Part, Queue, Reservation, Resource, Rules, Terms};
use crate::jobs::hardware::{GPU_MIB, MIG_SLICES, profile};

/// Takes `ledger`, as it was before the batch, through one command at a time, so that a change of
/// policy falls in its place among the grants. `decided` is when the batch was proposed.
pub fn testify(mut ledger: Ledger, batch: &Batch, decided: u64, totals: &mut Totals) -> Vec<Fact> {
    let mut facts = vec![Fact::Wall(batch.unix_ms)];
    let (mut has_changed, mut has_touched_nodes) = (false, false);
    ledger.begin_batch(batch.elapsed, batch.unix_ms);
    for command in &batch.commands {
        let (mut effects, of_hardware) =
            (Effects::default(), hardware::facts_of(&ledger, command, decided, totals));
        let slices_before = match command {
            Command::Claim { lease, .. } => ledger.lease(*lease).map_or(0, |lease| lease.slices().len()),
            _ => 0,
        };
        if ledger.execute(command, &mut effects).is_err() {
            break;
        }
        has_changed |= !effects.leases.is_empty()
            || matches!(command, Command::SetPolicy(_) | Command::SetCalendar(_) | Command::Withdraw { .. });
        has_touched_nodes |= !of_hardware.is_empty() || !effects.nodes.is_empty();
        facts.extend(of_hardware);
        facts.extend(match command {
            // Renewals leave no trace in the effects.
            Command::Renew(lease) => Some(Fact::Renewed { lease: *lease, decided }),
            Command::SetPolicy(policy) => Some(Fact::Policy(Box::new(rules_of(policy)))),
            Command::EvictForReservation { lease, .. } => Some(Fact::Cleared { lease: *lease }),
            // A job that only lets go of some of the nodes that it keeps claims nothing.
            Command::Claim { lease, claim, victims, displaced, right }
                if claim.slices.len() > slices_before =>
            {
                totals.spares_recalled += u64::from(*right == Some(Right::Spare));
                let is_for_it = |owner: &SpareOwner| !matches!(owner, SpareOwner::Job(id) if id != lease);
                let spares =
                    ledger.all_spares().filter(|(owner, _)| claim.kept.is_some() && is_for_it(owner));
                let spares = spares.flat_map(|(_, it)| &it.all).map(|it| number_of(&it.slice.node)).collect();
                totals.reclaims += u64::from(*right == Some(Right::Guarantee));
                totals.reserves_taken_back += u64::from(*right == Some(Right::Reserve));
                totals.loans_recalled += u64::from(*right == Some(Right::Loan));
                totals.defragmentations += u64::from(*right == Some(Right::Defragment));
                let (parts, from) = (parts_of(&claim.slices), [&victims[..], displaced].concat());
                Some(Fact::Claimed { lease: *lease, parts, from, spares, decided })
            }
            _ => None,
        });
        for (before, after) in &effects.leases {
            facts.extend(before.as_ref().and_then(|before| blame(before, after)));
            if let Command::UpdateJobs(_) = command {
                totals.updates += 1;
                facts.push(Fact::Updated { lease: after.id, terms: terms_of(after) });
            }
            totals.requeues += u64::from(matches!(command, Command::RequeueEnded(_)));
            facts.extend(change(before.as_deref(), after, decided, totals));
            let keeps_resources = after.notice().is_some() && after.notice_to_leave().is_none();
            facts.extend(keeps_resources.then_some(Fact::Restarts { lease: after.id }));
        }
    }
    facts.extend(has_touched_nodes.then(|| hardware::shown(&ledger)));
    facts.extend(has_changed.then_some(Fact::Settled));
    facts
}

fn blame(before: &Lease, after: &Lease) -> Option<Fact> {
    let has_retried = after.job.as_ref()?.retries_used > before.job.as_ref()?.retries_used;
    (has_retried || after.outcome() == Some(Outcome::Failed))
        .then_some(Fact::Blamed { token: before.held()?.token })
}

fn change(before: Option<&Lease>, after: &Lease, decided: u64, totals: &mut Totals) -> Option<Fact> {
    let lease = after.id;
    let Some(before) = before else {
        let request = after.key.map_or(0, |key| key.id.1);
        return Some(Fact::Submitted { lease, request, terms: terms_of(after), decided });
    };
    match &after.state {
        State::Queued { claim: Some(claim), .. } if claim.kept.is_some() => {
            Some(Fact::Keeps { lease, parts: parts_of(&claim.slices) })
        }
        State::Queued { claim: Some(claim), .. } => {
            claim.is_backfill_reservation.then(|| Fact::Gathers { lease, parts: parts_of(&claim.slices) })
        }
        State::Queued { claim: None, .. } => {
            let attempt = after.job.as_ref().and_then(|job| job.past.last()).filter(|_| !before.is_queued());
            let was_preempted =
                attempt.is_some_and(|attempt| attempt.cause.as_ref().is_some_and(Cause::is_preemption));
            Some(Fact::Waits { lease, was_preempted })
        }
        State::Running { grant, .. } => before.is_queued().then(|| {
            totals.grants += 1;
            Fact::Granted { lease, token: grant.token, parts: parts_of(&grant.slices), decided }
        }),
        State::Stopping { notice, .. } => before.is_running().then(|| {
            totals.preemptions += u64::from(notice.cause.right().is_some());
            Fact::Notice { lease, decided }
        }),
        State::Ended { outcome, grant, .. } => {
            let how = match (outcome, grant) {
                (Outcome::Expired, _) => Ending::Expired,
                (Outcome::Preempted | Outcome::TimedOut, _) | (Outcome::Cancelled, Some(_)) => {
                    Ending::Evicted
                }
                _ => Ending::GivenUp,
            };
            totals.expiries += u64::from(how == Ending::Expired);
            totals.evictions += u64::from(how == Ending::Evicted);
            Some(Fact::Ended { lease, how, decided })
        }
    }
}

/// Only jobs ask for memory or an instance, and their GPUs are all of one size.
fn need_of(shape: &Shape) -> Need {
    let (gpus, of_each_gpu) = match shape.gpus {
        GpuNeed::Whole(count) => (count as usize, 1_000_000),
        GpuNeed::Fraction(part) => (1, part.0),
        GpuNeed::Memory(amount) => (1, amount.0 * 1_000_000 / GPU_MIB),
        GpuNeed::Mig(asked) => {
            let size = (1..=MIG_SLICES).find(|&size| profile(size) == asked).expect("a profile of the fleet");
            (1, u64::from(size) * 1_000_000 / u64::from(MIG_SLICES))
        }
        GpuNeed::None => unreachable!("every client asks for a GPU"),
    };
    Need { nodes: shape.nodes as usize, gpus, of_each_gpu, cpu: shape.cpus.0 }
}

fn terms_of(Lease { user, request, job, .. }: &Lease) -> Terms {
    Terms {
        user: user.to_string(),
        queue: request.queue.as_ref().map(ToString::to_string),
        class: request.class.as_ref().map(ToString::to_string),
        need: need_of(&request.shape),
        priority: request.priority,
        // Jobs are submitted with the role of an admin.
        has_priority_right: job.is_some() || crate::admin::has_priority_right(user),
        ttl: request.ttl.0,
        grace: request.grace.expect("clients give each request a grace").0,
        time_limit: request.time_limit.map(|limit| limit.0),
    }
}

fn number_of(node: &str) -> usize {
    node.trim_start_matches('n').parse().expect("a node is named by its number")
}

/// A UUID ends with the numbers of its node and of its GPU, which no renumbering changes.
fn numbers_in(uuid: &str) -> (usize, u32) {
    let (node, gpu) = uuid.trim_start_matches("GPU-").split_once('-').expect("a UUID has two numbers");
    (number_of(node), number_of(gpu) as u32)
}

pub fn parts_of(slices: &[Slice]) -> Vec<Part> {
    let parts = slices.iter().flat_map(|slice| {
        let node = number_of(&slice.node);
        let gpus = slice.gpus.iter().map(|gpu| {
            let (node, index) = numbers_in(&gpu.uuid);
            (Resource::Gpu { node, index }, gpu.fraction().0)
        });
        gpus.chain([(Resource::Cpu { node }, slice.cpus.0)])
    });
    parts.collect()
}

/// Copies what an [`Admin`](crate::admin::Admin) wrote. The checkers work out what it means.
fn rules_of(Policy { sharing, .. }: &Policy) -> Rules {
    let amount = |quota: &Quota| quota.0.get(&None).map(|gpus| gpus.0);
    let queue = |it: &model::Queue| Queue {
        parent: it.parent.as_ref().map(ToString::to_string),
        members: it.members.iter().map(ToString::to_string).collect(),
        guarantee: amount(&it.guarantee).unwrap_or(0),
        limit: amount(&it.limit),
        priority: it.priority.into(),
    };
    let class = |it: &model::Class| Class {
        priority: it.priority.into(),
        is_pinned: !it.is_preemptible,
        reserve: amount(&it.reserve).unwrap_or(0),
        lends: it.lends,
    };
    let window = sharing.windows.values().next().and_then(|window| {
        let (name, change) = window.queues.first_key_value()?;
        let (guarantee, limit) = (amount(change.guarantee.as_ref()?)?, amount(change.limit.as_ref()?));
        let changed =
            Queue { guarantee, limit, priority: change.priority?.into(), ..queue(&sharing.queues[name]) };
        Some((u64::from(window.from) * 60_000..u64::from(window.to) * 60_000, name.to_string(), changed))
    });
    let reservation = sharing.reservations.values().next().and_then(|it| {
        let (during, users) = (it.start_unix_ms..it.end_unix_ms, it.users.iter().map(ToString::to_string));
        Some(Reservation { during, node: number_of(it.nodes.first()?), users: users.collect() })
    });
    Rules {
        queues: sharing.queues.iter().map(|(name, it)| (name.to_string(), queue(it))).collect(),
        classes: sharing.classes.iter().map(|(name, it)| (name.to_string(), class(it))).collect(),
        window,
        reservation,
        min_run: sharing.min_run.0,
        max_preemptions: sharing.max_preemptions,
        defragments: sharing.defragment,
        is_by_age: sharing.fair_share == Some(false) && !sharing.favor_short,
        ages: sharing.ageing < Span::secs(3_600),
    }
}
