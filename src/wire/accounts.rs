//! What queues, users and classes hold and have used, on its way out.

use super::policy::{hours, queue_to, quota_to};
use super::{api, as_float, names_to};
use crate::model::{AccountOwner, Charge, Class, Gpus, Meter, Name, Period, Ppm, QueueNode, Quota, Tally};

/// The part of `held` that `guarantee` does not cover.
fn borrowed(held: &Gpus, guarantee: &Quota) -> Ppm {
    let covered = guarantee.entries().map(|(model, gpus)| (model.cloned(), gpus.min(held.of(model))));
    Ppm(held.total().0.saturating_sub(super::Promised::by(&Quota(covered.collect())).of(None).0))
}

/// Without what depends on other queues or on the calendar state.
pub fn queue_state_to(queue_node: &QueueNode, tally: &Tally, meter: &Meter) -> api::QueueState {
    api::QueueState {
        name: queue_node.name.to_string(),
        settings: Some(queue_to(&queue_node.queue)),
        path: names_to(&queue_node.path),
        gpus: as_float(tally.held.total()),
        gpus_by_model: tally.held.iter().map(|(model, gpus)| (model.to_string(), as_float(gpus))).collect(),
        borrowed_gpus: as_float(borrowed(&tally.held, &queue_node.queue.guarantee)),
        running: tally.holders,
        waiting: tally.waiters,
        paused: tally.paused,
        waiting_gpus: as_float(tally.wanted),
        recent_gpus: as_float(meter.recent()),
        budget_used_gpu_hours: queue_node.queue.budget.map(|budget| hours(meter.this(budget.period))),
        ..api::QueueState::default()
    }
}

/// `None` if nothing is kept for the class.
pub fn reserve_to(name: &Name, class: &Class, tally: &Tally) -> Option<api::ClassReserve> {
    Some(api::ClassReserve {
        class: name.to_string(),
        reserve: Some(quota_to(&class.reserve)?),
        gpus: as_float(tally.held.total()),
        lend: class.lends,
    })
}

/// `account_owner` names the row.
pub fn usage_to(account_owner: &AccountOwner, held: Ppm, meter: &Meter) -> api::Account {
    let (user, queue, class) = match account_owner {
        AccountOwner::User(queue, user) | AccountOwner::ShortJobs(queue, user) => {
            (Some(user), Some(queue), None)
        }
        AccountOwner::Former(path, user) => (Some(user), path.last(), None),
        AccountOwner::Queue(queue) => (None, Some(queue), None),
        AccountOwner::Class(class) => (None, None, Some(class)),
    };
    api::Account {
        user: user.map(ToString::to_string),
        queue: queue.map(ToString::to_string),
        class: class.map(ToString::to_string),
        day_gpu_hours: hours(meter.this(Period::Day)),
        week_gpu_hours: hours(meter.this(Period::Week)),
        month_gpu_hours: hours(meter.this(Period::Month)),
        total_gpu_hours: hours(meter.total),
        gpus: as_float(held),
    }
}

pub(super) fn charge_to(charge: &Charge) -> api::Charge {
    api::Charge {
        attempt: charge.attempt,
        queues: names_to(&charge.queues),
        gpus: as_float(charge.gpus),
        began_unix_ms: charge.began_unix_ms,
        run_ms: charge.span.as_millis(),
        gpu_hours: hours(charge.gpu_time),
    }
}

impl api::Lease {
    /// What its attempts have used, oldest first. A client's lease has no such records.
    pub fn charges(&self) -> &[api::Charge] {
        self.job.as_ref().map_or(&[], |job| &job.charges)
    }

    /// The GPUs of its latest attempt, on all nodes.
    pub fn last_gpus(&self) -> f64 {
        match (self.charges().last(), &self.request) {
            (Some(charge), _) => charge.gpus,
            // It was requeued before there were records, so only its request says what it had.
            (None, Some(asked)) if self.slices.is_empty() && self.run_ms.is_some() => {
                asked.gpus() * f64::from(asked.nodes.unwrap_or(1))
            }
            _ => self.devices().fold(0.0, |sum, (_, device)| sum + device.fraction),
        }
    }

    /// Sets `gpu_hours` from its records. Time that is in none counts with its latest GPUs.
    pub(crate) fn sum_gpu_hours(&mut self) {
        let (charges, gpus) = (self.charges(), self.last_gpus());
        // Each record's time is rounded down to a millisecond.
        let recorded_ms: u64 = charges.iter().map(|charge| charge.run_ms + 1).sum();
        self.gpu_hours = self.run_ms.map(|run_ms| {
            let rest = run_ms.saturating_sub(recorded_ms) as f64 * gpus / 3.6e6;
            charges.iter().fold(rest, |sum, charge| sum + charge.gpu_hours)
        });
    }
}
