//! What queues, users and classes hold and have used, on its way out.

use super::policy::{hours, queue_to, quota_to};
use super::{api, as_float, names_to};
use crate::model::{Branch, Class, Gpus, Meter, Name, Party, Period, Ppm, Quota, Tally};

/// The part of `held` that `guarantee` does not cover.
fn borrowed(held: &Gpus, guarantee: &Quota) -> Ppm {
    let covered = guarantee.entries().map(|(model, gpus)| (model.cloned(), gpus.min(held.of(model))));
    Ppm(held.total().0.saturating_sub(super::Promised::by(&Quota(covered.collect())).of(None).0))
}

/// Without what depends on other queues or on the season.
pub fn queue_state_to(branch: &Branch, tally: &Tally, meter: &Meter) -> api::QueueState {
    api::QueueState {
        name: branch.name.to_string(),
        settings: Some(queue_to(&branch.queue)),
        path: names_to(&branch.path),
        gpus: as_float(tally.held.total()),
        gpus_by_model: tally.held.iter().map(|(model, gpus)| (model.to_string(), as_float(gpus))).collect(),
        borrowed_gpus: as_float(borrowed(&tally.held, &branch.queue.guarantee)),
        running: tally.holders,
        waiting: tally.waiters,
        waiting_gpus: as_float(tally.wanted),
        recent_gpus: as_float(meter.recent()),
        budget_used_gpu_hours: branch.queue.budget.map(|budget| hours(meter.this(budget.period))),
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

pub fn usage_to(party: &Party, tally: &Tally, meter: &Meter) -> api::Account {
    let (user, queue, class) = match party {
        Party::User(queue, user) => (Some(user), Some(queue), None),
        Party::Queue(queue) => (None, Some(queue), None),
        Party::Class(class) => (None, None, Some(class)),
    };
    api::Account {
        user: user.map(Name::to_string),
        queue: queue.map(Name::to_string),
        class: class.map(Name::to_string),
        day_gpu_hours: hours(meter.this(Period::Day)),
        week_gpu_hours: hours(meter.this(Period::Week)),
        month_gpu_hours: hours(meter.this(Period::Month)),
        total_gpu_hours: hours(meter.total),
        gpus: as_float(tally.held.total()),
    }
}
